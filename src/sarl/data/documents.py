"""Passages from documents, and from directories of documents."""

import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Protocol

from sarl.data.chunking import MIN_CHUNK_BYTES, hash_content
from sarl.data.converters.asciidoc import read_asciidoc
from sarl.data.converters.docx import read_docx
from sarl.data.converters.html import read_html
from sarl.data.converters.markdown import read_markdown
from sarl.data.converters.pdf import read_pdf
from sarl.data.converters.restructured_text import read_restructured_text
from sarl.data.converters.sections import Document, UnreadableDocumentError
from sarl.data.converters.text import SOURCE_SUFFIXES, read_source_code, read_text
from sarl.data.document_urls import DocumentUrls
from sarl.data.readers.limits import SizeLimitError
from sarl.data.section_chunks import split_section
from sarl.data.types import LinkedPassage, Passage
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger

# About 85 English words or 165 Chinese characters: bytes measure all scripts about equally.
CHUNK_BYTES = 500
MAX_DOCUMENT_BYTES = 256 * 2**20
# Increment it when a file would give other passages, so that an update converts every file again.
CONVERTER_VERSION = 1
DOCUMENT_READERS: dict[str, Callable[[Path], Document]] = {
    ".txt": read_text,
    ".rst": read_restructured_text,
    **dict.fromkeys((".md", ".markdown", ".mdx"), read_markdown),
    **dict.fromkeys((".adoc", ".asciidoc"), read_asciidoc),
    **dict.fromkeys((".html", ".htm"), read_html),
    ".pdf": read_pdf,
    ".docx": read_docx,
    **dict.fromkeys(SOURCE_SUFFIXES, read_source_code),
}
# Dependencies, and the scripts and the copies of its pages that Sphinx puts in a built site.
_GENERATED_DIRECTORIES = {"node_modules", "site-packages", "__pycache__", "_static", "_sources"}


@dataclass(frozen=True)
class ConvertedDocument:
    """`warning` says what part of the file is missing from `passages`."""

    passages: list[Passage]
    warning: str = ""


class ConversionCache(Protocol):
    def get_or_convert(
        self, key: str, convert: Callable[[], ConvertedDocument]
    ) -> ConvertedDocument:
        """Return the result that an earlier build recorded for `key`, or else call `convert`."""


def is_document(path: Path) -> bool:
    return path.suffix.lower() in DOCUMENT_READERS


def remove_page_number(passage_id: str) -> str:
    """Return the id of a PDF's chunk without its page number, which an edit elsewhere shifts."""
    return re.sub(r"#page\d+-(?=[0-9a-f]{16}$)", "#", passage_id)


def read_documents(
    root: Path,
    chunk_bytes: int = CHUNK_BYTES,
    urls: DocumentUrls | None = None,
    cache: ConversionCache | None = None,
) -> Iterator[Passage]:
    """Yield the chunks of a document or directory. Unreadable files are logged and skipped.

    Args:
        root: A document, or a directory to search recursively.
        chunk_bytes: The maximum size of a chunk, in UTF-8 bytes.
        urls: Gives each `url`. By default it begins with the name of `root`, as ids always do.
        cache: Supplies the passages of the files that have not changed.
    """
    if chunk_bytes < MIN_CHUNK_BYTES:
        raise SarlError(f"chunk_bytes must be {MIN_CHUNK_BYTES} or more, got {chunk_bytes}")
    root_name = root.resolve().name if root.is_dir() else ""
    chunker = _Chunker(root_name, urls or DocumentUrls(root_name), chunk_bytes)
    skipped_suffixes, document_count = Counter[str](), 0
    for path in _walk_files(root) if root.is_dir() else [root]:
        if not is_document(path):
            skipped_suffixes[path.suffix.lower() or "no suffix"] += 1
            continue
        relative_path = path.relative_to(root) if root.is_dir() else Path(root.resolve().name)
        if passages := _read_passages(path, relative_path.as_posix(), chunker, cache):
            document_count += 1
            yield from passages
    if skipped_suffixes:
        counts = ", ".join(f"{count} {suffix}" for suffix, count in skipped_suffixes.most_common())
        logger.info(
            f"{root}: skipped files that are not documents ({counts}). "
            "To index a table, pass its path"
        )
    if not document_count:
        suffixes = ", ".join(DOCUMENT_READERS)
        raise SarlError(f"{root}: no document could be read; sarl reads {suffixes}")


def _walk_files(directory: Path) -> Iterator[Path]:
    """Yield files in name order. Skip hidden ones, and links, which could leave `directory`."""
    for path in sorted(directory.iterdir()):
        if path.name.startswith((".", "~$")):
            continue
        if path.is_symlink():
            logger.warning(f"skipped {path} (it is a symbolic link)")
        elif path.is_dir() and path.name in _GENERATED_DIRECTORIES:
            logger.info(f"Skipped {path}, a generated directory. To index it, pass its path")
        elif path.is_dir():
            yield from _walk_files(path)
        elif path.is_file():
            yield path


@dataclass(frozen=True)
class _Chunker:
    """Everything but the file that determines a document's passages."""

    root_name: str
    urls: DocumentUrls
    chunk_bytes: int

    def convert_file(self, path: Path, relative_path: str) -> ConvertedDocument:
        with warnings.catch_warnings(action="ignore"):
            document = DOCUMENT_READERS[path.suffix.lower()](path)
        passages: list[Passage] = [*self._split_document(document, relative_path)]
        if not passages:
            raise UnreadableDocumentError("it has no text; a scan needs OCR first")
        return ConvertedDocument(passages, document.warning)

    def _split_document(self, document: Document, relative_path: str) -> Iterator[Passage]:
        id_prefix, url = (
            Path(self.root_name, relative_path).as_posix(),
            self.urls.get_url(relative_path),
        )
        for section in document.sections:
            heading_path = [document.title or Path(relative_path).stem, *section.headings]
            title = ": ".join(heading for heading, _ in groupby(heading_path))
            page_label = f"page{section.page_number}-" if section.page_number else ""
            own_heading = section.headings[-1] if section.headings else ""
            links = [
                self.urls.resolve_link(relative_path, *link)
                for link in dict.fromkeys(section.links)
            ]
            for chunk in split_section(section, self.chunk_bytes):
                yield LinkedPassage(
                    f"{id_prefix}#{page_label}{hash_content(own_heading, chunk)}",
                    title,
                    chunk,
                    url,
                    anchor=section.anchor,
                    links=tuple(link for link in links if link and link.text in chunk),
                )


def _read_passages(
    path: Path, relative_path: str, chunker: _Chunker, cache: ConversionCache | None
) -> list[Passage]:
    """Return the passages of a document, and log what could not be read."""
    convert = partial(chunker.convert_file, path, relative_path)
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise SizeLimitError(path, f"it is over the limit of {MAX_DOCUMENT_BYTES >> 20} MB")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        key = hash_content(repr((CONVERTER_VERSION, chunker, relative_path, digest)))
        document = cache.get_or_convert(key, convert) if cache else convert()
        if document.warning:
            logger.warning(f"{path}: {document.warning}")
        return document.passages
    except SizeLimitError as error:
        cause = error.cause
    except SarlError:  # the extra is not installed
        raise
    except UnicodeDecodeError as error:
        cause = f"it is not {error.encoding.upper().removesuffix('-SIG')}"
    except Exception as error:  # each parser has its own exception types
        cause = str(error)
    logger.warning(f"skipped {path} ({cause})")
    return []

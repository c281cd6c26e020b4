"""An index directory. Its manifest names the data in use, so one rename switches to a rebuild."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sarl.utils.atomic_io import (
    create_directory_atomically,
    lock_directory,
    remove_directory_atomically,
    update_directory,
)
from sarl.utils.errors import SarlError
from sarl.utils.manifest import read_manifest, write_manifest

# Format 3 adds anchors and links to a passage's record, and a reranker. Format 2 reads as it is.
FORMAT_VERSION = 3
MANIFEST_FILE = "index.json"
# The fields that identify a manifest as ours, and so as safe to replace.
_MANIFEST_PATTERNS = {"fingerprint": "[0-9a-f]{64}", "kind": "bm25|hybrid"}
_DATA_NAME_PATTERN = "data-[0-9a-f]{8}"


class IndexDirectory:
    """The validated manifest of an existing index, and the location of its data."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        manifest_path = Path(path) / MANIFEST_FILE
        if not manifest_path.is_file():
            raise SarlError(f"{path}: no index here; build one with `sarl index`")
        self.manifest = read_manifest(manifest_path, FORMAT_VERSION)
        if not all(self._matches(*field) for field in _MANIFEST_PATTERNS.items()):
            raise SarlError(f"{manifest_path} is damaged, or was not written by sarl")
        if not self._matches("data", _DATA_NAME_PATTERN):
            raise SarlError(f"{path} has an unsupported format; build it again in a new directory")
        self.fingerprint: str = self.manifest["fingerprint"]
        self.data_directory: Path = self.path / self.manifest["data"]
        self.default_kind: str = (
            "reranked" if "reranker" in self.manifest else self.manifest["kind"]
        )

    def _matches(self, field: str, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, str(self.manifest.get(field))))


@dataclass
class StagedIndex:
    """An index being built: where its data goes, its manifest, and the index that it replaces."""

    data_directory: Path
    manifest: dict[str, Any]
    previous: IndexDirectory | None


@contextmanager
def stage_index(path: Path, replace: bool) -> Iterator[StagedIndex]:
    """Yield a staged index, which is published at `path` if the block succeeds.

    Replacing an index deletes only the data directory that its manifest names.
    """
    if not (path / MANIFEST_FILE).is_file():
        with create_directory_atomically(path) as staging, _stage_data(staging, None) as staged:
            yield staged
        return
    IndexDirectory(path)  # refuse another program's directory before creating a lock file in it
    if not replace:
        raise SarlError(
            f"{path} is already in use by an index; pass --update, or --replace to rebuild it"
        )
    with lock_directory(path, "built"):
        previous = IndexDirectory(path)
        # Entries are published in name order, so the data precedes the manifest.
        with update_directory(path) as staging, _stage_data(staging, previous) as staged:
            yield staged
        if previous.data_directory.is_dir() and not previous.data_directory.is_symlink():
            remove_directory_atomically(previous.data_directory)


@contextmanager
def _stage_data(staging: Path, previous: IndexDirectory | None) -> Iterator[StagedIndex]:
    (data_directory := staging / f"data-{uuid.uuid4().hex[:8]}").mkdir()
    yield (staged := StagedIndex(data_directory, {"data": data_directory.name}, previous))
    write_manifest(staging / MANIFEST_FILE, FORMAT_VERSION, staged.manifest)

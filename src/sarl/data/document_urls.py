"""The `url` of a document, and of the documents that it links to."""

import posixpath
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from sarl.data.types import Link
from sarl.utils.errors import SarlError

# A site generator publishes guide.md as guide, and guide/index.md as guide/.
_SOURCE_ENDING = re.compile(
    r"(?i)((^|(?<=/))(_?index|readme))?\.(md|markdown|mdx|adoc|asciidoc|rst)$"
)


def validate_base_url(base_url: str) -> None:
    if not re.fullmatch(r"https?://[^\s/@#]+(/[^\s#]*)?", base_url):
        raise SarlError(
            "base_url must be an http or https address without a password or a fragment, "
            "such as https://docs.example.com/"
        )


@dataclass(frozen=True)
class DocumentUrls:
    """Maps a path inside a directory of documents to a `url`.

    Attributes:
        root: What stands for the directory, if there is no `base_url`.
        base_url: Where the directory is published. It may place `{path}`, the file's path, or
            `{page}`, which lacks the suffix of a markup source. Otherwise `{page}` is appended.
    """

    root: str
    base_url: str = ""

    def get_url(self, relative_path: str) -> str:
        if not (template := self.base_url):
            return posixpath.join(self.root, relative_path)
        if "{path}" not in template and "{page}" not in template:
            template = template.rstrip("/") + "/{page}"
        page = _SOURCE_ENDING.sub("", relative_path)
        if page[-1:] in ("", "/"):
            template = template.replace("{page}/", "{page}").replace("{page}.", "{page}index.")
        return template.replace("{path}", quote(relative_path)).replace("{page}", quote(page))

    def resolve_link(self, relative_path: str, text: str, href: str) -> Link | None:
        """Return the link that `href` makes from the file `relative_path`, if it is relative."""
        if re.match(r"[\w+.-]+:|/", href := href.strip()):
            return None
        target = urlsplit(href)
        if target.path:
            directory = posixpath.dirname(relative_path)
            relative_path = posixpath.normpath(posixpath.join(directory, unquote(target.path)))
        return Link(text, self.get_url(relative_path), unquote(target.fragment))

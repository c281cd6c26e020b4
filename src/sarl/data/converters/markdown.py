"""Markdown and MDX, with front matter."""

import re
import tomllib
from collections import Counter
from contextlib import suppress
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any

from sarl.data.converters.html import convert_html
from sarl.data.converters.sections import HEADING_TAGS, Document, import_library
from sarl.data.converters.text import read_utf8

_FRONT_MATTER = re.compile(r"\A(---|\+\+\+)[ \t]*\n(.*?)^\1[ \t]*$", re.DOTALL | re.MULTILINE)
_VOID_TAGS = {"br", "hr", "img", "col", "source"}
_CONTENT_TAGS = {
    *HEADING_TAGS,
    *("a", "abbr", "b", "blockquote", "caption", "center", "code", "dd", "del", "details", "div"),
    *("dl", "dt", "em", "figcaption", "figure", "font", "i", "kbd", "li", "mark", "ol", "p"),
    *("picture", "pre", "s", "section", "small", "span", "strong", "sub", "summary", "sup"),
    *("table", "tbody", "td", "tfoot", "th", "thead", "tr", "tt", "u", "ul", "var"),
}
_EMBEDDED_TAGS = {"script", "style", "svg", "iframe", "video"}
_CODE = r"(?P<code>^[ \t]*(?P<fence>```+|~~~+)(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)|`[^`\n]+`)"
_MDX_SYNTAX = re.compile(
    rf"{_CODE}"
    r"|(?:\A\n*|(?<=\n\n))(?:import .*['\"{]|export (?:const|default|function) ).*(?:\n.+)*"
    r"|\{/\*(?:[^{]|\{(?!/\*))*?\*/\}"
    r"|</?(?P<component>[A-Z][\w.]*+)(?P<attributes>(?:[^<>{}\"]|\"[^\"]*\"|\{+[^{}]*\}+)*+)>",
    re.MULTILINE,
)


def read_markdown(path: Path) -> Document:
    metadata, text = _split_front_matter(read_utf8(path))
    parser = import_library("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    if path.suffix.lower() == ".mdx":
        text = _remove_mdx_syntax(text)
        parser.disable("code")  # MDX indents the children of a component
    closed_tags = {*re.findall(r"</([\w.-]+)>", text)}
    # An unclosed <script> would make the rest of the file one block of HTML.
    text = re.sub(
        rf"(?m){_CODE}|^ {{0,3}}<(?P<tag>script|style|pre|textarea)\b",
        lambda m: m[0] if m["code"] or m["tag"] in closed_tags else escape(m[0]),
        text,
    )
    tokens = parser.parse(text)
    _add_heading_anchors(tokens)
    for token in tokens:
        if token.type == "html_block":
            token.content = _escape_placeholders(token.content, closed_tags, _EMBEDDED_TAGS)
        for child in token.children or ():
            if child.type == "html_inline":
                child.content = _escape_placeholders(child.content, closed_tags, set())
    title, description = (
        " ".join(value.split()) if isinstance(value := metadata.get(key), str) else ""
        for key in ("title", "description")
    )
    markup = parser.renderer.render(tokens, parser.options, {})
    return convert_html(f"<p>{escape(description)}</p>{markup}", title)


def _split_front_matter(text: str) -> tuple[dict[str, Any], str]:
    """Return the front matter and the rest. Prose between two rules is not front matter."""
    yaml = import_library("yaml")
    if match := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError, tomllib.TOMLDecodeError):
            is_toml = match[1] == "+++"
            fields = tomllib.loads(match[2]) if is_toml else yaml.load(match[2], yaml.BaseLoader)
            if isinstance(fields, dict) and any(" " not in key for key in fields):
                return fields, text[match.end() :]
    return {}, text


def _remove_mdx_syntax(text: str) -> str:
    """Remove imports, exports, comments and components' tags, but keep a component's label."""
    closed_components = {*re.findall(r"</([\w.]+)>", text)}

    def replace_syntax(match: re.Match[str]) -> str:
        if not match["component"]:
            return match["code"] or ""
        if match["component"] not in closed_components and not match[0].endswith("/>"):
            return match[0]  # such as List<String>
        label = re.search(r'\b(?:label|title)="([^"]*)"', match["attributes"])
        return f"{label[1]}: " if label else ""

    return _MDX_SYNTAX.sub(replace_syntax, text)


def _escape_placeholders(markup: str, closed_tags: set[str], extra_tags: set[str]) -> str:
    """Escape what only looks like a tag, such as `<String>`, `<token>` or an unclosed `<a>`."""
    tags = _VOID_TAGS | (closed_tags & (_CONTENT_TAGS | extra_tags))
    if any(f"<{tag}" in markup for tag in extra_tags & closed_tags):
        return markup
    return re.sub(
        r"</?([A-Za-z][\w.-]*)", lambda tag: tag[0] if tag[1] in tags else escape(tag[0]), markup
    )


def _add_heading_anchors(tokens: list[Any]) -> None:
    """Give each heading its `{#id}`, or else the slug that GitHub and most site generators do."""
    slug_counts = Counter[str]()
    for token, inline in pairwise(tokens):
        if token.type != "heading_open" or not inline.children:
            continue
        last_child = inline.children[-1]
        if explicit_id := re.search(r"\{ ?#([\w.:-]+) ?\}$", last_child.content):
            last_child.content = last_child.content[: explicit_id.start()]
            token.attrSet("id", explicit_id[1])
            continue
        text = "".join(c.content for c in inline.children if c.type in ("text", "code_inline"))
        slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
        token.attrSet("id", f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
        slug_counts[slug] += 1

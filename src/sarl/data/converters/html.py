"""Convert HTML to sections of Markdown. The other markup formats are rendered to HTML first."""

import codecs
import re
import string
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sarl.data.converters.html_cleanup import extract_main_content
from sarl.data.converters.html_outline import Outline
from sarl.data.converters.sections import (
    Block,
    CodeBlock,
    Document,
    Table,
    UnreadableDocumentError,
    get_text,
    import_library,
)

# The converter would escape some punctuation, and leave the rest to be mistaken for its own. So
# punctuation passes through it as private-use characters, and comes out as it was typed.
_MASKS = {ord(character): 0x10FF00 + ord(character) for character in string.punctuation}
_UNMASKS = {mask: code_point for code_point, mask in _MASKS.items()}
_SECTION_MARKER = "\U0010fff0"
# Besides those characters, the closing tags after which the parser would drop any content.
_REMOVED_MARKUP = re.compile("(?i)[\0\U0010ff00-\U0010fff0]|</(body|html)>")
_KEPT_TAGS = {
    "p",
    "pre",
    "code",
    "br",
    "ul",
    "ol",
    "li",
    "table",
    "tr",
    "th",
    "td",
    "del",
    "div",
    "q",
}
# Any other tag is inline, and is dropped around its text.
_TAG_SYNONYMS = {
    **dict.fromkeys(("address", "article", "aside", "blockquote", "button", "caption"), "div"),
    **dict.fromkeys(("center", "dd", "details", "dl", "dt", "fieldset", "figcaption"), "div"),
    **dict.fromkeys(("figure", "footer", "form", "header", "hr", "legend", "section"), "div"),
    **dict.fromkeys(("s", "strike"), "del"),
    "tt": "code",
}
_BLOCK = re.compile(
    r"^(?P<indent>[-*+.\d ]*)(?P<fence>`{3,})(?P<language>[^`\n]*)\n"
    r"(?P<code>(?s:.*?))^ *(?P=fence)$"
    r"|^[-*+.\d ]*(?P<header>\|.*)\n *\|[-| :]+(?P<rows>(?:\n *\|.*)*)",
    re.MULTILINE,
)
_DECLARED_CHARSET = re.compile(
    rb"""(?i)<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*["']?([\w-]+)"""
)
# Browsers read these labels as their supersets.
_CHARSET_SUPERSETS = {
    **dict.fromkeys(("ascii", "iso8859-1"), "cp1252"),
    **dict.fromkeys(("gb2312", "gbk"), "gb18030"),
    **dict.fromkeys(("utf-8", "utf-16"), "utf-8-sig"),
    "shift_jis": "cp932",
    "euc_kr": "cp949",
}


def read_html(path: Path) -> Document:
    content = path.read_bytes()
    return convert_html(content.decode(_detect_charset(content)))


def _detect_charset(content: bytes) -> str:
    """Return the page's declared charset, or else UTF-8. A guess could garble the text."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if content.startswith(codecs.BOM_UTF8) or not (
        match := _DECLARED_CHARSET.search(content[:8192])
    ):
        return "utf-8-sig"
    charset = codecs.lookup(match[1].decode()).name
    return _CHARSET_SUPERSETS.get(charset, charset)


def convert_html(markup: str, title: str = "") -> Document:
    """Return the main content of `markup`. A given `title` overrides the page's own."""
    html = import_library("lxml.html")
    parser = html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True)
    markup = _REMOVED_MARKUP.sub("", markup)
    if (root := import_library("lxml.etree").fromstring(markup.encode(), parser)) is None:
        return Document([])
    if errors := parser.error_log.filter_from_fatals():  # the parser dropped the rest of the page
        raise UnreadableDocumentError(errors[0].message.strip())
    tab_title = "".join(map(get_text, root.xpath("head/title[1]")))
    content = extract_main_content(root)
    outline = Outline(content, _SECTION_MARKER)
    sections, levels = outline.sections, outline.heading_levels
    texts = _convert_to_markdown(content).split(_SECTION_MARKER)
    for section, text in zip(sections, texts, strict=True):
        section.blocks = [*_parse_blocks(text)]
    outline.fill_empty_sections()
    # A first heading that encloses the whole page is a better title than <title>.
    if levels and not title:
        first_index, *other_indices = levels
        if all(levels[index] > levels[first_index] for index in other_indices) and (
            levels[first_index] == 1 or not sections[0].blocks
        ):
            title = sections[first_index].headings[0]
    return Document([section for section in sections if section.blocks], title or tab_title)


def _convert_to_markdown(content: Any) -> str:
    etree, converter = import_library("lxml.etree"), import_library("html_to_markdown")
    content.tag = "div"
    inline_tags = {element.tag for element in content.iter("*")} - _KEPT_TAGS - {*_TAG_SYNONYMS}
    etree.strip_tags(content, *inline_tags)
    for element in content.iter("*"):
        element.tag = _TAG_SYNONYMS.get(element.tag, element.tag)
        if element.tag not in ("ol", "pre"):  # these have the first number, and the language
            element.attrib.clear()
        if element.text and element.tag not in ("pre", "code"):
            element.text = _mask_punctuation(element.text)
        element.tail = element.tail and _mask_punctuation(element.tail)
    options = converter.ConversionOptions(
        bullets="-",
        compact_tables=True,
        extract_metadata=False,
        preprocessing=converter.PreprocessingOptions(enabled=False),
    )
    result = converter.convert(
        etree.tostring(content, encoding=str, method="html", with_tail=False), options
    )
    if result.warnings:
        raise UnreadableDocumentError(result.warnings[0].message)
    return str(result.content)


def _mask_punctuation(text: str) -> str:
    return re.sub(r"\s+", " ", text).translate(_MASKS)


def _parse_blocks(markdown: str) -> Iterator[Block]:
    """Yield the blocks of the converter's output, with their punctuation restored."""
    offset = 0
    for match in _BLOCK.finditer(markdown):
        yield from _parse_paragraphs(markdown[offset : match.start()])
        offset = match.end()
        if match["fence"]:
            code = re.sub(rf"(?m)^ {{0,{len(match['indent'])}}}", "", match["code"]).strip("\n")
            if code.strip():
                yield CodeBlock(code.translate(_UNMASKS), match["language"])
        else:
            lines = f"{match['header']}{match['rows']}".replace(chr(_MASKS[ord("|")]), r"\|")
            header, *rows = (line.strip() for line in lines.translate(_UNMASKS).split("\n"))
            yield Table(header, rows)
    yield from _parse_paragraphs(markdown[offset:])


def _parse_paragraphs(markdown: str) -> Iterator[str]:
    for paragraph in re.split(r"\n\s*\n", markdown):
        if paragraph.strip("-. \n"):  # not just the bullet of an item that a marker begins
            lines = textwrap.dedent(paragraph).strip().split("\n")
            yield "\n".join(map(str.rstrip, lines)).translate(_UNMASKS)

"""Reduce a page to its main content, and rewrite the markup that Markdown cannot express."""

import re
from typing import Any

from sarl.data.converters.equations import linearize_equation, parenthesize
from sarl.data.converters.html_tables import normalize_table
from sarl.data.converters.sections import HEADING_TAGS, get_text

_BOILERPLATE_TAGS = ("script", "style", "template", "noscript", "nav", "svg", "head", "select")
_BOILERPLATE_ROLES = {"navigation", "banner", "contentinfo", "search"}
# The navigation, tables of contents, indexes and line numbers of Sphinx, DocBook, AsciiDoc,
# MkDocs and Docusaurus.
_BOILERPLATE_CLASSES = {
    *("navheader", "navfooter", "breadcrumb", "breadcrumbs", "toc", "toctree-wrapper"),
    *("indextable", "genindex-jumpbox", "headerlink", "hash-link", "id_link", "linenos"),
}
_HIDDEN_STYLE = re.compile(r"(?i)display\s*:\s*none|visibility\s*:\s*hidden")
_ADMONITION_CLASSES = {
    *("admonition", "admonitionblock", "theme-admonition", "alert", "callout", "sidebar"),
    *("note", "tip", "important", "caution", "warning", "danger"),
}
_LOCAL_HEADING_SCOPES = {"aside", "blockquote", "li", "dd", "dt", "details", "figure", "pre"}


def extract_main_content(root: Any) -> Any:
    """Return the element of the lxml page `root` that holds its content, cleaned in place."""
    main = root.xpath("(//main | //*[@role='main'])[not(@hidden)]")
    content = main[0] if main else root
    for element in [*content.iterdescendants(*_BOILERPLATE_TAGS)]:
        element.drop_tree()
    for element in content.xpath(".//*[@*] | .//header | .//footer"):
        if _is_boilerplate(element, has_main=bool(main)):
            # A site's header may hold the page's only title.
            if (title := element.find(".//h1")) is not None and len(content.xpath(".//h1")) == 1:
                title.tail = None
                element.addprevious(title)
            element.drop_tree()
    for equation in content.findall(".//math"):
        _replace_content(equation, linearize_equation(equation))
    for image in content.findall(".//img"):
        _replace_content(image, f" {alt} " if (alt := image.get("alt")) else "")
    _rewrite_scripts(content)
    _demote_local_headings(content)
    for block in content.findall(".//pre"):
        for line_end in block.xpath(".//br | .//div[not(.//br or .//div)]"):
            if line_end.tag == "br" or not line_end.text_content().endswith("\n"):
                line_end.tail = "\n" + (line_end.tail or "").removeprefix("\n")
        block.set("class", " ".join(block.xpath("@class | code/@class")))  # names the language
        _replace_content(block, block.text_content(), "pre")
    for table in reversed(content.findall(".//table")):
        normalize_table(table)
    return content


def _get_classes(element: Any) -> list[str]:
    return str(element.get("class", "")).lower().split()


def _is_boilerplate(element: Any, has_main: bool) -> bool:
    if element.tag in ("html", "body") or element.get("role") == "tabpanel":
        return False  # a script reveals these
    if element.tag in ("header", "footer") or element.get("id") == "footer":
        is_in_content = has_main or element.xpath("ancestor::article | ancestor::section")
        if not is_in_content and element.tag not in HEADING_TAGS and element.tag != "section":
            return True
    return (
        element.get("role") in _BOILERPLATE_ROLES
        or element.get("hidden") not in (None, "until-found")
        or element.get("aria-hidden") == "true"
        or element.get("id") == "toc"
        or bool(_HIDDEN_STYLE.search(element.get("style", "")))
        or not _BOILERPLATE_CLASSES.isdisjoint(_get_classes(element))
    )


def _replace_content(element: Any, text: str, tag: str = "span") -> None:
    element[:] = []
    element.tag, element.text = tag, text


def _rewrite_scripts(content: Any) -> None:
    """Write `10^6`, `x_i` and the footnote mark `45 [2]`, but keep `1st` and `H2O`."""
    scripts = content.xpath(".//sup | .//sub")
    footnote_marks = {get_text(script) for script in scripts if not _get_preceding_text(script)}
    for script in reversed(scripts):
        text = get_text(script)
        if script.tag == "sub":
            is_formula = text.isdigit() and _get_preceding_text(script)[-1:].isalpha()
            text = text if is_formula or not text else f"_{parenthesize(text)}"
        elif text in footnote_marks or script.xpath(".//a | parent::a"):
            text = f" [{text.strip('[]')}]"
        elif text not in ("", "st", "nd", "rd", "th", "®", "™"):
            text = f"^{parenthesize(text)}"
        _replace_content(script, text)


def _get_preceding_text(element: Any) -> str:
    """Return the text just before `element` in its parent."""
    if (previous := element.getprevious()) is None:
        return str(element.getparent().text or "").strip()
    return str(previous.tail or previous.text_content()).strip()


def _demote_local_headings(content: Any) -> None:
    """Turn the title of a box into a label, so that it does not title the text after the box."""
    for title in [*content.iter(*HEADING_TAGS), *content.xpath(".//*[contains(@class, 'title')]")]:
        is_title = title.tag in HEADING_TAGS or (
            title.tag in ("p", "div") and {"title", "admonition-title"} & {*_get_classes(title)}
        )
        if is_title and any(map(_is_box, title.iterancestors())) and (text := get_text(title)):
            _replace_content(title, text if text[-1] in ":.?!" else f"{text}:", "p")


def _is_box(element: Any) -> bool:
    if element.tag in _LOCAL_HEADING_SCOPES:
        return True
    is_page = element.tag in ("html", "body", "main", "article")
    return not is_page and not _ADMONITION_CLASSES.isdisjoint(_get_classes(element))

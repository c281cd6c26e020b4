"""The structure of AsciiDoc. Directives such as `include::` and `ifdef::` are never evaluated."""

import re
from html import escape
from pathlib import Path

from sarl.data.converters.html import convert_html
from sarl.data.converters.sections import Document
from sarl.data.converters.text import read_utf8

_BLOCK = re.compile(
    r"^(?:(?P<delimiter>-{4,}|\.{4,}|/{4,}|\|={3,}|```)\w*\n(?P<body>(?s:.*?))(?:^(?P=delimiter)$|\Z)"
    r"|(?P<level>={1,6}) +(?P<title>.+)"
    r"|:(?P<attribute>[\w-]+):(?: +(?P<value>.*))?$"
    r"|\[(?:\[|#)(?P<anchor>[\w.:-]+).*\]$"
    r"|(?P<options>\[(?:source|cols|options|%|quote|discrete).*\])$"
    r"|(?P<term>[^\s/].*?)::(?: +(?P<definition>.*))?$"
    r"|(?P<line>.*))",
    re.MULTILINE,
)


def read_asciidoc(path: Path) -> Document:
    text, parts, attributes = read_utf8(path), ["<p>"], dict[str, str]()
    anchor = options = ""
    # A definition ends at a blank line, unless nothing is in it yet.
    is_in_definition = is_definition_empty = False

    def render_inline(line: str) -> str:
        return escape(re.sub(r"\{([\w-]+)\}", lambda m: attributes.get(m[1], m[0]), line))

    for match in _BLOCK.finditer(text):
        is_blank = match["line"] is not None and not match["line"].strip()
        if match["term"] and is_definition_empty:  # several terms share a definition
            parts.pop()
        elif is_in_definition and (
            match["term"] or match["title"] or (is_blank and not is_definition_empty)
        ):
            parts.append("</dd></dl>")
            is_in_definition = False
        is_definition_empty &= is_blank
        if match["term"]:
            opening_tag = "" if is_in_definition else "<dl>"
            parts += [f"{opening_tag}<dt>{render_inline(match['term'])}</dt>", "<dd><p>"]
            parts[-1] += render_inline(match["definition"] or "")
            is_in_definition, is_definition_empty = True, not match["definition"]
        elif title := match["title"]:
            anchor = anchor or "_" + "_".join(re.findall(r"[^\W_]+", title.lower()))
            level = len(match["level"])
            parts.append(f'<h{level} id="{anchor}">{render_inline(title)}</h{level}><p>')
        elif match["attribute"]:
            attributes[match["attribute"]] = match["value"] or ""
        elif (delimiter := match["delimiter"]) and delimiter.startswith("|"):
            parts.append(_render_table(render_inline(match["body"]), options))
        elif delimiter and not delimiter.startswith("/"):
            parts.append(f"<pre>{escape(match['body'])}</pre><p>")
        elif re.fullmatch(r"\+|--|[=*_]{4,}", line := match["line"] or ""):
            parts.append("<p>")
        elif is_blank:
            parts[-1] += "<p>"
        elif line and not line.startswith(("//", "include::")):
            parts.append(("<br>" if re.match(r" *[-*.]+ ", line) else " ") + render_inline(line))
        anchor, options = match["anchor"] or "", match["options"] or ""
    include_count = len(re.findall(r"(?m)^include::", text))
    document = convert_html("".join(parts))
    if include_count:
        document.warning = f"{include_count} include directives were not followed"
    return document


def _render_table(body: str, options: str) -> str:
    """Return the escaped `body` as HTML. `cols`, or else its first line, gives the width."""
    separator = re.compile(r"(?<!\\)\|")
    column_count = len(separator.findall(body.strip().partition("\n")[0]))
    if columns := re.search(r'cols=(?:"([^"]*)"|([^,\]]*))', options):
        specifiers = re.split("[,;]", columns[1] or columns[2] or "")
        repeats = (re.match(r" *(\d+)\*" if specifiers[1:] else r"(\d+)", s) for s in specifiers)
        column_count = sum(int(repeat[1]) if repeat else 1 for repeat in repeats)
    cells = [f"<td>{cell}</td>".replace(r"\|", "|") for cell in separator.split(body)[1:]]
    # A cell specifier, such as `2+|`, may move cells to other columns.
    if not column_count or len(cells) % column_count or re.search(r"\d[+*][a-z<^>]*\|", body):
        return f"<pre>{body}</pre><p>"
    rows = ("".join(cells[i : i + column_count]) for i in range(0, len(cells), column_count))
    return f"<table><tr>{'<tr>'.join(rows)}</table><p>"

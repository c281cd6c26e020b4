"""The headings and literal blocks of reStructuredText. All other markup is kept as it is typed."""

import re
import textwrap
from html import escape
from pathlib import Path

from sarl.data.converters.html import convert_html
from sarl.data.converters.sections import Document
from sarl.data.converters.text import read_utf8

_STRUCTURE = re.compile(
    r"(?:\A|(?<=\n\n))(?P<overline>[-=~^\"'`#*+]{3,}\n *)?(?P<title>\S.*)\n"
    r"(?P<underline>[-=~^\"'`#*+])(?P=underline){2,} *$"
    r"|^(?P<indent> *+)(?P<lead>\.\. (?:code-block|code|sourcecode)::.*|(?!\.\. ).*::)\n"
    r"(?P<code>(?:(?: *\n)*+(?P=indent)[ \t]+\S.*\n?)+)"
    r"|^(?P<preformatted> *(?:>>> |\+-[-+]+\+$|=+(?: +=+)+$).*(?:\n.+)*)",
    re.MULTILINE,
)


def read_restructured_text(path: Path) -> Document:
    text, offset = read_utf8(path), 0
    parts: list[str] = []
    levels: dict[tuple[bool, str], int] = {}  # a style's level is its order of appearance
    for match in _STRUCTURE.finditer(text):
        parts.append(_render_paragraphs(text[offset : match.start()]))
        offset = match.end()
        if title := match["title"]:
            style = bool(match["overline"]), match["underline"]
            level = levels.setdefault(style, min(len(levels) + 1, 6))
            anchor = "-".join(re.findall(r"[^\W_]+", title.lower()))
            parts.append(f'<h{level} id="{anchor}">{escape(title)}</h{level}>')
            continue
        if match["lead"] and not match["lead"].startswith(".. "):
            parts[-1] += escape(match["lead"].removesuffix(":"))
        parts.append(
            f"<pre>{escape(textwrap.dedent(match['code'] or match['preformatted']))}</pre>"
        )
    return convert_html("".join([*parts, _render_paragraphs(text[offset:])]))


def _render_paragraphs(text: str) -> str:
    paragraphs = (re.sub(r"\n(?= *[-*] )", "<br>", p) for p in re.split(r"\n\s*\n", escape(text)))
    return "".join(f"<p>{paragraph}" for paragraph in paragraphs)

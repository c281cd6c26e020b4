"""What each document format becomes: titles, anchors, and text that keeps its meaning."""

import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sarl.data.converters.sections import CodeBlock, Section
from sarl.data.corpora import read_passages
from sarl.data.section_chunks import split_section
from sarl.utils.errors import SarlError


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_passages(tmp_path / name, **options))

    return write_and_read


def create_pdf(*pages):
    """Return a PDF whose pages draw each row of cells from left to right."""
    font = "<</Font <</F <</Type /Font /Subtype /Type1 /BaseFont /Helvetica>> >> >>"
    references = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type /Catalog /Pages 2 0 R>>"]
    objects.append(f"<</Type /Pages /Kids [{references}] /Count {len(pages)}>>")
    for rows in pages:
        stream = "\n".join(
            f"BT /F 11 Tf {60 + 270 * column} {700 - 14 * line} Td ({cell}) Tj ET"
            for line, cells in enumerate(rows)
            for column, cell in enumerate(cells)
        )
        page = f"/Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources {font}"
        objects.append(f"<<{page} /Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(stream)}>> stream\n{stream}\nendstream")
    body = "".join(f"{number} 0 obj {text} endobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer <</Root 1 0 R>>"


@pytest.mark.parametrize(
    ("markup", "expected_text"),
    [
        ("10<sup>6</sup> cycles, H<sub>2</sub>O, 1<sup>st</sup>", "10^6 cycles, H2O, 1st"),
        ("<p>45<sup>2</sup> g<p><sup>2</sup> Empty.", "45 [2] g\n\n[2] Empty."),
        ("<math><mfrac><mn>1</mn><mrow><mi>x</mi><mo>+</mo><mn>2</mn></math>", "1/(x+2)"),
        ("# *a* __b__ List&lt;T&gt; C:\\d <x-y>e</x-y>f", "# *a* __b__ List<T> C:\\d ef"),
        ("<ul><li><pre># a\nb:<br>  c</pre></ul>", "```\n# a\nb:\n  c\n```"),
        ("<p>Inside</p></body></html><p>Outside", "Inside\n\nOutside"),
        (
            "<header>Login</header><nav>Map</nav><p>Text</p><p style='display: none'>Draft</p>"
            "<div class=navfooter>Prev Up Next</div><footer>Copyright</footer>",
            "Text",
        ),
        ("<p role=tabpanel hidden>Second tab", "Second tab"),
        (
            "<table><tr><th rowspan=2>Plan<th colspan=2>Fee<tr><th>setup<th>monthly"
            "<tr><td rowspan=2>a|b<td><td>30<tr><td>5</table>",
            "| Plan | Fee setup | Fee monthly |\n| --- | --- | --- |\n"
            "| a\\|b |  | 30 |\n| a\\|b | 5 |  |",
        ),
        (
            "<table><tr><th>Name<th>Code<tr><td>x<td><pre>a\nb</pre></table>",
            "Name: x\n\nCode:\n\n```\na\nb\n```",
        ),
    ],
)
def test_html_text(read, markup, expected_text):
    assert [passage.text for passage in read("a.html", markup)] == [expected_text]


def test_html_sections_have_heading_path_anchor_and_term(read):
    passages = read(
        "a.html",
        """<header><h1>Guide</h1>Login</header>
        <section id=backup><h2>Backup<a class=headerlink>¶</a></h2>
        <div class=warning><h3>Warning</h3><p>Slow.</p></div><p>Run it.</p>
        <dl><dt id=all>-a</dt><dt>--all</dt><dd>Every file.
        <dl><dt>deep</dt><dd>Recursive.</dd></dl>Optional.</dd><dt>-b</dt><dd></dd></dl>
        <p>Done.</p></section>""",
    )
    assert [(p.title, p.link, p.text) for p in passages] == [
        ("Guide: Backup", "a.html#backup", "Warning:\n\nSlow.\n\nRun it."),
        ("Guide: Backup", "a.html#all", "-a, --all: Every file."),
        ("Guide: Backup: -a, --all", "a.html#all", "deep: Recursive."),
        ("Guide: Backup", "a.html#all", "-a, --all: Optional."),
        ("Guide: Backup", "a.html#backup", "-b"),
        ("Guide: Backup", "a.html#backup", "Done."),
    ]


def test_every_chunk_of_a_long_definition_has_its_term(read):
    sentences = [f"Sentence number {number} is here." for number in range(60)]
    passages = read("a.html", f"<dl><dt>work_mem<dd>{' '.join(sentences)}</dl>")
    assert len(passages) > 3
    assert " ".join(p.text.removeprefix("work_mem: ") for p in passages) == " ".join(sentences)
    assert all(passage.text.startswith("work_mem: ") for passage in passages)


def test_every_chunk_of_a_long_table_names_its_columns(read):
    header = "| Model | Weight |\n| --- | --- |\n"
    rows = [f"| Pump {number} | {number} kg |" for number in range(100)]
    *passages, last = read("a.md", header + "\n".join(rows) + f"\n| Big | {'heavy ' * 100} |")
    tables = [passage.text for passage in passages if "Big" not in passage.text]
    assert len(tables) > 3
    assert all(text.startswith(header) for text in tables)
    assert [row for text in tables for row in text.split("\n")[2:]] == rows
    assert last.text.startswith("Model: Big: ")


@given(st.lists(st.from_regex(r" {0,4}[aé]{1,20}|", fullmatch=True), min_size=8, max_size=40))
def test_code_chunks_are_bounded_and_keep_every_line(lines):
    chunks = split_section(Section([CodeBlock("\n".join(lines), "py")], term="f"), 80)
    assert all(len(c.encode()) <= 80 and c.startswith("f:\n```py\n") for c in chunks)
    code_lines = [line for chunk in chunks for line in chunk.split("\n")[1:] if "`" not in line]
    assert [*filter(None, code_lines)] == [*filter(None, lines)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.md",
            "# Shop\n## Hours: 9 to 5\n## Saw\n### Price\n49\n## Drill {#d}\n### Price\n99",
            [
                ("Shop: Hours: 9 to 5", "hours-9-to-5", "Hours: 9 to 5"),
                ("Shop: Saw: Price", "price", "49"),
                ("Shop: Drill: Price", "price-1", "99"),
            ],
        ),
        ("a.md", "# A\n1\n# B\n2", [("a: A", "a", "1"), ("a: B", "b", "2")]),
        ("a.md", "---\ntitle: Refunds\n---\n## When\nSoon", [("Refunds: When", "when", "Soon")]),
        ("a.md", '+++\ntitle = "Refunds"\n+++\nSoon', [("Refunds", "", "Soon")]),
        ("a.md", "---\n\nIt costs 49.\n\n---\n\nOther", [("a", "", "It costs 49.\n\nOther")]),
        (
            "a.md",
            "List<String>, <input-file> and <b>bold</b>.\n\n<script> is a tag.\n\nEnd",
            [("a", "", "List<String>, <input-file> and bold.\n\n<script> is a tag.\n\nEnd")],
        ),
        ("a.md", "```yaml\na:\n  b: 5\n```", [("a", "", "```yaml\na:\n  b: 5\n```")]),
        (
            "a.mdx",
            "import Tab from 'x';\n\n<Tab label=\"npm\">\n    Use List<T>.\n</Tab>\n{/* no */}\n"
            "```\n\nimport a from 'b';\n<Tab />\n```",
            [("a", "", "npm: Use List<T>.\n\n```\nimport a from 'b';\n<Tab />\n```")],
        ),
        (
            "a.adoc",
            "= Doc\n:name: Acme\n\n[[opts]]\n== Options\n\n-a::\n--all::\n  All {name}.\n+\nMore."
            '\n\n// no\n[source]\n----\na:\n  b\n----\n[cols="2*"]\n|===\n|A\n|B\n|1 |2\n|===\n',
            [
                ("Doc: Options", "opts", "-a, --all: All Acme.\n\nMore."),
                (
                    "Doc: Options",
                    "opts",
                    "```\na:\n  b\n```\n\n| A | B |\n| --- | --- |\n| 1 | 2 |",
                ),
            ],
        ),
        (
            "a.rst",
            "Doc\n===\n\nSet up\n------\n\nRun::\n\n  a\n    b\n\nDone.",
            [("Doc: Set up", "set-up", "Run:\n\n```\na\n  b\n```\n\nDone.")],
        ),
        ("a.py", "def f():\n    pass\n", [("a.py", "", "```py\ndef f():\n    pass\n```")]),
    ],
)
def test_markup_sections(read, name, content, expected):
    assert [(p.title, p.anchor, p.text) for p in read(name, content)] == expected


def test_docx_equation_becomes_linear_text(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.docx", "w") as archive:
        archive.writestr(
            "word/document.xml",
            '<document xmlns="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
            'xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"><body><p>'
            "<r><t>Load </t></r><m:oMath><m:r><m:t>W=</m:t></m:r><m:sSup><m:sSupPr/>"
            "<m:e><m:r><m:t>10</m:t></m:r></m:e><m:sup><m:r><m:t>3</m:t></m:r></m:sup></m:sSup>"
            "</m:oMath><r><t> kg</t></r></p></body></document>",
        )
    assert [p.text for p in read_passages(tmp_path / "a.docx")] == ["Load W=10^3 kg"]


def test_pdf_reads_prose_by_column_and_table_by_row_and_reports_empty_pages(read, capsys):
    left = ["The ferry to the island", "leaves the north pier every", "morning at seven sharp."]
    right = ["Tickets for bicycles are", "sold only at the kiosk", "beside the old station."]
    table = [(f"Plan for {n} people", f"Costs {n}0 euros a month") for n in (2, 3, 4)]
    prose, rows = read("a.pdf", create_pdf([*zip(left, right, strict=True)], [], table))
    assert prose.text == f"{' '.join(left)}\n\n{' '.join(right)}"
    assert (rows.link, rows.text) == ("a.pdf#page=3", "\n".join(map(" ".join, table)))
    assert "1 of 3 pages have no text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.html", "<p>Le café ferme à midi".encode("cp1252"), "it is not UTF-8"),
        ("a.html", "<font>" * 3000 + "Text", "depth"),
        ("a.js", "x=1;" * 2000, "minified"),
    ],
    ids=["charset", "depth", "minified"],
)
def test_unreadable_document_is_listed(read, capsys, name, content, cause):
    with pytest.raises(SarlError, match="no document could be read"):
        read(name, content)
    assert cause in capsys.readouterr().err

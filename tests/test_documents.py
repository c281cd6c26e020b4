"""Directories of documents, and text without spaces."""

import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import TOKENIZER, ScriptedEpisode

import sarl
from sarl.data.documents import read_documents
from sarl.data.logs import write_jsonl
from sarl.utils.errors import SarlError

PDF = b"""%PDF-1.4
1 0 obj <</Type /Catalog /Pages 2 0 R>> endobj
2 0 obj <</Type /Pages /Kids [3 0 R] /Count 1>> endobj
3 0 obj <</Type /Page /Parent 2 0 R /MediaBox [0 0 300 300] /Contents 4 0 R
/Resources <</Font <</F <</Type /Font /Subtype /Type1 /BaseFont /Helvetica>> >> >> >> endobj
4 0 obj <</Length 64>> stream
BT /F 12 Tf 20 200 Td (Pumps are) Tj 0 -14 Td (blue.) Tj ET
endstream endobj
trailer <</Root 1 0 R>>"""
DOCX = """<w:document xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">
<w:body><w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr><w:r><w:t>Valves</w:t></w:r></w:p>
<w:p><w:r><w:t>Valves are red.</w:t></w:r></w:p></w:body></w:document>"""
HTML = """<meta charset="gbk"><title>Tab</title><nav>Home</nav><h1>Hoses</h1><!-- secret -->
<script>secret()</script>
<p>Hoses are <b>gre</b>en.</p><h2>尺寸</h2><table><td>A</td><td>2 m</table>"""
CITIES = {"北京": "烤鸭", "上海": "小笼包", "成都": "火锅", "广州": "点心", "西安": "肉夹馍"}


def test_each_document_type_is_read_and_skipped_files_are_logged(tmp_path, capsys):
    (directory := tmp_path / "docs" / "parts").mkdir(parents=True)
    files = {
        "a.TXT": b"Taps are white.",
        "b.md": b"---\ndraft: true\n---\n# Pipes\nPipes are [black](http://x.example).",
        "c.html": HTML.encode("gbk"),
        "d.pdf": PDF,
        "broken.pdf": b"%PDF",
        "latin.txt": b"caf\xe9",
        "empty.md": b"",
        "questions.csv": b"question,answer",
        ".secret.txt": b"secret",
    }
    for name, content in files.items():
        (directory / name).write_bytes(content)
    with zipfile.ZipFile(directory / "e.docx", "w") as archive:
        archive.writestr("word/document.xml", DOCX)
    (directory / "link.txt").symlink_to(directory / ".secret.txt")
    passages = list(read_documents(directory.parent))
    assert [(p.id.removeprefix("docs/parts/")[:-16], p.title, p.text) for p in passages] == [
        ("a.TXT#", "a", "Taps are white."),
        ("b.md#", "Pipes", "Pipes are black."),
        ("c.html#", "Hoses", "Hoses are green."),
        ("c.html#", "Hoses: 尺寸", "A\n\n2 m"),
        ("d.pdf#page1-", "d", "Pumps are blue."),
        ("e.docx#", "Valves", "Valves are red."),
    ]
    assert passages[0].url == "docs/parts/a.TXT"
    log = capsys.readouterr().err
    assert all(name in log for name in ("broken.pdf", "latin.txt", "empty.md", "link", "1 .csv"))


def test_directory_without_documents_creates_no_index(tmp_path):
    (tmp_path / "docs").mkdir()
    with pytest.raises(SarlError, match="no document could be read"):
        sarl.build_index(tmp_path / "docs", tmp_path / "index")
    assert [path.name for path in tmp_path.iterdir()] == ["docs"]


@given(st.text("ab .\n北京。𠮷", min_size=1, max_size=300).filter(str.strip))
def test_chunks_are_bounded_and_lose_no_text(tmp_path_factory, text):
    (path := tmp_path_factory.mktemp("chunks") / "a.txt").write_text(text, encoding="utf-8")
    chunks = [passage.text for passage in read_documents(path, chunk_bytes=32)]
    assert max(len(chunk.encode()) for chunk in chunks) <= 32
    assert "".join("".join(chunks).split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("query", "expected_id"),
    [("首都在哪里", 0), ("京都の寺は？", 1), ("서울의 인구", 2), ("猫", 3), ("ｉＰｈｏｎｅ", 3)],  # noqa: RUF001
)
def test_chinese_japanese_and_korean_are_searchable(tmp_path, query, expected_id):
    texts = [
        "中国的首都是北京。",
        "京都には古い寺が多い。",
        "서울은 인구가 많다.",
        "我的iPhone里有猫。",
    ]
    write_jsonl(tmp_path / "c.jsonl", ({"id": n, "text": text} for n, text in enumerate(texts)))
    assert sarl.build_index(tmp_path / "c.jsonl", tmp_path / "ix").search(query)[0].id == str(
        expected_id
    )


@pytest.mark.parametrize("limit", range(3, 9))
def test_token_limits_never_split_a_character(limit):
    assert len(TOKENIZER.encode_text("北")) == 3
    whole = "北京市"[: limit // 3]
    assert TOKENIZER.trim("北京市", limit) == whole
    scripted = ScriptedEpisode(
        1, "北京市", infer=True, mode="guided", think_tokens=0, answer_tokens=limit
    )
    assert scripted.episode.answer == whole


def test_chinese_works_in_index_train_and_ask(tmp_path, train):
    (tmp_path / "文档").mkdir()
    for city, dish in CITIES.items():
        text = f"{'这是一座古老的城市。' * 30}{city}最有名的食物是{dish}。"
        (tmp_path / "文档" / f"{city}.txt").write_text(text, encoding="utf-8")
    rows = "".join(f"{city}最有名的食物是什么,{dish}\n" for city, dish in CITIES.items())
    (tmp_path / "问题.csv").write_text(f"问题,答案\n{rows}", encoding="utf-8")
    index = sarl.build_index(tmp_path / "文档", tmp_path / "index", chunk_bytes=60)
    for city, dish in CITIES.items():
        assert dish in index.search(f"{city}最有名的食物是什么")[0].text
    run = train(
        questions=tmp_path / "问题.csv",
        columns={"question": "问题", "answers": "答案"},
        index=index.path,
        out=tmp_path / "run",
        steps=1,
        instructions="先搜索再回答。",
    )
    assert {row["answers"][0] for row in run.read("episodes")} <= set(CITIES.values())
    agent = sarl.Agent.load(run, method="rag")
    assert "火锅" in agent.ask("成都最有名的食物是什么").searches[0].passages[0].text
    assert sarl.Agent.load(run).settings.instructions == "先搜索再回答。"

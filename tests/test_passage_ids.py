"""Generated passage ids, chunked rows, and gold ids resolved against an index."""

import asyncio
import random
from dataclasses import replace

import pytest

import sarl
from sarl.data import documents
from sarl.data.converters.sections import Document, Section
from sarl.data.corpora import ROW_CHUNK_BYTES, read_passages
from sarl.data.logs import write_jsonl
from sarl.retrieval.factory import resolve_gold_ids
from sarl.retrieval.retriever import NoCorpus, read_page
from sarl.utils.errors import SarlError


def generate_sentences(count, seed=0):
    rng = random.Random(seed)
    return [
        f"Valve {rng.randrange(10**9)} has serial {rng.randrange(10**9)}." for _ in range(count)
    ]


def build_from_rows(tmp_path, rows):
    write_jsonl(tmp_path / "corpus.jsonl", rows)
    return sarl.build_index(tmp_path / "corpus.jsonl", tmp_path / "index", replace=True)


def resolve_ids(index, *gold_ids, text="Who?", answer="Al", strict=True):
    question = sarl.Question("q7", text, (answer,), gold_ids)
    return resolve_gold_ids([question], index, strict=strict)[0].gold_ids


@pytest.mark.parametrize("separator", ["\n\n", "\n", " "])
@pytest.mark.parametrize("inserted_count", [1, 5, 30])
def test_insertion_at_top_of_document_keeps_later_chunk_ids(tmp_path, separator, inserted_count):
    path, sentences = tmp_path / "manual.txt", generate_sentences(500)
    path.write_text(separator.join(sentences))
    before = [passage.id for passage in read_passages(path)]
    path.write_text(separator.join(generate_sentences(inserted_count, seed=1) + sentences))
    after = [passage.id for passage in read_passages(path)]
    assert len(before) > 40
    assert before[4:] == after[-len(before[4:]) :]


def test_inserted_row_keeps_generated_ids(tmp_path):
    rows = [{"text": sentence} for sentence in generate_sentences(3)]
    passage = build_from_rows(tmp_path, rows[1:]).get_passage(1)
    assert build_from_rows(tmp_path, rows).get_passage(2) == passage


def test_gold_id_follows_pdf_chunk_to_another_page(tmp_path, monkeypatch):
    def build_from_pages(*texts):
        document = Document([Section([text], page_number=n) for n, text in enumerate(texts, 1)])
        monkeypatch.setitem(documents.DOCUMENT_READERS, ".pdf", lambda path: document)
        return sarl.build_index(tmp_path / "a.pdf", tmp_path / "index", encoder="", replace=True)

    (tmp_path / "a.pdf").touch()
    gold_id = build_from_pages("Pumps are blue.").get_passage(0).id
    index = build_from_pages("Preface.", "Pumps are blue.")
    assert resolve_ids(index, gold_id) == (index.get_passage(1).id,)


def test_duplicate_content_and_input_names_get_distinct_ids(tmp_path):
    for name in "ab":
        (tmp_path / name / "docs").mkdir(parents=True)
        (tmp_path / name / "docs" / "faq.txt").write_text("Same text.")
        write_jsonl(tmp_path / name / "corpus.jsonl", [{"text": "Same text."}] * 2)
    passages = list(read_passages(sorted(tmp_path.glob("*/*"))))
    assert len({passage.id for passage in passages}) == len(passages) == 6
    assert [p.url for p in passages if p.url] == ["a/docs/faq.txt", "b/docs/faq.txt"]


@pytest.mark.parametrize("title", ["Acme", ""])
def test_long_row_is_chunked_and_gold_id_resolves_to_evidence(tmp_path, title):
    sentences = generate_sentences(200)
    sentences[100], sentences[199] = "The workshop stands in Averly.", "Zelda Quorn leads it."
    index = build_from_rows(tmp_path, [{"id": "k1", "title": title, "text": " ".join(sentences)}])
    chunks = index.page(title or "k1")
    assert " ".join(chunk.text for chunk in chunks) == " ".join(sentences)
    assert max(len(chunk.text) for chunk in chunks) <= ROW_CHUNK_BYTES
    assert (chunks[0].id, {chunk.title for chunk in chunks}) == ("k1", {title})
    assert asyncio.run(read_page(index, chunks[2], timeout=30)) == chunks
    question = "Who leads the workshop that stands in Averly?"
    assert resolve_ids(index, "k1", text=question, answer="Zelda Quorn") == (chunks[-1].id,)
    [expected_id] = [chunk.id for chunk in chunks if "Averly" in chunk.text]
    assert resolve_ids(index, "k1", text=question, answer="Elsewhere") == (expected_id,)


def test_read_page_falls_back_to_search():
    first, second = (sarl.Passage(passage_id, "Acme", "Text") for passage_id in ("9", "10"))

    class SearchOnly:
        def search(self, query, top_k):
            return [second, replace(first, id="1", title="Other")]

    assert asyncio.run(read_page(SearchOnly(), first, timeout=30)) == [first, second]


def test_gold_ids_are_checked_against_local_index(tmp_path, capsys):
    index = build_from_rows(tmp_path, [{"id": n, "text": "Text"} for n in ("p1", "p2", "a,b", 3)])
    assert resolve_ids(index, "p1,p2") == resolve_ids(index, "p1; p2") == ("p1", "p2")
    assert resolve_ids(index, "a,b", "3.0") == ("a,b", "3")
    with pytest.raises(SarlError, match=rf"question q7 .* 'p1,p9'.* {index.path}"):
        resolve_ids(index, "p1,p9")
    assert resolve_ids(index, "p1", "p9", strict=False) == ()
    assert "Warning: the index lacks" in capsys.readouterr().err
    assert resolve_ids(NoCorpus(), "p9") == ("p9",)

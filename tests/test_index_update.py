"""Updating an index of documents, its default models, and the links of its passages."""

import json
import shutil

import numpy as np
import pytest
import torch

import sarl
from sarl.cli import main
from sarl.data import documents
from sarl.retrieval import vectors
from sarl.retrieval.default_models import DEFAULT_ENCODER
from sarl.retrieval.encoder import Encoder, load_model
from sarl.retrieval.follower import IndexFollower
from sarl.utils.errors import SarlError

PAGES = {
    "cars.md": "# Cars\nMechanics repair the cars and the trucks. See [pets](pets/index.md#milk).",
    "pets/index.md": "# Pets\n## Milk\nThe kittens purr and drink milk.\n## Food\nThey eat fish.",
    "same.txt": "The text that repeats.",
}


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs" / "pets").mkdir(parents=True)
    for name, text in PAGES.items():
        (tmp_path / "docs" / name).write_text(text)
    return tmp_path / "docs"


def record_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def call_original(self, *arguments):
        calls.append(arguments)
        return original(self, *arguments)

    monkeypatch.setattr(owner, name, call_original)
    return calls


def test_default_index_is_reranked_and_update_encodes_only_changes(docs, tmp_path, monkeypatch):
    follower = IndexFollower(index := sarl.build_index(docs, out := tmp_path / "index"))
    [best] = index.search("What do young cats drink?", 1)
    assert (index.kind, best.title) == ("reranked", "Pets: Milk")
    assert best.score == 2 / 61  # first for both the hybrid stage and the cross-encoder
    assert load_model(Encoder, DEFAULT_ENCODER)._model.dtype == torch.float32  # stored as bf16
    assert len(index.search("cats", 100)) == len(index)
    (docs / "pets/index.md").write_text(PAGES["pets/index.md"].replace("fish", "tuna"))
    (docs / "cars.md").unlink()
    converted = record_calls(monkeypatch, documents._Chunker, "convert_file")
    encoded = record_calls(monkeypatch, Encoder, "encode_passages")
    sarl.build_index(docs, out, update=True)
    assert [name for _, name in converted] == ["pets/index.md"]
    # The first call checks that the encoder still gives the stored vectors.
    assert encoded[1:] == [(["Pets: Food\nThey eat tuna."],)]
    updated, rebuilt = follower.get_current(), sarl.build_index(docs, tmp_path / "rebuilt")
    assert (updated.kind, updated.fingerprint) == ("reranked", rebuilt.fingerprint)
    actual, expected = (sarl.open_index(i, "dense").search("food", 9) for i in (updated, rebuilt))
    assert {p.id: p.score for p in actual} == pytest.approx({p.id: p.score for p in expected}, 0.02)


def test_documents_in_another_language_get_bm25(tmp_path):
    (tmp_path / "a.txt").write_text("Der Zug fährt um acht Uhr ab.", encoding="utf-8")
    assert type(sarl.build_index(tmp_path / "a.txt", tmp_path / "index")) is sarl.Bm25Index


def test_update_keeps_options_and_equals_rebuild(docs, tmp_path):
    copy = shutil.copytree(docs, tmp_path / "other" / "docs")
    options = {"encoder": "", "chunk_bytes": 40, "base_url": "https://example.com/v1"}
    sarl.build_index([docs, copy], out := tmp_path / "index", **options)
    (docs / "same.txt").unlink()  # the id of its copy loses the suffix -2
    (docs / "added.txt").write_text("A new page. " * 9)
    for name in ("first", "second"):
        updated = sarl.build_index([docs, copy], out, update=True)
        rebuilt = sarl.build_index([docs, copy], tmp_path / name, **options)
        assert updated.fingerprint == rebuilt.fingerprint
    moved = sarl.build_index([docs, copy], out, update=True, base_url="https://example.org")
    assert moved.get_passage(len(moved) - 1).url == "https://example.org/same.txt"


def test_update_refuses_part_of_the_corpus(docs, tmp_path):
    index = sarl.build_index(docs, out := tmp_path / "index", encoder="")
    with pytest.raises(SarlError, match=r"needs the whole corpus.*docs"):
        sarl.build_index(docs / "cars.md", out, update=True)
    assert sarl.open_index(out).fingerprint == index.fingerprint


def test_update_of_quantized_vectors_reuses_them_and_detects_other_encoder(tmp_path, monkeypatch):
    class LookupEncoder:
        def __init__(self, seed):
            table = np.random.default_rng(seed).standard_normal((300, 16), np.float32)
            self.table = table / np.linalg.norm(table, axis=1, keepdims=True)

        def encode_passages(self, texts):
            return self.table[list(map(int, texts))]

    monkeypatch.setattr(vectors, "MAX_EXACT_PASSAGES", 100)
    rows, encoder = [{"id": n, "text": str(n)} for n in range(300)], LookupEncoder(0)
    index = sarl.build_index(rows[1:], tmp_path / "index")
    passages = [sarl.Passage(str(n), "", str(n)) for n in range(300)]
    vectors.write_vectors(passages[1:], 299, encoder, tmp_path / "old")
    stored = vectors.StoredVectors(tmp_path / "old", index.store)
    assert (stored.matches_encoder(encoder), stored.matches_encoder(LookupEncoder(1))) == (
        True,
        False,
    )
    encoded = record_calls(monkeypatch, LookupEncoder, "encode_passages")
    vectors.write_vectors(passages, 300, encoder, tmp_path / "new", stored)
    assert encoded == [(["0"],)]
    updated = vectors._read_faiss_file(tmp_path / "new", 0)
    assert updated.search(encoder.table, 1)[1][:, 0].tolist() == list(range(300))


@pytest.mark.parametrize(
    ("base_url", "expected_url"),
    [
        (None, "docs/pets/index.md"),
        ("https://example.com/v1", "https://example.com/v1/pets/"),
        ("https://example.com/{page}.html", "https://example.com/pets/index.html"),
        ("https://example.com/blob/{path}", "https://example.com/blob/pets/index.md"),
    ],
)
def test_link_resolves_to_published_section(docs, tmp_path, base_url, expected_url):
    index = sarl.build_index(docs, tmp_path / "index", encoder="", base_url=base_url)
    assert index.get_links(index.get_passage(0)) == [("pets", expected_url, "milk")]
    assert index.page(expected_url)[0].link == f"{expected_url}#milk"


def test_search_adds_neighbors_from_the_same_section(tmp_path, capsys):
    names = ["alder", "birch", "cedar", "damson"]
    text = "".join(f"This is about the {name}.\n\n" for name in names)
    (tmp_path / "a.md").write_text(f"# A\n{text}# B\nAnother section.")
    sarl.build_index(tmp_path / "a.md", tmp_path / "index", encoder="", chunk_bytes=30)
    main(["search", str(tmp_path / "index"), "cedar damson", "--neighbors", "--json"])
    passages = json.loads(capsys.readouterr().out)
    assert [p["text"].split()[-1] for p in passages] == ["birch.", "cedar.", "damson."]
    assert [p["score"] > 0 for p in passages] == [False, True, True]


def test_base_url_must_be_http(docs, tmp_path):
    with pytest.raises(SarlError, match="base_url must be"):
        sarl.build_index(docs, tmp_path / "index", base_url="docs.example.com")

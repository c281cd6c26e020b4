import asyncio
import json
import shutil
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sarl
from sarl.data.logs import write_jsonl
from sarl.retrieval import retriever
from sarl.retrieval.retriever import retrieve
from sarl.utils.errors import RemoteCallError, SarlError

ROWS = [
    {
        "id": "a",
        "title": "Café culture",
        "text": "People sit and talk.",
        "url": "https://a.example",
    },
    {"id": "b", "title": "Rivers", "text": "A river runs to the sea."},
    {"id": "c", "title": "Boats", "text": "A boat floats on rivers."},
]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    write_jsonl(directory / "corpus.jsonl", ROWS)
    return sarl.build_index(directory / "corpus.jsonl", directory / "index")


def test_search_stems_folds_accents_and_boosts_titles(index):
    assert [passage.id for passage in index.search("which RIVER", 10**9)] == ["b", "c"]
    [found] = index.search("cafe")
    assert vars(found) == ROWS[0] | {"score": found.score, "anchor": ""}


@given(st.text('"():*+-^~[]{}\\/ ', max_size=12))
def test_query_operators_are_plain_text(index, noise):
    assert index.search(noise) == []
    assert index.search(f"{noise} NOT boat {noise}") == index.search("boat")


def test_failed_build_leaves_no_output(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", [*ROWS, ROWS[0]])
    with pytest.raises(SarlError, match="line 4: the id 'a' was used"):
        sarl.build_index(tmp_path / "corpus.jsonl", tmp_path / "index")
    assert [path.name for path in tmp_path.iterdir()] == ["corpus.jsonl"]


def test_newer_index_format_asks_for_upgrade(index, tmp_path):
    manifest = shutil.copytree(index.path, tmp_path / "index") / "index.json"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(SarlError, match=r"format 99.*upgrade sarl"):
        sarl.Bm25Index(tmp_path / "index")


class FlakyRetriever:
    def __init__(self, *failures):
        self.failures, self.call_count, self.unblock = list(failures), 0, threading.Event()

    def search(self, query, top_k):
        self.call_count += 1
        failure = self.failures.pop(0) if self.failures else None
        if failure == "hang":
            self.unblock.wait(30)
        if failure == "raise":
            raise ConnectionError("refused")
        return ["found"]


def test_retries_are_bounded_and_hung_call_times_out(monkeypatch):
    monkeypatch.setattr(retriever, "FIRST_PAUSE_SECONDS", 0)
    recovering, failing = FlakyRetriever("hang", "raise"), FlakyRetriever(*["raise"] * 9)
    assert asyncio.run(retrieve(recovering, "q", 1, timeout=0.5)) == ["found"]
    recovering.unblock.set()
    with pytest.raises(RemoteCallError, match=r"failed 3 times.*refused"):
        asyncio.run(retrieve(failing, "q", 1, timeout=5))
    assert failing.call_count == 3


@pytest.mark.parametrize(
    ("query", "texts"),
    [
        ("C++ client", ["The C client.", "The C# client.", "The C++ client."]),
        ("C# client", ["The C client.", "The C++ client.", "The C# client."]),
        ("C client", ["The C# client.", "The C++ client.", "The C client."]),
        ("release 1.4.2", ["Release 2.4.1", "Release 4.2.1", "Release v1.4.2."]),
        ("--no-verify", ["Use --verify.", "Use --no-verify."]),
        ("รถไฟ", ["ห้องสมุดเปิดทุกวันยกเว้นวันจันทร์", "รถไฟออกจากสถานีเวลาแปดโมง"]),
    ],
)
def test_identifiers_and_thai_words_rank_their_passage_first(tmp_path, query, texts):
    index = sarl.build_index([{"text": text} for text in texts], tmp_path)
    assert index.search(query)[0].text == texts[-1]

"""Dense, hybrid, HTTP and a user's own retrievers, and the server of an index."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import faiss
import httpx2
import numpy as np
import pytest
from chat_server import chat_server

import sarl
from sarl.data.logs import write_jsonl
from sarl.data.questions import read_questions
from sarl.retrieval import vectors
from sarl.retrieval.encoder import Encoder
from sarl.utils.errors import RemoteCallError, SarlError

ENCODER = "intfloat/e5-small-v2"
ROWS = [
    {"id": "car", "title": "Garage", "text": "Mechanics repair cars and trucks.", "url": "a"},
    {"id": "cat", "title": "Pets", "text": "Kittens purr and drink milk."},
    {"id": "zx", "title": "Garage", "text": "Part ZX81 is out of stock.", "url": "a"},
]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hybrid")
    write_jsonl(directory / "corpus.jsonl", ROWS)
    return sarl.build_index(directory / "corpus.jsonl", directory / "index", encoder=ENCODER)


@pytest.fixture(scope="module")
def encoder():
    return Encoder(ENCODER)


def test_dense_matches_paraphrase_and_hybrid_sums_reciprocal_ranks(hybrid):
    bm25, dense = (sarl.open_index(hybrid.path, kind) for kind in ("bm25", "dense"))
    assert bm25.search("fixing automobiles") == []
    assert dense.search("fixing automobiles")[0].id == "car"
    best, second, _ = hybrid.search("ZX81")
    assert (best.id, best.score, second.score) == ("zx", 2 / 61, 1 / 62)
    assert hybrid.search(" ") == []


def test_e5_encoder_adds_prefixes(encoder):
    plain = encoder._model.encode(["query: cats", "passage: cats"], prompt="")
    assert encoder.encode_query("cats")[0] @ plain[0] == pytest.approx(1, abs=1e-5)
    assert np.argmax(plain @ encoder.encode_passages(["cats"])[0]) == 1


def test_ready_made_vectors_map_to_corpus_rows(hybrid, encoder, tmp_path):
    ready, corpus = faiss.IndexFlatIP(384), hybrid.path.parent / "corpus.jsonl"
    ready.add(encoder.encode_passages([row["text"] for row in ROWS[::-1]]))
    faiss.write_index(ready, str(file := tmp_path / "e5_Flat.index"))
    index = sarl.build_index(corpus, tmp_path / "index", encoder=ENCODER, vectors=file)
    assert index.search("fixing automobiles")[0].id == "zx"  # the file's first row is its last
    write_jsonl(tmp_path / "short.jsonl", ROWS[:2])
    with pytest.raises(SarlError, match="has 3 vectors, but the corpus has 2"):
        sarl.build_index(tmp_path / "short.jsonl", tmp_path / "bad", encoder=ENCODER, vectors=file)


def test_replace_keeps_stored_encoder_until_it_is_dropped(hybrid, tmp_path):
    out = shutil.copytree(hybrid.path, tmp_path / "index")
    write_jsonl(corpus := tmp_path / "corpus.jsonl", ROWS[:2])
    rebuilt = sarl.build_index(corpus, out, replace=True)
    assert (len(rebuilt), rebuilt.search("fixing automobiles")[0].id) == (2, "car")
    sarl.build_index(corpus, out, replace=True, encoder="")
    assert type(sarl.open_index(out)) is sarl.Bm25Index
    assert not list(out.rglob("*.faiss"))


def test_replace_keeps_ready_made_vectors_only_for_unchanged_corpus(tmp_path):
    rows = [{"id": "empty", "text": ""}, {"id": "long", "text": "Many words. " * 500}]
    write_jsonl(corpus := tmp_path / "corpus.jsonl", rows)
    (flat_index := faiss.IndexFlatIP(384)).add(np.eye(2, 384, dtype=np.float32))
    faiss.write_index(flat_index, str(file := tmp_path / "flat.index"))
    out = sarl.build_index(corpus, tmp_path / "index", encoder=ENCODER, vectors=file).path
    rebuilt = sarl.build_index(corpus, out, replace=True)
    assert (len(rebuilt), rebuilt.directory.manifest["vectors"]) == (2, str(file))
    write_jsonl(corpus, rows[::-1])
    with pytest.raises(SarlError, match=r"corpus has changed.*flat\.index"):
        sarl.build_index(corpus, out, replace=True)
    assert sarl.Bm25Index(out).fingerprint == rebuilt.fingerprint


def test_failed_vector_write_raises_os_error(encoder, tmp_path):
    (tmp_path / "vectors").symlink_to("/dev/full")
    passages = [sarl.Passage("p", "", "Text")] * 100
    with pytest.raises(OSError, match="No space left"):
        vectors.write_vectors(passages, len(passages), encoder, tmp_path / "vectors")


def test_large_corpus_gets_ivf_index(tmp_path, monkeypatch):
    table = np.random.default_rng(0).standard_normal((7000, 32), np.float32)
    faiss.normalize_L2(table)

    class LookupEncoder:
        def encode_query(self, text):
            return table[:1]

        def encode_passages(self, texts):
            return table[list(map(int, texts))]

    monkeypatch.setattr(vectors, "MAX_EXACT_PASSAGES", 1000)
    passages = (sarl.Passage(str(row), "", str(row)) for row in range(len(table)))
    vectors.write_vectors(passages, len(table), LookupEncoder(), tmp_path / "v")
    index = vectors.read_vectors(tmp_path / "v", len(table), LookupEncoder())
    assert 1 < index.nprobe < index.nlist
    assert index.search(table[::70], 1)[1][:, 0].tolist() == list(range(0, 7000, 70))


def test_hnsw_file_is_searched_with_higher_recall_than_its_stored_ef_search(tmp_path):
    table = np.random.default_rng(0).standard_normal((4100, 64), np.float32)
    faiss.normalize_L2(table)
    passages, queries = table[100:], table[:100]
    stored = faiss.index_factory(64, "HNSW64", faiss.METRIC_INNER_PRODUCT)
    stored.add(passages)
    faiss.write_index(stored, str(file := tmp_path / "e5_HNSW64.index"))
    opened = vectors.read_vectors(file, 4000, SimpleNamespace(encode_query=lambda _: queries))
    nearest = (queries @ passages.T).argmax(1)
    stored_recall, recall = (
        (index.search(queries, 1)[1][:, 0] == nearest).mean() for index in (stored, opened)
    )
    assert stored_recall < 0.98 <= recall


def test_killed_rebuild_keeps_previous_index(tmp_path):
    write_jsonl(tmp_path / "old.jsonl", ROWS)
    out = sarl.build_index(tmp_path / "old.jsonl", tmp_path / "index").path
    write_jsonl(tmp_path / "new.jsonl", ({"text": f"word {n}"} for n in range(300_000)))
    with pytest.raises(SarlError, match="--replace"):
        sarl.build_index(tmp_path / "new.jsonl", out)
    command = [sys.executable, "-m", "sarl", "index", tmp_path / "new.jsonl", "--replace"]
    with subprocess.Popen([*command, "--out", out]) as build:
        while build.poll() is None and not any(out.glob(".*/data-*/bm25/*.store")):
            time.sleep(0.01)
        build.kill()
    assert build.returncode < 0
    assert sarl.open_index(out).search("kittens")[0].id == "cat"
    write_jsonl(tmp_path / "new.jsonl", ROWS[:1])
    assert len(sarl.build_index(tmp_path / "new.jsonl", out, replace=True)) == 1
    assert len([path for path in out.iterdir() if path.is_dir()]) == 1


@pytest.fixture(scope="module")
def url(hybrid):
    command = [sys.executable, "-m", "sarl", "serve-index", hybrid.path, "--retriever", "bm25"]
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
        finally:
            server.terminate()


def test_server_implements_retrieve_and_access(url):
    def post(path, **body):
        return httpx2.post(url + path, json=body).raise_for_status().json()["result"]

    row = {"id": "cat", "contents": '"Pets"\nKittens purr and drink milk.', "url": "Pets"}
    assert post("/retrieve", queries=["kitten", "nothing"], topk=0) == [[row], []]
    [[hit]] = post("/retrieve", queries=["kitten"], topk=1, return_scores=True)
    assert hit["document"] == row
    assert hit["score"] > 0
    page = {"url": "a", "contents": f"Garage\n{ROWS[0]['text']}\n{ROWS[2]['text']}"}
    assert post("/access", urls=["a", "b"]) == [page, None]


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        (b'{"queries": "one"}', {}, 400),
        (b"[" * 100_000, {}, 400),
        (b'{"queries": ["a", "b"], "topk": 99999}', {}, 400),
        (b" " * 2**20 + b"{}", {}, 413),
        (b'{"queries": []}', {"host": "elsewhere.example"}, 400),
    ],
    ids=range(5),
)
def test_server_rejects_invalid_requests(url, content, headers, status):
    assert httpx2.post(f"{url}/retrieve", content=content, headers=headers).status_code == status


def test_training_over_http_resumes_from_stored_url(url, hybrid, train, tmp_path):
    assert sarl.open_index(url).search("ZX81") == sarl.Bm25Index(hybrid.path).search("ZX81")
    run = train(index=url, out=tmp_path, steps=1)
    assert run.inputs.index == f"{url}/retrieve"
    assert [row["failed"] for row in sarl.resume(run, steps=2).read("metrics")] == [0, 0]


def test_client_parses_rows_without_ids_and_reports_invalid_responses():
    replies = [{"result": [[{"document": {"contents": '"A"\nB'}}]]}, {"hits": []}, None]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if (reply := replies.pop(0)) is None:
                time.sleep(1)
                return
            self.send_response(200 if request["return_scores"] else 500)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        index = sarl.open_index(f"http://127.0.0.1:{server.server_port}/retrieve", timeout=0.5)
        [found] = index.search("a", 1)
        assert (found.title, found.text, bool(found.id)) == ("A", "B", True)
        for cause in ("did not reply in Search-R1's protocol", "Timeout"):
            with pytest.raises(RemoteCallError, match=cause):
                index.search("a", 1)
        server.shutdown()


def test_client_reads_the_rerank_servers_string_documents():
    titles = ["Hanoi", "Queen (band)", "(I Know) A Song", *(f"Box {n}" for n in range(12))]

    def format_document(title):
        # The server splits `(Title: "...") text` at the first closing parenthesis.
        head, _, tail = f'"{title}") Some (short) text.'.partition(")")
        return f'"{head}"\n{tail.lstrip()}'

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            found = titles[: request.get("topk_retrieval", 10)][: request.get("topk_rerank", 3)]
            hits = [{"document": format_document(title), "score": 1} for title in found]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"result": [hits]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        passages = sarl.open_index(f"http://127.0.0.1:{server.server_port}").search("a", 12)
    assert [passage.title for passage in passages] == titles[:12]
    assert {passage.text for passage in passages} == {"Some (short) text."}
    assert len({passage.id for passage in passages}) == 12


def test_user_retriever_is_imported_only_when_named(train, tmp_path):
    run = train(index="scripted:FakeRetriever", out=tmp_path, steps=1)
    assert run.read("episodes")[0]["turns"][0]["passages"][0]["title"] == "Hanoi"
    with pytest.raises(SarlError, match="give --index"):
        sarl.resume(run, steps=2)
    with pytest.raises(SarlError, match="has no method search"):
        sarl.open_index(f"{os.__name__}:sep")


def test_question_generation_accepts_a_hybrid_index(hybrid, tmp_path):
    def generate_reply(messages):
        asks_for_answer = messages[0]["content"].startswith(("Copy", "Answer"))
        return "Kittens" if asks_for_answer else "What drinks milk?"

    with chat_server(generate_reply) as server:
        counts = sarl.write_questions(
            hybrid,
            tmp_path / "q.jsonl",
            model="any",
            endpoint=server.url,
            two_hop_share=0,
            unanswerable_share=0,
        )
    assert [question.gold_ids for question in read_questions(counts)] == [("cat",)]

"""Health checks, metrics, request logs, and following an updated index."""

import httpx2
import openai
import pytest
from chat_server import chat_server
from prometheus_client.parser import text_string_to_metric_families
from scripted import FakeRetriever
from serving import read_log_entries, send_chat, serve_agent, serve_app

import sarl
from sarl.data.logs import write_jsonl
from sarl.serve.index import create_index_app

PRIVATE_QUESTION = "Is my diagnosis of gout confidential?"


def load_agent(upstream, index=None):
    return sarl.Agent.load("any", index or FakeRetriever(), endpoint=upstream.url, method="rag")


@pytest.fixture(scope="module")
def upstream():
    with chat_server(lambda messages: "<answer> a delta </answer>") as server:
        yield server


def test_only_health_needs_no_key_and_metrics_count_requests(upstream):
    with serve_agent(load_agent(upstream), "secret") as server:
        assert httpx2.get(f"{server.url}/health").json() == {"status": "ok"}
        for path in ("metrics", "v1/models/run"):
            assert httpx2.get(f"{server.url}/{path}").status_code == 401
        assert server.client.models.retrieve("run").id == "my-run"
        with pytest.raises(openai.NotFoundError):
            server.client.models.retrieve("other")
        usage = send_chat(server).usage
        list(send_chat(server, stream=True))
        text = httpx2.get(f"{server.url}/metrics", headers={"authorization": "Bearer secret"}).text
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    expected = {
        ("sarl_requests_total", "/v1/chat/completions", "200"): 2,
        ("sarl_requests_total", "/v1/models/{name}", "404"): 1,
        ("sarl_requests_total", "/metrics", "401"): 1,
        ("sarl_request_duration_seconds_count", "/v1/chat/completions"): 2,
        ("sarl_answers_total", "answered"): 2,
        ("sarl_searches_total",): 2,
        ("sarl_tokens_total", "completion"): 2 * usage.completion_tokens,
        ("sarl_open_requests",): 0,
    }
    assert {key: samples.get(key) for key in expected} == expected


@pytest.mark.parametrize("log_text", [False, True])
def test_log_has_text_only_on_request_and_never_a_key(log_text, capsys, monkeypatch):
    def echo_in_error(request):
        content = request["messages"][-1]["content"]
        return len(upstream.seen) > 1 and f"invalid input {PRIVATE_QUESTION[:25]} {content[:1]}"

    monkeypatch.setenv("SARL_API_KEY", "upstream-secret")
    with (
        chat_server(lambda messages: "<answer> a delta </answer>", echo_in_error) as upstream,
        serve_agent(load_agent(upstream), "own-secret", log_text=log_text) as server,
    ):
        response = send_chat(server, PRIVATE_QUESTION)
        with pytest.raises(openai.InternalServerError, match="the log has the cause"):
            send_chat(server, PRIVATE_QUESTION)
        httpx2.get(f"{server.url}/health")
        httpx2.get(f"{server.url}/own-secret?key=own-secret")
    stderr = capsys.readouterr().err
    entries = read_log_entries(stderr)
    assert [(entry["route"], entry["status"]) for entry in entries] == [
        ("/v1/chat/completions", 200),
        ("/v1/chat/completions", 502),
        ("unknown", 404),
    ]
    assert (entries[0]["id"], entries[0]["outcome"]) == (response._request_id, "answered")
    assert f"request {entries[1]['id']} failed" in stderr
    assert "invalid input" in stderr
    assert "secret" not in stderr
    assert ["diagnosis" in stderr, "delta" in stderr] == [log_text] * 2
    assert {request["key"] for request in upstream.seen} == {"Bearer upstream-secret"}


def test_running_servers_follow_a_rebuilt_index(upstream, tmp_path):
    def build_index(text):
        write_jsonl(tmp_path / "corpus.jsonl", [{"title": "Box", "text": text}])
        return sarl.build_index(tmp_path / "corpus.jsonl", tmp_path / "index", replace=True)

    index = build_index("It is red.")
    with (
        serve_agent(load_agent(upstream, index)) as server,
        serve_app(create_index_app(index)) as index_server,
    ):
        for text in ("It is blue.", "It is green."):
            build_index(text)
            assert send_chat(server).searches[0]["passages"][0]["text"] == text
            for path, body in (("retrieve", {"queries": ["box"]}), ("access", {"urls": ["Box"]})):
                assert text in httpx2.post(f"{index_server.url}/{path}", json=body).text

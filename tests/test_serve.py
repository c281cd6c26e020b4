"""The HTTP services behind a real server, through the official client and raw sockets."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
from serving import QUESTION, send_chat, serve_agent, serve_app, wait_until
from tiny import TINY_SETTINGS

import sarl
from sarl.agent.episode import Episode, Turn
from sarl.cli import main
from sarl.inference.local import backend
from sarl.retrieval import retriever
from sarl.serve import connection, service
from sarl.serve.chat_response import ResponseBuilder
from sarl.serve.index import create_index_app

CHAT_BODY = {"messages": [{"role": "user", "content": QUESTION}]}
CHAT_PATH = "/v1/chat/completions"


def encode_post(payload):
    body = json.dumps(payload)
    headers = f"Host: localhost\r\nContent-Length: {len(body)}"
    return f"POST {CHAT_PATH} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


@pytest.fixture(scope="module")
def load_agent(model, task):
    return lambda index=task.index, **options: sarl.Agent.load(
        model, index, **TINY_SETTINGS | options
    )


@pytest.fixture(scope="module")
def agent(load_agent):
    return load_agent()


@pytest.fixture(scope="module")
def server(agent):
    with serve_agent(agent) as running_server:
        yield running_server


def test_streamed_and_whole_responses_match_ask(agent, server):
    episode = agent.ask(QUESTION)
    assert [model.id for model in server.client.models.list()] == ["my-run"]
    response = send_chat(server)
    *chunks, last = send_chat(server, stream=True, stream_options={"include_usage": True})
    assert response.choices[0].message.content == episode.answer != ""
    assert [search["query"] for search in response.searches] == [t.text for t in episode.searches]
    assert response.usage.total_tokens == sum(len(span.tokens) for span in episode.spans)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == episode.answer
    assert [s for chunk in chunks for s in getattr(chunk, "searches", [])] == response.searches
    assert last.usage == response.usage
    # The untrained model never closes its answer.
    assert chunks[-1].choices[0].finish_reason == response.choices[0].finish_reason == "length"


def test_earlier_messages_are_the_history(load_agent):
    agent = load_agent(method="rag")
    history = [{"role": "user", "content": "Box 7"}, {"role": "assistant", "content": "red"}]
    with serve_agent(agent) as server:
        messages = [{"role": "system", "content": "Be kind."}, *history]
        [search] = send_chat(server, "And its size?", messages).searches
    assert search["query"] == agent.ask("And its size?", history).question
    assert "User: Box 7\nAssistant: red" in search["query"]


@pytest.mark.parametrize(
    ("answer", "is_truncated", "stop_strings", "expected"),
    [
        ("dark red", False, ["blue"], ("dark red", "stop", ["red"])),
        ("dark", True, [], ("dark", "length", [])),
        ("", False, [], ("", "length", [])),
        ("dark red", False, ["ed", " "], ("dark", "stop", [])),
    ],
)
def test_only_a_whole_answer_has_citations(answer, is_truncated, stop_strings, expected):
    passages = [sarl.Passage("red", "Box", "It is dark red."), sarl.Passage("blue", "", "Blue.")]
    turns = [
        Turn("search", "box", queries=["box"], passages=passages),
        Turn("answer", answer, truncated=is_truncated),
    ]
    episode, builder = Episode(QUESTION, turns=turns), ResponseBuilder("run", stop_strings)
    response = builder.build_completion(episode)
    [choice], citations = response["choices"], response["citations"]
    citation_ids = [passage["id"] for passage in citations]
    assert (choice["message"]["content"], choice["finish_reason"], citation_ids) == expected
    assert builder.build_final_chunks(episode)[0]["citations"] == citations


def test_stop_string_truncates_the_answer(server):
    answer = send_chat(server).choices[0].message.content
    [choice] = send_chat(server, stop=answer[-1]).choices
    assert (choice.message.content, choice.finish_reason) == (answer.split(answer[-1])[0], "stop")


def test_concurrent_requests_share_batches_in_a_bounded_cache(load_agent, monkeypatch):
    monkeypatch.setattr(backend, "ONLINE_MAX_IDLE_TOKENS", 50)
    agent, questions = load_agent(), [f"{n}: which colour is it?" for n in range(64)]
    expected_answers = [episode.answer for episode in agent.answer(questions)]
    forward, batch_sizes = agent.backend.policy.forward, []

    def record_batch_size(branches, kv_cache):
        batch_sizes.append(len(branches))
        return forward(branches, kv_cache)

    monkeypatch.setattr(agent.backend.policy, "forward", record_batch_size)
    with serve_agent(agent) as server, ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda question: send_chat(server, question), questions))
        slot_count = len(server.state.service.scheduler.engine.cache._edges)
    assert [response.choices[0].message.content for response in responses] == expected_answers
    assert max(batch_sizes) > 2
    assert slot_count < 8 * max(response.usage.total_tokens for response in responses) + 100


def test_tiny_temperature_is_greedy_and_fails_no_concurrent_request(agent, server):
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda t: send_chat(server, temperature=t), [0, 1e-40] * 4))
    assert {r.choices[0].message.content for r in responses} == {agent.ask(QUESTION).answer}


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_returns_429_and_disconnect_frees_the_request(load_agent, monkeypatch, stream):
    monkeypatch.setattr(service, "MAX_OPEN_REQUESTS", 1)
    search_started, search_unblocked = threading.Event(), threading.Event()

    class BlockingRetriever:
        def search(self, query, top_k):
            search_started.set()
            search_unblocked.wait(30)
            return []

    with serve_agent(load_agent(BlockingRetriever())) as server:
        with socket.create_connection(server.address) as client:
            client.sendall(encode_post(CHAT_BODY | {"stream": stream}))
            assert search_started.wait(20)
            with pytest.raises(openai.RateLimitError):
                send_chat(server)
        cache = server.state.service.scheduler.engine.cache
        wait_until(lambda: not server.state.service.open_requests and not cache._pin_counts.any())
        search_unblocked.set()
        assert send_chat(server).choices[0].message.content


def test_errors_have_a_status_and_the_server_recovers(load_agent, monkeypatch):
    monkeypatch.setattr(retriever, "FIRST_PAUSE_SECONDS", 0)
    agent = load_agent(max_context=300)
    with serve_agent(agent) as server:
        for question, cause in (("", "last message"), ("x" * 20_001, "limit"), ("é" * 400, "fit")):
            with pytest.raises(openai.BadRequestError, match=cause):
                send_chat(server, question, stream=True)
        with pytest.raises(openai.APIStatusError, match="over the limit of 1 MB"):
            send_chat(server, "x" * 2**20)
        for component, name, status_code in (
            (agent.retriever, "search", 502),
            (agent.backend.policy, "compute_next_token_logprobs", 500),
        ):
            with monkeypatch.context() as patch:
                patch.setattr(component, name, lambda *_: 1 / 0)
                response = httpx2.post(server.url + CHAT_PATH, json=CHAT_BODY)
            assert response.status_code == status_code
            assert response.json()["error"]["type"] == "server_error"
            assert "division" not in response.text
        assert send_chat(server).choices[0].message.content == agent.ask(QUESTION).answer


@pytest.mark.parametrize(
    ("fields", "status_code", "param"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"functions": [{"name": "f"}]}, 400, "functions"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"modalities": ["text", "audio"]}, 400, "modalities"),
        ({"logprobs": True}, 400, "logprobs"),
        ({"logit_bias": {"7": -100}}, 400, "logit_bias"),
        ({"n": 2}, 400, "n"),
        ({"messages": [{"role": "tool", "content": "7"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "system"}] * 5000 + CHAT_BODY["messages"]}, 400, "messages"),
        ({"model": "gpt-4o"}, 404, "model"),
    ],
)
def test_unsupported_request_is_rejected(server, fields, status_code, param):
    with pytest.raises(openai.APIStatusError) as raised:
        send_chat(server, extra_body=fields)
    error = raised.value
    assert (error.status_code, error.param) == (status_code, param)
    assert error.type == "invalid_request_error"


@pytest.mark.parametrize("model_name", ["run", "my-run"])
def test_neutral_fields_and_both_model_names_are_accepted(server, model_name):
    fields = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}
    fields |= {"logprobs": False, "logit_bias": None, "max_tokens": 100, "top_p": 0.9}
    assert send_chat(server, model=model_name, **fields).model == "my-run"


def test_cross_origin_post_is_rejected_unless_it_needs_a_preflight(server, task):
    origin, form = {"origin": "https://example.com"}, "application/x-www-form-urlencoded"
    with serve_app(create_index_app(sarl.Bm25Index(task.index))) as index_server:
        for url, body in (
            (server.url + CHAT_PATH, CHAT_BODY),
            (f"{index_server.url}/retrieve", {"queries": ["box"]}),
            (f"{index_server.url}/access", {"urls": ["Box 3"]}),
        ):
            for headers, expected_status in (
                (origin | {"content-type": "text/plain; application/json"}, 403),
                (origin | {"content-type": form}, 403),
                ({"origin": "null"}, 403),
                (origin | {"content-type": "application/json; charset=utf-8"}, 200),
                ({"content-type": form}, 200),  # curl -d
            ):
                response = httpx2.post(url, content=json.dumps(body), headers=headers)
                assert response.status_code == expected_status


@pytest.mark.parametrize("timeout_name", ["CLIENT_TIMEOUT_SECONDS", "SHUTDOWN_TIMEOUT_SECONDS"])
def test_stalled_clients_are_disconnected(load_agent, monkeypatch, timeout_name):
    class LargeIdRetriever:
        def search(self, query, top_k):
            return [sarl.Passage("x" * 2**20, "Box", "It is red.")]

    monkeypatch.setattr(connection, timeout_name, 0.5)
    request = encode_post(CHAT_BODY | {"stream": True})
    # Nothing, half of the headers, half of the body, and a stream that is never read.
    payloads, clients = [b"", request[:20], request[:-5], request], []
    with serve_agent(load_agent(LargeIdRetriever(), method="rag")) as server:
        for payload in payloads:
            clients.append(socket.create_connection(server.address, timeout=20))
            clients[-1].sendall(payload)
        assert clients[-1].recv(12) == b"HTTP/1.1 200"
        if timeout_name == "CLIENT_TIMEOUT_SECONDS":
            wait_until(lambda: not server.connections and not server.state.service.open_requests)
    assert not server.connections
    for client in clients:
        client.close()


def test_client_timeout_excludes_the_time_of_the_agent(load_agent, monkeypatch):
    class SlowRetriever:
        def search(self, query, top_k):
            time.sleep(1)
            return []

    monkeypatch.setattr(connection, "CLIENT_TIMEOUT_SECONDS", 0.5)
    with serve_agent(load_agent(SlowRetriever(), method="rag")) as server:
        assert send_chat(server).choices[0].message.content


def test_api_key_is_checked_and_required_beyond_loopback(agent, run, capsys, monkeypatch):
    with serve_agent(agent, api_key="secret") as server:
        assert send_chat(server).usage.completion_tokens > 0
        for headers in ({}, {"authorization": "Bearer other"}):
            assert httpx2.get(f"{server.url}/v1/models", headers=headers).status_code == 401
    monkeypatch.delenv("SARL_SERVE_KEY", raising=False)
    assert main(["serve", str(run.path), "--host", "127.0.0.2"]) == 1
    assert "set SARL_SERVE_KEY" in capsys.readouterr().err

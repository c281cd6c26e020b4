"""Token streaming, and serving a model behind an endpoint."""

import json
from itertools import accumulate

import openai
import pytest
from chat_server import chat_server
from hypothesis import given
from hypothesis import strategies as st
from scripted import SEARCH, FakeRetriever
from serving import QUESTION, read_log_entries, send_chat, serve_agent
from tiny import TINY_SETTINGS

import sarl
from sarl.agent.episode import Episode, Turn
from sarl.serve.chat_response import ResponseBuilder

ANSWER = "Run `git add <file>`, née 添加.\nThen commit."
REPLY = f"<answer> {ANSWER} </answer>"
DRAFT = "Maybe <answer> a wrong draft </answer>"


def stream_chat(server, question=QUESTION, **options):
    """Return the non-empty content deltas of a streamed chat."""
    chunks = send_chat(server, question, stream=True, **options)
    return [content for chunk in chunks if (content := chunk.choices[0].delta.content)]


def serve_endpoint(upstream, **options):
    agent = sarl.Agent.load("org/large", FakeRetriever(), endpoint=upstream.url, **options)
    return serve_agent(agent, name="org/large")


def search_then_reply(reply, search=SEARCH):
    return lambda messages: reply if "Hanoi lies" in messages[-1]["content"] else search


@pytest.mark.parametrize(
    ("options", "is_incremental"),
    [
        ({}, True),
        ({"method": "rag"}, True),
        ({"method": "ma-rag", "note_tokens": 2}, False),
        ({"assess_at_inference": True}, False),
    ],
)
def test_local_stream_equals_the_answer(model, task, options, is_incremental):
    agent = sarl.Agent.load(model, task.index, **TINY_SETTINGS | {"answer_tokens": 12} | options)
    questions = [f"Which colour is box {n}?" for n in range(4)]
    with serve_agent(agent) as server:
        streams = [stream_chat(server, question) for question in questions]
    assert [*map("".join, streams)] == [episode.answer for episode in agent.answer(questions)]
    assert (max(map(len, streams)) > 1) == is_incremental


@pytest.mark.parametrize(
    ("search", "reply"),
    [
        (SEARCH, f"{REPLY} More text."),
        (SEARCH, f"<think>{DRAFT}</think>{REPLY}"),
        (f"Look.</think>{SEARCH}", f"{DRAFT}</think>{REPLY}"),
        (SEARCH, {"message": {"content": REPLY, "reasoning": DRAFT}, "finish_reason": "stop"}),
    ],
)
def test_endpoint_stream_equals_the_answer_and_omits_reasoning(search, reply):
    with chat_server(search_then_reply(reply, search)) as upstream, serve_endpoint(upstream) as s:
        deltas, response = stream_chat(s), send_chat(s, model="org/large")
        assert s.client.models.retrieve("org/large").id == "org/large"
    assert "".join(deltas) == response.choices[0].message.content == ANSWER
    assert len(deltas) > 5
    assert [search["query"] for search in response.searches] == ["Hanoi river"]


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        ("Yes 90%", ("It lies on a delta [1].", ["p"], False, 0.9)),
        ("No 80%", ("I could not find that in the documentation.", [], True, 0.2)),
    ],
)
def test_support_returns_citations_abstention_and_confidence(verdict, expected):
    def reply(messages):
        return verdict if "Yes or No" in messages[-1]["content"] else "It lies on a delta [1]."

    with chat_server(reply) as upstream, serve_endpoint(upstream, preset="support") as server:
        response, chunks = send_chat(server), list(send_chat(server, stream=True))
    streamed_text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    for text, fields in (
        (response.choices[0].message.content, response),
        (streamed_text, chunks[-2]),
    ):
        citation_ids = [passage["id"] for passage in fields.citations]
        assert (text, citation_ids, fields.abstained, fields.confidence) == expected
    assert bool(chunks[-3].choices[0].delta.content) == (not response.abstained)


def test_endpoint_stream_with_tool_calls():
    call = {"function": {"name": "search", "arguments": json.dumps({"query": "Hanoi river"})}}
    search = {"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}
    reply = search_then_reply(f"Answer: {ANSWER}", search)
    with chat_server(reply) as upstream, serve_endpoint(upstream, format="tools") as server:
        deltas = stream_chat(server)
    assert ("".join(deltas), len(deltas) > 5) == (ANSWER, True)


@pytest.mark.parametrize(
    "server_options",
    [
        {"can_stream": False},
        {"validate": lambda request: request.get("stream") and "Unsupported value: stream"},
    ],
)
def test_endpoint_that_cannot_stream_gives_one_chunk(server_options):
    with (
        chat_server(search_then_reply(REPLY), **server_options) as upstream,
        serve_endpoint(upstream) as server,
    ):
        assert stream_chat(server) == [ANSWER]


@pytest.mark.parametrize(
    ("reply", "message", "status"),
    [
        ("<answer> a first try <answer> another </answer>", "abandoned", 500),
        ({"message": {"content": "<answer> a dropped conn"}}, "endpoint failed", 502),
    ],
)
def test_stream_that_differs_from_the_answer_ends_in_an_error(reply, message, status, capsys):
    with (
        chat_server(search_then_reply(reply)) as upstream,
        serve_endpoint(upstream) as server,
        pytest.raises(openai.APIError, match=message),
    ):
        stream_chat(server)
    assert [entry["status"] for entry in read_log_entries(capsys.readouterr().err)] == [status]


@given(
    st.lists(st.text("ab", max_size=3), max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
)
def test_stream_never_passes_a_stop_string(pieces, stop_strings):
    builder = ResponseBuilder("run", stop_strings)
    episode = Episode(QUESTION, turns=[Turn("answer", "".join(pieces))])
    chunks = [*map(builder.build_progress_chunk, accumulate(pieces))]
    chunks += builder.build_final_chunks(episode)
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks if chunk)
    assert text == builder.build_completion(episode)["choices"][0]["message"]["content"]

"""`sarl mcp`, through the official client."""

import asyncio
import sys

import httpx2
import pytest
from chat_server import chat_server
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from serving import QUESTION, read_log_entries, serve_app
from tiny import TINY_SETTINGS

import sarl
from sarl.cli import main
from sarl.data.logs import write_jsonl
from sarl.serve import hosting, mcp


def run_client(server, session, **options):
    async def connect():
        async with Client(server, **options) as client:
            return await session(client)

    return asyncio.run(connect())


def test_stdio_search_needs_no_model_and_follows_a_rebuilt_index(tmp_path):
    def build_index(text):
        write_jsonl(
            tmp_path / "c.jsonl", [{"id": "b", "title": "Box", "text": text, "url": "b.md"}]
        )
        sarl.build_index(tmp_path / "c.jsonl", tmp_path / "index", replace=True)

    async def search_twice(client):
        assert [tool.name for tool in (await client.list_tools()).tools] == ["search"]
        for text in ("It is blue.", "It is green."):
            build_index(text)
            result = await client.call_tool("search", {"query": "box"})
            expected = {"id": "b", "title": "Box", "text": text, "link": "b.md"}
            assert result.structured_content == {"passages": [expected]}

    build_index("It is red.")
    arguments = ["-m", "sarl", "mcp", "--index", str(tmp_path / "index")]
    environment = {"PYTHONPATH": sarl.__path__[0].removesuffix("sarl")}
    command = StdioServerParameters(command=sys.executable, args=arguments, env=environment)
    run_client(command, search_twice, mode="legacy")


def test_ask_matches_the_agent_and_bad_arguments_are_tool_errors(model, task, monkeypatch, capsys):
    servers, history = [], [{"role": "user", "content": "Box 7"}]
    monkeypatch.setattr(mcp.MCPServer, "run", lambda server: servers.append(server))
    settings = {"method": "rag", "precision": TINY_SETTINGS["precision"], "cache_gb": 0.01}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert main(["mcp", model, "--index", str(task.index), *flags]) == 0

    async def call_tools(client):
        for name, arguments, cause in (
            ("ask", {"question": " "}, "question"),
            ("ask", {"question": "x" * 20_001}, "over the limit of 20000"),
            ("ask", {"question": "x", "history": [{"role": "tool", "content": ""}]}, "role"),
            ("search", {"query": "box", "top_k": 51}, "top_k"),
        ):
            result = await client.call_tool(name, arguments)
            assert result.is_error
            assert cause in result.content[0].text
        return await client.call_tool("ask", {"question": QUESTION, "history": history})

    result = run_client(servers[0], call_tools).structured_content
    episode = sarl.Agent.load(model, task.index, **settings).ask(QUESTION, history)
    assert result == episode.dump_response() | {"finish_reason": episode.finish_reason}
    entries = read_log_entries(capsys.readouterr().err)
    assert [(e["route"], e["status"]) for e in entries] == [("mcp:ask", 400), ("mcp:ask", 200)]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_http_transport_needs_the_key_and_returns_citations(task, monkeypatch, mode):
    apps = []
    monkeypatch.setattr(hosting, "serve", lambda app, *_: apps.append(app))
    monkeypatch.setenv("SARL_SERVE_KEY", "secret")
    with chat_server(lambda messages: "<answer> white </answer>") as upstream:
        flags = f"--endpoint {upstream.url} --index {task.index} --method rag --port 0"
        assert main(["mcp", "any", *flags.split()]) == 0
        with serve_app(apps[0]) as server:
            url = f"{server.url}/mcp"
            assert httpx2.post(url, json={}).status_code == 401
            http_client = httpx2.AsyncClient(headers={"authorization": "Bearer secret"})
            result = run_client(
                streamable_http_client(url, http_client=http_client),
                lambda client: client.call_tool("ask", {"question": QUESTION}),
                mode=mode,
            ).structured_content
    assert (result["answer"], result["citations"][0]["title"]) == ("white", "Box 3")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("", "give MODEL_OR_RUN"), ("--index i --host localhost", "--host needs --port")],
)
def test_incomplete_command_is_refused(arguments, message, capsys):
    assert main(["mcp", *arguments.split()]) == 1
    assert message in capsys.readouterr().err

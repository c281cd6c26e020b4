"""The tools `search` and `ask` over the Model Context Protocol."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import FastAPI, Response
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

import sarl
from sarl.retrieval.follower import IndexFollower
from sarl.retrieval.retriever import MAX_QUERY_CHARACTERS, Retriever, retrieve
from sarl.serve.chat_request import MAX_MESSAGES, ChatRequest
from sarl.serve.errors import ApiError
from sarl.serve.hosting import MAX_BODY_BYTES, create_app
from sarl.serve.monitoring import LogEntry, Monitor
from sarl.utils.errors import RemoteCallError

if TYPE_CHECKING:  # imports torch, which `search` alone does not need
    from sarl.serve.service import AgentService

DEFAULT_TOP_K, MAX_TOP_K = 5, 50
_READ_ONLY = ToolAnnotations(read_only_hint=True)


class HistoryMessage(BaseModel):
    role: Literal["user", "assistant"]
    content: str


class PassageResult(BaseModel, from_attributes=True):
    id: str
    title: str
    text: str
    link: str = Field(description="The address of the document's section, if it has one")


class SearchResult(BaseModel):
    passages: list[PassageResult]


class AskResult(BaseModel):
    answer: str
    citations: list[PassageResult] = Field(description="A marker [n] refers to the nth")
    abstained: bool = Field(description="Whether the agent found no evidence for an answer")
    confidence: float | None = Field(description="The probability that the evidence suffices")
    finish_reason: str = Field(description='"length" if the answer is truncated or missing')


def create_mcp_server(
    index: IndexFollower[Retriever], monitor: Monitor, search_timeout: float
) -> MCPServer:
    """Return a server with the tool `search`."""
    server = MCPServer("sarl", version=sarl.__version__, log_level=None)

    @server.tool("search", annotations=_READ_ONLY)
    async def search_passages(
        query: Annotated[str, Field(pattern=r"\S", max_length=MAX_QUERY_CHARACTERS)],
        top_k: Annotated[int, Field(ge=1, le=MAX_TOP_K)] = DEFAULT_TOP_K,
    ) -> SearchResult:
        """Search the indexed documents with plain text. Returns the best passages, best first."""
        with _record_call(monitor, "search") as log_entry:
            if monitor.log_text:
                log_entry["queries"] = [query]
            retriever = await asyncio.to_thread(index.get_current)
            try:
                passages = await retrieve(retriever, query, top_k, search_timeout)
            except RemoteCallError as error:
                monitor.log_failure(log_entry, str(error), [query])
                raise ApiError(502, "the retriever failed; the log has the cause") from None
            return SearchResult(passages=[*map(PassageResult.model_validate, passages)])

    return server


def add_ask_tool(server: MCPServer, service: "AgentService") -> None:
    @server.tool("ask", annotations=_READ_ONLY)
    async def ask_question(
        question: Annotated[str, Field(pattern=r"\S")],
        history: Annotated[
            tuple[HistoryMessage, ...],
            Field(description="The earlier messages, for a follow-up", max_length=MAX_MESSAGES - 1),
        ] = (),
    ) -> AskResult:
        """Have an agent search the indexed documents and answer, with the passages it cites."""
        messages = [*map(dict, history), {"role": "user", "content": question}]
        with _record_call(service.monitor, "ask") as log_entry:
            chat = ChatRequest.model_validate({"messages": messages})
            episode = await service.submit(chat, log_entry)
            return AskResult(**episode.dump_response(), finish_reason=episode.finish_reason)


def create_mcp_app(server: MCPServer, monitor: Monitor, api_key: str = "") -> FastAPI:
    """Return the app that serves `server` at `/mcp`, over Streamable HTTP and with no sessions."""
    transport = server.streamable_http_app(
        stateless_http=True,
        json_response=True,
        json_cancel_on_disconnect=True,
        max_request_body_size=MAX_BODY_BYTES,
        # `create_app` checks the key or the Host header.
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )
    app = create_app(monitor, api_key)
    app.router.lifespan_context = transport.router.lifespan_context

    @app.post("/mcp")
    async def handle_message() -> Response:
        return _DelegatingResponse(transport)

    return app


class _DelegatingResponse(Response):
    """Hands an authorized request to another app. A mounted app would skip the authorization."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(dict(scope), receive, send)


@contextmanager
def _record_call(monitor: Monitor, tool_name: str) -> Iterator[LogEntry]:
    try:
        with monitor.record_request(f"mcp:{tool_name}") as log_entry:
            yield log_entry
            log_entry["status"] = 200
    except HTTPException as error:
        raise ToolError(error.detail) from None

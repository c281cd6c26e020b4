"""An agent as an OpenAI-compatible chat endpoint."""

import asyncio
import json
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from sarl.agent.episode import Episode
from sarl.api.agent import Agent
from sarl.serve.chat_request import ChatRequest, check_model_name
from sarl.serve.chat_response import ResponseBuilder
from sarl.serve.errors import build_error_body
from sarl.serve.hosting import create_app, read_body
from sarl.serve.monitoring import CLIENT_CLOSED_REQUEST, LogEntry, Monitor
from sarl.serve.service import AgentService, Progress


def create_agent_app(
    agent: Agent, model_name: str, api_key: str = "", log_text: bool = False
) -> FastAPI:
    """Return the app that serves `agent` as `model_name`."""
    service = AgentService(agent, Monitor(log_text))
    app = create_app(service.monitor, api_key)
    app.state.service = service
    model = {"id": model_name, "object": "model", "created": 0, "owned_by": "sarl"}

    @app.get("/v1/models")
    async def list_models() -> JSONResponse:
        return JSONResponse({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> JSONResponse:
        check_model_name(name, model_name)
        return JSONResponse(model)

    @app.post("/v1/chat/completions")
    async def create_completion(request: Request) -> Response:
        chat, log_entry = await read_body(request, ChatRequest), request.state.log_entry
        chat.check_supported(model_name)
        # None follows when the episode has ended.
        events: asyncio.Queue[Progress | None] = asyncio.Queue()
        task = service.submit(chat, log_entry, events.put_nowait if chat.stream else None)
        task.add_done_callback(lambda _: events.put_nowait(None))
        _cancel_on_disconnect(task, request)
        builder = ResponseBuilder(model_name, chat.stop_strings, chat.includes_usage)
        # The headers wait for the first event, so that an early error has its own status code.
        if (first_event := await events.get()) is None:
            if task.cancelled():
                return Response(status_code=CLIENT_CLOSED_REQUEST)
            episode = task.result()
            if not chat.stream:
                return JSONResponse(await asyncio.to_thread(builder.build_completion, episode))
        stream = _stream_events(builder, task, first_event, events, log_entry)
        return StreamingResponse(stream, media_type="text/event-stream")

    return app


def _cancel_on_disconnect(task: asyncio.Task[Episode], request: Request) -> None:
    disconnect = asyncio.ensure_future(request.receive())  # The only message after the body.
    disconnect.add_done_callback(lambda _: task.cancel())
    task.add_done_callback(lambda _: disconnect.cancel())


async def _stream_events(
    builder: ResponseBuilder,
    task: asyncio.Task[Episode],
    event: Progress | None,
    events: asyncio.Queue[Progress | None],
    log_entry: LogEntry,
) -> AsyncIterator[str]:
    """Yield server-sent events: `event`, the later `events`, then the last chunks or an error."""
    log_entry["status"] = CLIENT_CLOSED_REQUEST  # until the stream ends
    try:
        yield _format_event(builder.build_first_chunk())
        while event is not None:
            if chunk := builder.build_progress_chunk(event):
                yield _format_event(chunk)
            event = await events.get()
        if task.cancelled():
            return
        chunks = await asyncio.to_thread(builder.build_final_chunks, task.result())
        log_entry["status"] = 200
        yield "".join(map(_format_event, chunks))
        yield "data: [DONE]\n\n"
    except HTTPException as error:
        log_entry["status"] = error.status_code
        yield _format_event(build_error_body(error))
    finally:
        task.cancel()


def _format_event(payload: object) -> str:
    return f"data: {json.dumps(payload)}\n\n"

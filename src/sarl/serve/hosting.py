"""What the HTTP services share: access control, body limits, errors, monitoring and the server."""

import hmac
import os
import socket

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from sarl.serve.connection import SHUTDOWN_TIMEOUT_SECONDS, TimeoutProtocol
from sarl.serve.errors import ApiError, build_error_body, to_http_error
from sarl.serve.monitoring import Monitor, MonitoringMiddleware
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger

MAX_BODY_BYTES = 2**20
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
API_KEY_VARIABLE = "SARL_SERVE_KEY"


def get_api_key(host: str) -> str:
    """Return the API key from the environment. Only a loopback `host` may go without one."""
    api_key = os.environ.get(API_KEY_VARIABLE, "")
    if host not in LOOPBACK_HOSTS and not api_key:
        raise SarlError(f"host {host!r} is not loopback, so set {API_KEY_VARIABLE} to an API key")
    return api_key


def create_app(monitor: Monitor, api_key: str = "") -> FastAPI:
    """Return an app with `/health` and `/metrics`, which formats errors as OpenAI does.

    Every route but `/health` is authorized, and reported to `monitor`.
    """

    async def authorize(request: Request) -> None:
        if api_key:
            authorization = request.headers.get("authorization", "")
            if not hmac.compare_digest(authorization.encode(), f"Bearer {api_key}".encode()):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        elif request.url.hostname not in LOOPBACK_HOSTS:
            # DNS rebinding: a web page can resolve its own host name to loopback.
            raise ApiError(400, "without an API key, the Host header must be a loopback name")
        _reject_simple_cross_origin_post(request)

    async def handle_error(_: Request, error: Exception) -> JSONResponse:
        error = to_http_error(error)
        return JSONResponse(build_error_body(error), error.status_code, error.headers)

    app = FastAPI(openapi_url=None, dependencies=[Depends(authorize)])
    for error_class in (HTTPException, Exception):
        app.add_exception_handler(error_class, handle_error)
    app.add_middleware(MonitoringMiddleware, monitor=monitor)

    async def get_health(_: Request) -> JSONResponse:
        return JSONResponse({"status": "ok"})

    app.add_route("/health", get_health)  # a Starlette route, which skips `dependencies`

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(monitor.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def _reject_simple_cross_origin_post(request: Request) -> None:
    """Any web page can POST text or a form. JSON needs a CORS preflight, which is never granted."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if (
        request.method == "POST"
        and "origin" in request.headers
        and media_type != "application/json"
    ):
        raise ApiError(403, "a POST with an Origin header needs Content-Type: application/json")


async def read_body[T: BaseModel](request: Request, schema: type[T]) -> T:
    """Parse the JSON body as `schema`, or raise `ApiError` with the first validation error."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MB")
        return schema.model_validate_json(body)
    except ClientDisconnect:
        raise ApiError(400, "the connection closed before the end of the body") from None
    except ValidationError as errors:
        error = errors.errors()[0]
        param = ".".join(map(str, error["loc"])) or None
        raise ApiError(400, f"{param or 'the body'}: {error['msg']}", param) from None


def create_server(app: FastAPI) -> uvicorn.Server:
    # Connections close first, which cancels their requests. This timeout is for handlers that stay.
    shutdown_timeout = SHUTDOWN_TIMEOUT_SECONDS + 1
    config = uvicorn.Config(
        app, http=TimeoutProtocol, log_level="warning", timeout_graceful_shutdown=shutdown_timeout
    )
    return uvicorn.Server(config)


def serve(app: FastAPI, name: str, port: int, host: str = LOOPBACK_HOSTS[0]) -> None:
    """Serve `app` until SIGINT or SIGTERM. Port 0 selects a free port."""
    if not 0 <= port < 2**16:
        raise SarlError(f"the port must be 0 to 65535, not {port}")
    family, url_host = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, port), family=family, backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        logger.info(f"Serving {name} at http://{url_host}:{listener.getsockname()[1]}")
        create_server(app).run([listener])

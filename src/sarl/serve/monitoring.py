"""Prometheus metrics and the request log. Neither holds a client's text or key by default."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sarl.utils.logging import logger

LogEntry = dict[str, Any]
DURATION_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 2, 5, 10, 20, 30, 60, 120, 300)
CLIENT_CLOSED_REQUEST = 499
MIN_REDACTED_CHARACTERS = 8
# Polled by machines, and so reported only when they fail.
_POLLED_PATHS = ("/health", "/metrics")


class Monitor:
    """One service's metrics and log. With `log_text`, entries include questions and answers."""

    def __init__(self, log_text: bool = False) -> None:
        self.log_text, self.registry = log_text, CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._requests = self.create_counter("requests", "Finished requests", "route", "status")
        self._durations = Histogram(
            "sarl_request_duration_seconds",
            "Time until the end of the response",
            ["route"],
            registry=self.registry,
            buckets=DURATION_BUCKETS,
        )

    def create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"sarl_{name}", description, labels, registry=self.registry)

    def create_gauge(self, name: str, description: str) -> Gauge:
        return Gauge(f"sarl_{name}", description, registry=self.registry)

    @contextmanager
    def record_request(self, route: str) -> Iterator[LogEntry]:
        """Yield the request's log entry, which is reported at exit unless it was cleared.

        The block sets its `status`, and may add fields.
        """
        start, now = time.monotonic(), datetime.now(UTC).isoformat(timespec="milliseconds")
        entry: LogEntry = {"time": now, "id": uuid.uuid4().hex, "route": route, "status": None}
        try:
            yield entry
        except Exception as error:
            entry["status"] = getattr(error, "status_code", 500)
            raise
        finally:
            if entry:
                entry["status"] = entry["status"] or CLIENT_CLOSED_REQUEST
                entry["seconds"] = round(time.monotonic() - start, 3)
                self._requests.labels(entry["route"], entry["status"]).inc()
                self._durations.labels(entry["route"]).observe(entry["seconds"])
                logger.info(json.dumps(entry))

    def log_failure(self, entry: LogEntry, cause: str, client_texts: Iterable[str]) -> None:
        """Log `cause`, which may come from a server or a retriever that echoes its input."""
        cause = cause if self.log_text else redact_texts(cause, client_texts)
        logger.warning(f"request {entry['id']} failed: {cause}")


class MonitoringMiddleware:
    """Reports each HTTP request. A handler finds its entry in `request.state.log_entry`."""

    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self._app, self._monitor = app, monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                entry["status"] = message["status"]
                MutableHeaders(scope=message).append("X-Request-Id", entry["id"])
            await send(message)

        with self._monitor.record_request("unknown") as entry:
            scope.setdefault("state", {})["log_entry"] = entry
            try:
                await self._app(scope, receive, send_and_record)
            finally:
                # The route's template: a path is the client's text, and unbounded as a label.
                entry["route"] = getattr(scope.get("route"), "path_format", entry["route"])
            if scope["path"] in _POLLED_PATHS and entry["status"] == 200:
                entry.clear()


def redact_texts(message: str, texts: Iterable[str]) -> str:
    """Mask each of `texts` in `message`, and any part with `MIN_REDACTED_CHARACTERS` or more."""
    size, characters = MIN_REDACTED_CHARACTERS, list(message)
    windows = {text[i : i + size] for text in texts for i in range(max(1, len(text) - size + 1))}
    for length in set(map(len, windows)):
        for start in range(len(message) - length + 1):
            if message[start : start + length] in windows:
                characters[start : start + length] = "*" * length
    return "".join(characters)

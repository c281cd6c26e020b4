"""A fake OpenAI-compatible chat server on loopback, with replies and errors scripted by a test."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):  # a cancelled client disconnects
            super().handle_error(*arguments)


def _build_choice(text, request):
    """Apply the request's stop strings, and its token limit at four characters per token."""
    for stop in request.get("stop", ()):
        text = text.partition(stop)[0]
    limit = 4 * request.get("max_tokens", request.get("max_completion_tokens", len(text)))
    finish_reason = "length" if len(text) > limit else "stop"
    return {"message": {"content": text[:limit]}, "finish_reason": finish_reason}


def _split_text(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def _build_chunks(choice):
    """Yield the chunks that stream `choice`: three characters of content or arguments in each."""
    message = dict(choice["message"])
    content, calls = message.pop("content", None) or "", message.pop("tool_calls", ())
    deltas = [message, *({"content": part} for part in _split_text(content))]
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        parts = ({"arguments": part} for part in _split_text(arguments))
        deltas += [{"tool_calls": [{"index": 0, "function": f}]} for f in ({"name": name}, *parts)]
    yield from ({"choices": [{"delta": delta}]} for delta in deltas)
    yield {"choices": [{"delta": {}, "finish_reason": choice.get("finish_reason")}]}


@contextmanager
def chat_server(reply, validate=lambda request: None, can_stream=True):
    """Yield the server's `url`, and `seen`: each request's body with its `key` and `headers`.

    `reply(messages)` returns the model's text, a complete choice as a dict, or an HTTP status.
    `validate(request)` returns an error message for status 400, or None.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            key = self.headers["Authorization"]
            requests.append(request | {"key": key, "headers": self.headers.items()})
            message = validate(request)
            result = 400 if message else reply(request["messages"])
            if isinstance(result, int):
                self.send_json(result, {"error": {"message": message or f"No: {key}"}})
            else:
                choice = _build_choice(result, request) if isinstance(result, str) else result
                usage = {"prompt_tokens": 100, "completion_tokens": 7}
                if can_stream and request.get("stream"):
                    self.send_events([*_build_chunks(choice), {"choices": [], "usage": usage}])
                else:
                    self.send_json(200, {"choices": [choice], "usage": usage})

        def send_events(self, chunks):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for data in (*map(json.dumps, chunks), "[DONE]"):
                self.wfile.write(f"data: {data}\n\n".encode())

        def do_GET(self):
            requests.append({"headers": self.headers.items()})
            self.send_json(200, {"data": [{"id": "any"}]})

        def send_json(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1", seen=requests)
        finally:
            server.shutdown()

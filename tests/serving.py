"""Run an app behind a real server on loopback, and call it with the official client."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai

from sarl.serve.agent import create_agent_app
from sarl.serve.hosting import create_server

QUESTION = "Which colour is box 3?"


@contextmanager
def serve_app(app, api_key=""):
    server = create_server(app)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Accepted sockets inherit this, so that a small response can fill the send buffer.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        address = listener.getsockname()
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        url = f"http://127.0.0.1:{address[1]}"
        try:
            with openai.OpenAI(
                base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0
            ) as client:
                yield SimpleNamespace(
                    client=client,
                    url=url,
                    address=address,
                    state=app.state,
                    connections=server.server_state.connections,
                )
        finally:
            server.should_exit = True  # All that uvicorn's SIGTERM handler does.
            thread.join(8)
    assert not thread.is_alive()


def serve_agent(agent, api_key="", name="my-run", log_text=False):
    return serve_app(create_agent_app(agent, name, api_key, log_text), api_key)


def send_chat(server, question=QUESTION, history=(), model="run", **options):
    messages = [*history, {"role": "user", "content": question}]
    return server.client.chat.completions.create(model=model, messages=messages, **options)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_log_entries(stderr):
    return [json.loads(line) for line in stderr.splitlines() if line.startswith("{")]

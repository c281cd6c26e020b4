"""`sarl serve`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import sarl
from sarl.cli.parameters import AgentIndex, Endpoint, Last, ModelOrRun, Port
from sarl.cli.settings_flags import INFERENCE_FLAGS
from sarl.utils.errors import SarlError
from sarl.utils.imports import import_extra

USAGE = "MODEL_OR_RUN"
SETTINGS_FLAGS = replace(INFERENCE_FLAGS, hidden=INFERENCE_FLAGS.hidden | {"vllm"})
DEFAULT_HOST = "127.0.0.1"
Host = Annotated[
    str, Parameter(help="the address to bind; any but loopback needs a key in SARL_SERVE_KEY")
]
LogText = Annotated[bool, Parameter(help="include questions, queries and answers in the log")]


def run_command(
    model_or_run: ModelOrRun,
    /,
    *,
    index: AgentIndex = None,
    last: Last = False,
    endpoint: Endpoint = None,
    port: Port = 8080,
    host: Host = DEFAULT_HOST,
    log_text: LogText = False,
    **overrides: Any,
) -> None:
    hosting = import_extra("sarl.serve.hosting", "serve")
    api_key = hosting.get_api_key(host)
    from sarl.serve.agent import create_agent_app

    model_name = model_or_run if endpoint else Path(model_or_run).resolve().name
    agent = load_agent(model_or_run, index, last, endpoint, overrides)
    hosting.serve(create_agent_app(agent, model_name, api_key, log_text), model_name, port, host)


def load_agent(
    model_or_run: str,
    index: str | None,
    last: bool,
    endpoint: str | None,
    overrides: dict[str, Any],
) -> "sarl.Agent":
    if overrides.get("vllm"):
        raise SarlError("a server takes no --vllm; give a vLLM server's URL as --endpoint")
    options = overrides | {"vllm": ""}
    return sarl.Agent.load(model_or_run, index, last=last, endpoint=endpoint, **options)

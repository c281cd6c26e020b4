"""`sarl mcp`."""

from typing import Annotated, Any

from cyclopts import Parameter

from sarl.cli import serve
from sarl.cli.parameters import AgentIndex, Endpoint, Last
from sarl.cli.settings_flags import resolve_overrides
from sarl.utils.errors import SarlError
from sarl.utils.imports import import_extra

USAGE = "[MODEL_OR_RUN]"
SETTINGS_FLAGS = serve.SETTINGS_FLAGS


def run_command(
    model_or_run: Annotated[
        str | None,
        Parameter(name="MODEL_OR_RUN", help="the agent for `ask`; without one, only `search`"),
    ] = None,
    /,
    *,
    index: AgentIndex = None,
    last: Last = False,
    endpoint: Endpoint = None,
    port: Annotated[
        int | None, Parameter(help="serve HTTP at /mcp on this TCP port, instead of stdio")
    ] = None,
    host: serve.Host = serve.DEFAULT_HOST,
    log_text: serve.LogText = False,
    **overrides: Any,
) -> None:
    mcp = import_extra("sarl.serve.mcp", "mcp")
    from sarl.retrieval.factory import open_index
    from sarl.retrieval.follower import IndexFollower
    from sarl.serve import hosting
    from sarl.serve.monitoring import Monitor

    if port is None and host != serve.DEFAULT_HOST:
        raise SarlError("--host needs --port")
    api_key, monitor = hosting.get_api_key(host), Monitor(log_text)
    if model_or_run:
        from sarl.serve.service import AgentService

        agent = serve.load_agent(model_or_run, index, last, endpoint, overrides)
        service = AgentService(agent, monitor)
        server = mcp.create_mcp_server(service.index, monitor, agent.settings.search_timeout)
        mcp.add_ask_tool(server, service)
    elif index and not (endpoint or last):
        settings = resolve_overrides(overrides)
        retriever = open_index(index, settings.retriever, settings.search_timeout)
        follower = IndexFollower(retriever)
        server = mcp.create_mcp_server(follower, monitor, settings.search_timeout)
    else:
        raise SarlError("give MODEL_OR_RUN, or --index alone for the tool `search`")
    if port is None:
        server.run()
    else:
        hosting.serve(mcp.create_mcp_app(server, monitor, api_key), "/mcp", port, host)

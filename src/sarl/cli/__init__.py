"""The `sarl` command. Each subcommand is a function whose module is imported on demand."""

import io
import re
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from cyclopts import App, CycloptsError, Parameter

import sarl
from sarl.cli.help import ColumnFormatter
from sarl.cli.output import remove_control_characters
from sarl.utils.errors import SarlError

# Command name -> (module in this package, summary). Each module defines `run_command` and
# `USAGE`, and `SETTINGS_FLAGS` if the command takes settings.
COMMANDS = {
    "demo": ("demo", "Generate a dataset, then train and evaluate a search agent on it."),
    "world": ("world", "Generate a synthetic corpus with questions of 1 to 4 hops."),
    "index": ("index", "Build an index from documents or corpus files."),
    "search": ("search", "Search an index."),
    "serve-index": ("serve_index", "Serve an index on loopback, in Search-R1's protocol."),
    "questions": ("questions", "Generate questions from an index's passages with a model."),
    "warmup": ("warmup", "Run supervised fine-tuning on demonstrations, before `train`."),
    "train": ("train", "Train a search agent, or resume a run."),
    "eval": ("evaluate", "Evaluate a model, a run or an endpoint."),
    "compare": ("compare", "Compare saved evaluations, with paired confidence intervals."),
    "report": ("report", "Write an HTML report of runs: curves, scores, timings and episodes."),
    "ask": ("ask", "Answer one question, showing the searches and passages."),
    "serve": ("serve", "Serve an agent as an OpenAI-compatible chat endpoint."),
    "mcp": ("mcp", "Offer the tools `search` and `ask` over the Model Context Protocol."),
    "export": ("export", "Export a run in Hugging Face format, with its prompt and a model card."),
}

# Cyclopts reads text such as "- first item" as an option. A NUL prefix, which no real argument
# can contain, makes it a value during parsing.
_HYPHENATED_TEXT = re.compile(r"-[^=\s]*\s")
_ESCAPE_PREFIX = "\0"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments` (default: `sys.argv[1:]`) and return the exit code.

    The code is 0 on success, 1 for bad input, and 128 + the signal number after a signal.
    """
    tokens = [
        _ESCAPE_PREFIX + token if _HYPHENATED_TEXT.match(token) else token
        for token in (sys.argv[1:] if arguments is None else arguments)
    ]
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover a passage's text
        sys.stdout.reconfigure(errors="backslashreplace")
    if "" not in sys.path:  # `module:Class` can name a module in the working directory
        sys.path.append("")
    try:
        if not tokens:
            raise SarlError("a command is required (see `sarl --help`)")
        command, bound, _ = create_app(tokens).parse_args(tokens)
        command(*_unescape_value(bound.args), **_unescape_value(bound.kwargs))
    except CycloptsError as error:
        help_command = " ".join(["sarl", *(error.command_chain or ()), "--help"])
        _print_error(f"{error} (see `{help_command}`)")
        return 1
    except (SarlError, OSError) as error:
        _print_error(str(error))
        return 1
    except KeyboardInterrupt as interrupt:
        return 128 + int(getattr(interrupt, "signal_number", signal.SIGINT))
    return 0


def create_app(tokens: Sequence[str]) -> App:
    """Return the parser for `tokens`. Only the module of the command `tokens[0]` is imported."""
    app = App(
        name="sarl",
        help=sarl.__doc__,
        version=sarl.__version__,
        help_format="plaintext",
        help_formatter=ColumnFormatter(),
        default_parameter=Parameter(negative=(), allow_repeating=True, json_list=False),
        print_error=False,
        exit_on_error=False,
    )
    for position, (name, (module_name, summary)) in enumerate(COMMANDS.items()):
        command: Any = f"{__name__}.{module_name}:run_command"
        usage = None
        if name == tokens[0]:
            module = import_module(f"{__name__}.{module_name}")
            command, usage = module.run_command, f"sarl {name} {module.USAGE} [OPTIONS]"
            if settings_flags := getattr(module, "SETTINGS_FLAGS", None):
                command = settings_flags.add_to_command(command, tokens[1:])
        app.command(command, name=name, help=summary, usage=usage, sort_key=position)
    return app


def _unescape_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unescape_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_unescape_value(item) for item in value]
    return value.removeprefix(_ESCAPE_PREFIX) if isinstance(value, str) else value


def _print_error(message: str) -> None:
    print("sarl:", remove_control_characters(message), file=sys.stderr)

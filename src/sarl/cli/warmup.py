"""`sarl warmup`."""

from collections.abc import Mapping
from typing import Annotated, Any

from cyclopts import Parameter

import sarl
from sarl.cli.output import print_line
from sarl.cli.parameters import INDEX_HELP, Columns, OutputDirectory, parse_columns
from sarl.cli.settings_flags import SettingsFlags, resolve_overrides
from sarl.config.defaults import apply_supervised_defaults
from sarl.config.settings import Settings

# The settings that supervised fine-tuning reads. Help omits the others.
_USED_SETTINGS = frozenset(
    {
        *("model", "steps", "minutes", "seed", "questions_per_step"),
        *("learning_rate", "warmup_steps", "decay_steps", "momentum", "weight_decay"),
        *("max_grad_norm", "lora_rank", "train_embeddings", "micro_batch_tokens", "method"),
        *("teach_stopping", "format", "tools", "mode", "max_turns", "max_searches", "max_context"),
        *("turn_tokens", "think_tokens", "top_k", "passage_tokens", "repeat_passages"),
        *("instructions", "device", "precision", "teacher_assessments", "validation_size"),
    }
)


def _resolve_settings(overrides: Mapping[str, Any]) -> Settings:
    return apply_supervised_defaults(resolve_overrides(overrides), {})


USAGE = "(QUESTIONS... --index INDEX | SOURCE) --out DIR"
SETTINGS_FLAGS = SettingsFlags(shown=_USED_SETTINGS, resolve=_resolve_settings)


def run_command(
    sources: Annotated[
        list[str],
        Parameter(
            name="source",
            help="question files, with --index; or else one JSONL file of question and trajectory, "
            "run, saved evaluation, or `sarl world` directory",
        ),
    ],
    /,
    *,
    out: OutputDirectory,
    index: Annotated[
        str | None, Parameter(metavar="INDEX", help=f"for the hindsight teacher: {INDEX_HELP}")
    ] = None,
    columns: Columns = None,
    **overrides: Any,
) -> None:
    directory = sarl.warm_up(sources, out, index=index, columns=parse_columns(columns), **overrides)
    print_line(f"Saved the model. Continue with `sarl train --model {directory}`")

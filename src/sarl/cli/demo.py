"""`sarl demo`: generate a dataset, warm up a model, train it, and compare before and after."""

import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import sarl
from sarl.cli.output import print_line, print_metrics
from sarl.cli.settings_flags import SettingsFlags, resolve_overrides
from sarl.config.resolution import DEFAULT_PRESET
from sarl.config.settings import Settings
from sarl.data.logs import write_jsonl
from sarl.data.questions import read_questions
from sarl.utils.atomic_io import require_unused
from sarl.utils.logging import logger
from sarl.utils.toml import read_toml

# The study's recipe, reduced for two cores.
MAX_HOPS = 3
RECIPE = {
    "outcome": "em",
    "teach_answers": False,
    "teacher_steps": 0,
    "examples": (),
    "max_turns": 5,
    "query_heat": 1.0,
    "query_tokens": 8,
    "answer_tokens": 8,
    "validation_size": 24,
}
DEFAULT_STEPS = 30
WARM_UP_OVERRIDES: dict[str, Any] = {
    "teach_stopping": False,
    "steps": 60,
    "minutes": None,
    "questions_per_step": 8,
    "learning_rate": 1.5e-4,
    "momentum": 0.9,
    "warmup_steps": 4,
    "decay_steps": 40,
}


def resolve_demo_settings(overrides: Mapping[str, Any]) -> Settings:
    """Apply `RECIPE` over the preset, then the `config` file and `overrides` over `RECIPE`."""
    config = overrides.get("config")
    config_values = read_toml(Path(config)) if config else {}
    recipe = {key: value for key, value in RECIPE.items() if key not in config_values}
    settings = resolve_overrides({**recipe, **overrides}, DEFAULT_PRESET)
    if settings.steps or settings.minutes:
        return settings
    return settings.model_copy(update={"steps": DEFAULT_STEPS})


USAGE = "[--out DIR]"
SETTINGS_FLAGS = SettingsFlags(
    resolve=resolve_demo_settings, default_preset_text=DEFAULT_PRESET, help_preset=DEFAULT_PRESET
)


def run_command(
    *,
    out: Annotated[
        str | None,
        Parameter(metavar="DIR", help="a new directory", show_default="runs/demo-DATE-TIME"),
    ] = None,
    limit: Annotated[int, Parameter(help="the number of dev questions to evaluate")] = 90,
    **overrides: Any,
) -> None:
    from sarl.model.artifacts import locate_model
    from sarl.training.configuration import require_trainable

    settings = resolve_demo_settings(overrides)
    require_trainable(settings)
    locate_model(settings.model)
    # Every setting is explicit, so training inherits nothing from the warm-up's settings.
    values: dict[str, Any] = {**settings.model_dump(), "preset": "none"}
    directory = Path(out or time.strftime("runs/demo-%Y%m%d-%H%M%S"))
    require_unused(directory)

    world = sarl.write_world(directory / "world")
    train_file, dev_file = world / "train.jsonl", world / "dev.jsonl"
    for file in (train_file, dev_file):
        _remove_long_chains(file)
    index = sarl.build_index(world / "corpus.jsonl", directory / "index")
    logger.info(f"Generated and indexed {len(index)} pages in {directory}.")
    logger.info("A warm-up teaches the model to follow a chain of pages, but not when to stop.")
    warm_model = sarl.warm_up(world, directory / "warm-up", **values | WARM_UP_OVERRIDES)
    values["model"] = str(warm_model)
    greedy_values: dict[str, Any] = values | {"temperature": 0.0}
    evaluations = directory / "before", directory / "after"
    before = sarl.evaluate(
        warm_model, dev_file, index, out=evaluations[0], limit=limit, **greedy_values
    )
    run = sarl.train(train_file, index, directory / "run", **values)
    after = sarl.evaluate(run, dev_file, out=evaluations[1], limit=limit, method=settings.method)

    rows = {"all, before": before, "all, after": after}
    for name in before["datasets"]:
        rows[f"{name}, before"] = before["datasets"][name]
        rows[f"{name}, after"] = after["datasets"][name]
    print_metrics(rows.items(), ("n", "em", "searches", "recall", "premature"))
    print(f"\nBoth come after the warm-up. The difference is training with {settings.method}.")
    print_line(f"Report: {sarl.write_report(run, *evaluations, out=directory / 'report.html')}")
    example = next(row.question for row in read_questions(dev_file) if len(row.gold_ids) == 2)
    print_line(f'Try it: sarl ask {shlex.quote(str(run.path))} "{example}"')


def _remove_long_chains(file: Path) -> None:
    """Rewrite `file` without the questions of more than `MAX_HOPS` hops."""
    questions = read_questions(file)
    write_jsonl(file, [row.to_row() for row in questions if len(row.gold_ids) <= MAX_HOPS])

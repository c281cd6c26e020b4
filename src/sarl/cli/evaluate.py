"""`sarl eval`."""

from dataclasses import replace
from typing import Annotated, Any

from cyclopts import Parameter

import sarl
from sarl.cli.output import print_json, print_metrics
from sarl.cli.parameters import (
    MULTIPLE_FILES,
    QUESTIONS_HELP,
    AgentIndex,
    Columns,
    Endpoint,
    Json,
    Last,
    ModelOrRun,
    parse_columns,
)
from sarl.cli.settings_flags import INFERENCE_FLAGS
from sarl.evaluation.grounding import GROUNDING_METRICS

USAGE = "MODEL_OR_RUN --questions FILE..."
SETTINGS_FLAGS = replace(INFERENCE_FLAGS, hidden=INFERENCE_FLAGS.hidden - {"outcome"})
SCORE_COLUMNS = ("n", "em", "f1", "squad_em", "squad_f1", "cover_em")
BEHAVIOR_COLUMNS = (
    *("em", "searches", "unique_queries", "recall"),
    *("premature", "unsupported", "over_search", "tokens"),
)


def run_command(
    model_or_run: ModelOrRun,
    /,
    *,
    questions: Annotated[list[str], MULTIPLE_FILES, Parameter(help=QUESTIONS_HELP)],
    index: AgentIndex = None,
    columns: Columns = None,
    out: Annotated[
        str | None,
        Parameter(
            metavar="DIR",
            help="where the evaluation is saved and resumed",
            show_default="a directory in evals/",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        Parameter(help="the number of questions, taken from each file in turn", show_default="all"),
    ] = None,
    samples: Annotated[int, Parameter(help="episodes for each question")] = 1,
    temperature: Annotated[
        float | None,
        Parameter(help="the sampling temperature", show_default="0 for one sample, else 1"),
    ] = None,
    seed: Annotated[int, Parameter(help="the random seed for sampling")] = 0,
    judge: Annotated[
        str | None, Parameter(metavar="MODEL", help="a model that also judges each answer")
    ] = None,
    judge_endpoint: Annotated[
        str | None,
        Parameter(metavar="URL", help="the judge's server; its key is SARL_JUDGE_API_KEY"),
    ] = None,
    last: Last = False,
    endpoint: Endpoint = None,
    json: Json = False,
    **overrides: Any,
) -> None:
    result = sarl.evaluate(
        model_or_run,
        questions,
        index,
        out=out,
        output_root="evals",
        columns=parse_columns(columns),
        limit=limit,
        samples=samples,
        temperature=temperature,
        seed=seed,
        judge=judge,
        judge_endpoint=judge_endpoint,
        last=last,
        endpoint=endpoint,
        **overrides,
    )
    if json:
        print_json(result)
    else:
        _print_summary(result)


def _print_summary(result: dict[str, Any]) -> None:
    rows = [*result["datasets"].items()]
    if len(rows) > 1:
        rows += result["groups"].items()
    score_columns = list(SCORE_COLUMNS)
    if result["judged_by"]:
        score_columns.append("judge")
    if result["outcome"] is not None:
        score_columns.append("outcome")
    print_metrics(rows, score_columns, show_intervals=True)
    print()
    if grounding_columns := [key for key in GROUNDING_METRICS if result[key] is not None]:
        print_metrics(rows, grounding_columns, show_intervals=True)
        print()
    if len(result["hops"]) > 1:
        rows += [(f"hops: {hops}", metrics) for hops, metrics in result["hops"].items()]
    print_metrics(rows, BEHAVIOR_COLUMNS)
    for key, label in (("failed", "episodes"), ("judge_failed", "judgements")):
        if result[key]:
            print(f"{result[key]} {label} failed and are not scored. Run again to retry them.")

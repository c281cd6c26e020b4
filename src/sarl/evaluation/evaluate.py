"""Evaluate a model, a run or an endpoint on questions, resumably."""

import math
import os
import tempfile
from collections import Counter
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import Any

from sarl.agent.tools.function import import_tool_functions
from sarl.api.defaults import read_explicit_settings
from sarl.api.spec import AgentSpec
from sarl.config.settings import JUDGE_OUTCOME
from sarl.data.memory_rows import RowSource, collect_source
from sarl.data.questions import Columns, read_question_sets, resolve_locations
from sarl.data.scoring import SCORES
from sarl.data.types import Question
from sarl.evaluation.config import format_digest, hash_definitions, hash_method_source
from sarl.evaluation.directory import Evaluation, choose_directory
from sarl.evaluation.episodes import rescore_outcomes, run_pending_episodes
from sarl.evaluation.judge import Judge
from sarl.evaluation.notices import log_result_warnings
from sarl.evaluation.records import Record, is_question_overflow, require_majority
from sarl.evaluation.summary import summarize_evaluation
from sarl.methods import can_abstain
from sarl.methods.outcomes import load_outcome_function
from sarl.retrieval.factory import resolve_gold_ids
from sarl.retrieval.retriever import Index
from sarl.runs.trained_questions import get_question_key, read_trained_question_keys
from sarl.utils.atomic_io import lock_directory
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger

Directory = str | os.PathLike[str]
# Separates a question's key from its occurrence number, in the second and later identical rows.
_REPEAT_SEPARATOR = "#"


def evaluate(
    model_or_run: Directory,
    questions: RowSource,
    index: Index | None = None,
    *,
    out: Directory | None = None,
    output_root: Directory | None = None,
    columns: Columns = None,
    limit: int | None = None,
    samples: int = 1,
    temperature: float | None = None,
    seed: int = 0,
    judge: Directory | None = None,
    judge_endpoint: str | None = None,
    **options: Any,
) -> Record:
    """Return the metrics, with the config that reproduces them.

    Args:
        questions: Files, a list of dicts or a `datasets.Dataset`.
        out: The directory to save in and resume from.
        output_root: Without `out`, save in a subdirectory of this, named after the config.
        limit: The total number of questions, taken from each file in turn.
        samples: Episodes for each question.
        temperature: Defaults to 0 for one sample, and to 1 for more.
        judge: A model that also judges each answer, served at `judge_endpoint` if that is given.
        options: Those of `Agent.load`.
    """
    temperature = float(samples > 1) if temperature is None else temperature
    _validate_arguments(limit, samples, temperature)
    explicit = read_explicit_settings(options.get("config"), options)
    if not judge:
        judge = explicit.get("judge")
        judge_endpoint = judge_endpoint or explicit.get("judge_endpoint")
    if explicit.get("outcome") == JUDGE_OUTCOME:
        if not judge:
            raise SarlError("--outcome judge needs --judge, the judge's model")
        options["outcome"] = "em"  # the verdicts are the metric `judge`
    if judge_endpoint and not judge:
        raise SarlError("--judge-endpoint needs --judge, the name of the model there")
    spec = AgentSpec(model_or_run, index, **options)
    if out and (saved_settings := _find_format_1_settings(Path(out), spec, options)):
        logger.info(f"Resuming with the saved values of {', '.join(saved_settings)}")
        spec = AgentSpec(model_or_run, index, **options | saved_settings)
    questions = collect_source(questions, "questions")
    selected = _select_questions(questions, columns, limit, spec)
    answer_judge = Judge(judge, judge_endpoint) if judge else None
    repeated_keys = {key for key in selected if _REPEAT_SEPARATOR in key}
    tools, outcome = import_tool_functions(spec.settings), load_outcome_function(spec.settings)
    outcome_source = None if outcome is None else hash_definitions(outcome)
    config = spec.describe() | {
        "method_source": hash_method_source(spec.settings),
        "tools_source": hash_definitions(*tools) if tools else None,
        "questions": resolve_locations(questions),
        "question_set": format_digest(*sorted(selected.keys() - repeated_keys)),
        "repeated_questions": format_digest(*sorted(repeated_keys)) if repeated_keys else None,
        "count": len(selected),
        "samples": samples,
        "temperature": temperature,
        "seed": seed,
    }
    default_settings = type(spec.settings).model_construct().model_dump(mode="json")
    if output_root and not out:
        out = choose_directory(Path(output_root), config, default_settings)
    with ExitStack() as stack:
        directory = Path(out or stack.enter_context(tempfile.TemporaryDirectory()))
        evaluation = Evaluation.open(directory, config, default_settings)
        stack.enter_context(lock_directory(directory, "evaluated"))
        if out:
            logger.info(f"Saving in {directory}; the same command resumes from there")
        result = _complete_evaluation(evaluation, spec, selected, answer_judge) | config
        result["outcome_source"] = outcome_source
        evaluation.write_result(result)
    log_result_warnings(result)
    return result | {"out": str(out) if out else None}


def _validate_arguments(limit: int | None, samples: int, temperature: float) -> None:
    for name, count in (("limit", limit), ("samples", samples)):
        if count is not None and count < 1:
            raise SarlError(f"{name} must be 1 or more, not {count}")
    if not 0 <= temperature < math.inf:
        raise SarlError(f"temperature must be 0 or more, not {temperature}")
    if samples > 1 and not temperature:
        raise SarlError(f"samples={samples} needs a temperature above 0: greedy samples are equal")


def _find_format_1_settings(out: Path, spec: AgentSpec, options: Record) -> Record:
    """Return the settings of a format 1 evaluation in `out` whose defaults have since changed."""
    if not (Evaluation.exists(out) and (evaluation := Evaluation(out)).is_format_1):
        return {}
    if evaluation.config["method"] != spec.settings.method:
        return {}
    # A saved `outcome` or `tools` names code to import, which only the user may do.
    explicit_keys = {"outcome", "tools", *read_explicit_settings(options.get("config"), options)}
    current_settings = spec.describe()["settings"]
    return {
        key: value
        for key, value in evaluation.config["settings"].items()
        if key not in explicit_keys and current_settings.get(key, value) != value
    }


def _select_questions(
    source: RowSource, columns: Columns, limit: int | None, spec: AgentSpec
) -> dict[str, Question]:
    """Return the questions by a key that is independent of the index, so that evaluations pair."""
    question_sets = read_question_sets(
        source,
        columns,
        need_answers=spec.settings.outcome in SCORES,
        keep_unanswerable=can_abstain(spec.settings),
    )
    questions = [question for row in zip_longest(*question_sets) for question in row if question]
    questions, keys, occurrences = questions[:limit], [], Counter[str]()
    for q in questions:
        key = format_digest(q.id, q.prompt_text, q.answers, q.gold_ids, q.dataset)
        keys.append(f"{key}{_REPEAT_SEPARATOR}{occurrences[key]}" if occurrences[key] else key)
        occurrences[key] += 1
    if repeat_count := len(keys) - len(occurrences):
        logger.warning(f"{repeat_count} questions repeat an earlier row; each row is scored")
    return dict(zip(keys, resolve_gold_ids(questions, spec.retriever), strict=True))


def _complete_evaluation(
    evaluation: Evaluation, spec: AgentSpec, questions: dict[str, Question], judge: Judge | None
) -> Record:
    """Run and judge the episodes that `evaluation` lacks, and return its metrics."""
    evaluation.truncate_partial_lines()
    rescore_outcomes(evaluation, spec, questions)
    run_pending_episodes(evaluation, spec, questions)
    records = evaluation.records()
    errors = [record["error"] for record in records if not is_question_overflow(record)]
    if not errors:
        raise SarlError(
            f"every question overflows the context (max_context={spec.settings.max_context}, or "
            f"the model's limit), such as {records[0]['id']}"
        )
    require_majority(errors)
    if judge:
        judge.judge_answers(evaluation)
        records = evaluation.records(judge.identity)
    trained_keys = set() if spec.endpoint else read_trained_question_keys(spec.source)
    return summarize_evaluation(records) | {
        "judged_by": judge.identity if judge else None,
        "trained_questions": sum(
            get_question_key(question.prompt_text) in trained_keys
            for question in questions.values()
        ),
        "seconds": round(sum(record["seconds"] for record in records), 1),
    }

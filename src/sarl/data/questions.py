"""Questions from files, hub datasets, benchmarks by name, and mixes of those."""

import os
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field

from sarl.data import hub
from sarl.data.inline_passages import flatten_squad_rows
from sarl.data.memory_rows import (
    MemoryRows,
    RowSource,
    collect_source,
    get_source_name,
    read_source_rows,
)
from sarl.data.question_formats import QUESTION_SCHEMA, UnusableRowError, parse_question
from sarl.data.readers.rows import MergedCellText, Row
from sarl.data.source_names import choose_unique_names, list_path_suffixes
from sarl.data.types import Question
from sarl.utils.errors import SarlError
from sarl.utils.logging import logger
from sarl.utils.toml import read_toml_model

Columns = Mapping[str, str] | None
MIXES = {f"{path.stem}-mix": path for path in (Path(__file__).parent / "mixes").glob("*.toml")}


class _MixPart(BaseModel, extra="forbid", defer_build=True):
    questions: str
    count: int | None = Field(default=None, ge=1)
    columns: dict[str, str] | None = None


class _Mix(BaseModel, extra="forbid", defer_build=True):
    source: list[_MixPart] = Field(min_length=1)


def read_questions(
    sources: RowSource,
    columns: Columns = None,
    *,
    training: bool = False,
    need_answers: bool = True,
    keep_unanswerable: bool = False,
) -> list[Question]:
    """Return the questions of all `sources` in one list. See `read_question_sets`."""
    sets = read_question_sets(
        sources,
        columns,
        training=training,
        need_answers=need_answers,
        keep_unanswerable=keep_unanswerable,
    )
    return [question for questions in sets for question in questions]


def read_question_sets(
    sources: RowSource,
    columns: Columns = None,
    *,
    training: bool = False,
    need_answers: bool = True,
    keep_unanswerable: bool = False,
) -> list[list[Question]]:
    """Return one list of questions for each source. Unusable rows are dropped and counted.

    Files with the same base name get default `dataset` names and ids that include enough of
    the path to tell them apart, such as `nq/test` and `hotpotqa/test`.

    Args:
        sources: Files, hub addresses, benchmark names or mixes, or else rows in memory.
        columns: Maps a field to the column that holds it.
        training: Selects a named benchmark's training split instead of its evaluation split.
        need_answers: Whether a row without a gold answer is unusable.
        keep_unanswerable: Whether rows that are marked unanswerable are usable.
    """
    names = collect_source(sources, "questions")
    if isinstance(names, MemoryRows):
        return [_read_source(names, names.name, columns, need_answers, keep_unanswerable)]
    mixes = {name: _expand_mix(name) for name in names}
    dataset_names = _choose_dataset_names([p.questions for mix in mixes.values() for p in mix])

    def read_part(mix_name: str, part: _MixPart) -> list[Question]:
        source = part.questions
        address = None if Path(source).is_file() else hub.get_benchmark_address(source, training)
        questions = _read_source(
            address or source,
            dataset_names[source],
            part.columns or columns,
            need_answers,
            keep_unanswerable,
        )
        if part.count is None:
            return questions
        if part.count > len(questions):
            raise SarlError(
                f"{mix_name}: {source} has {len(questions)} questions, not {part.count}"
            )
        indices = random.Random(0).sample(range(len(questions)), part.count)
        return [questions[index] for index in sorted(indices)]

    return [
        [question for part in mixes[name] for question in read_part(name, part)] for name in names
    ]


def resolve_locations(sources: list[str] | MemoryRows) -> list[str]:
    """Return `sources` with file paths made absolute. Rows in memory have no location."""
    names = [] if isinstance(sources, MemoryRows) else sources
    return [str(Path(name).resolve()) if Path(name).is_file() else name for name in names]


def _expand_mix(name: str) -> list[_MixPart]:
    """Return the parts of a mix. Any other source is a mix of one part."""
    path = Path(name) if Path(name).is_file() else MIXES.get(name, Path(name))
    if path.suffix.lower() != ".toml":
        return [_MixPart(questions=name)]
    parts = read_toml_model(path, _Mix).source
    for part in parts:
        if (sibling := path.parent / part.questions).is_file():
            part.questions = str(sibling)
    return parts


def _choose_dataset_names(sources: list[str]) -> dict[str, str]:
    """Map each source to its default `dataset` name."""
    keys = {s: os.path.abspath(s) if Path(s).is_file() else s for s in sources}  # noqa: PTH100
    names = choose_unique_names({key: _list_dataset_names(key) for key in keys.values()})
    return {source: names[key] for source, key in keys.items()}


def _list_dataset_names(source: str) -> list[str]:
    """Return the candidates for a source's `dataset` name, the preferred first."""
    if (benchmark := source.partition(":")[0].lower()) in hub.BENCHMARKS:
        return [benchmark, source]
    path = Path(source)
    stem = path.name.partition(".")[0]
    return [stem, *list_path_suffixes(path.parent / stem), *list_path_suffixes(path)]


def _read_source(
    source: str | MemoryRows,
    dataset: str,
    columns: Columns,
    need_answers: bool,
    keep_unanswerable: bool,
) -> list[Question]:
    questions: list[Question] = []
    unusable_counts, first_positions = Counter[str](), dict[str, str]()
    schema = QUESTION_SCHEMA.with_columns(columns)
    name, row = get_source_name(source), None
    for row in flatten_squad_rows(read_source_rows(source, schema)):
        try:
            question = parse_question(row, dataset, need_answers, keep_unanswerable)
            _append_question(questions, question, row)
        except UnusableRowError as error:
            unusable_counts[str(error)] += 1
            first_positions.setdefault(str(error), row.position)
    if row is None:
        raise SarlError(f"{name}: the source has no rows")
    summary = ", ".join(
        f"{count} {reason} (first at {first_positions[reason]})"
        for reason, count in unusable_counts.items()
    )
    if not questions:
        if need_answers:
            row.require_columns("answers")
        raise SarlError(f"{name}: no row can be used: {summary}")
    if unusable_counts:
        logger.info(f"{name}: using {len(questions)} questions, and leaving out {summary}")
    answer_columns = [column for column in schema.fields["answers"] if column in row.fields]
    if "answer" in answer_columns[1:]:
        logger.info(
            f'{name}: reading gold answers from "{answer_columns[0]}", not from "answer"; '
            "--columns answers=NAME overrides this"
        )
    return _remove_contradictions(questions, name)


def _remove_contradictions(questions: list[Question], source_name: str) -> list[Question]:
    """Remove each unanswerable question that another row answers, as in MuSiQue's full set."""
    answered = {question.prompt_text for question in questions if question.answers}
    kept = [q for q in questions if not (q.unanswerable and q.prompt_text in answered)]
    if removed_count := len(questions) - len(kept):
        logger.info(
            f"{source_name}: leaving out {removed_count} questions that are marked unanswerable, "
            "since another row answers them"
        )
    return kept


def _append_question(questions: list[Question], question: Question, row: Row) -> None:
    """Append `question`. A question cell that is merged over several rows collects their golds."""
    is_merged = isinstance(row.get("question"), MergedCellText)
    if is_merged and questions and questions[-1].prompt_text == question.prompt_text:
        first = questions.pop()
        question = replace(
            first,
            answers=tuple(dict.fromkeys(first.answers + question.answers)),
            gold_ids=tuple(dict.fromkeys(first.gold_ids + question.gold_ids)),
        )
    questions.append(question)

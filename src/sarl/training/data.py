"""A run's questions and retriever, opened and validated."""

from collections.abc import Set
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from sarl.config.settings import Settings
from sarl.data.memory_rows import MemoryRows, RowSource, collect_source, is_empty_source
from sarl.data.questions import Columns, read_questions, resolve_locations
from sarl.data.types import Question
from sarl.methods import can_abstain
from sarl.methods.outcomes import is_builtin_outcome
from sarl.retrieval.factory import (
    get_retriever_address,
    get_retriever_fingerprint,
    open_index,
    resolve_gold_ids,
)
from sarl.retrieval.retriever import Index
from sarl.runs.directory import DataManifest
from sarl.training.question_sampler import QuestionSampler, compute_questions_fingerprint
from sarl.training.trackers import require_tracker


@dataclass(frozen=True)
class DataConfig:
    questions: list[str] | MemoryRows
    index: Index
    validation: list[str] | MemoryRows | None
    columns: Columns

    @classmethod
    def from_arguments(
        cls, questions: RowSource, index: Index, validation: RowSource | None, columns: Columns
    ) -> Self:
        """Return the config for the arguments of `train`. An empty `validation` list is None."""
        held_out = None
        if validation is not None and not is_empty_source(validation):
            held_out = collect_source(validation, "validation")
        config = cls(collect_source(questions, "questions"), index, held_out, columns)
        for rows in config.memory_rows:
            rows.require_serializable()
        return config

    @property
    def memory_rows(self) -> list[MemoryRows]:
        return [rows for rows in (self.questions, self.validation) if isinstance(rows, MemoryRows)]

    def save_rows(self, run_directory: Path) -> None:
        """Save the rows that are in memory, so that the run resumes without them."""
        for rows in self.memory_rows:
            rows.save(run_directory)

    def read_questions(self, settings: Settings) -> tuple[list[Question], list[Question]]:
        """Return the training questions and the validation questions."""
        read_source = partial(
            read_questions,
            columns=self.columns,
            need_answers=is_builtin_outcome(settings.outcome),
            keep_unanswerable=can_abstain(settings),
        )
        training = read_source(self.questions, training=True)
        return training, read_source(self.validation) if self.validation else []


class TrainingData:
    def __init__(
        self,
        config: DataConfig,
        settings: Settings,
        trained_keys: Set[int] = frozenset(),
        is_new_run: bool = True,
    ) -> None:
        """Gold ids that the index lacks are an error only if `is_new_run`."""
        require_tracker(settings)
        self._config = config
        training, validation = config.read_questions(settings)
        self.retriever = open_index(config.index, settings.retriever, settings.search_timeout)
        self._questions_fingerprint = compute_questions_fingerprint(training + validation)
        training, validation = (
            resolve_gold_ids(questions, self.retriever, strict=is_new_run)
            for questions in (training, validation)
        )
        self.question_sampler = QuestionSampler(training, settings, validation, trained_keys)

    def build_manifest(self) -> DataManifest:
        """Return absolute locations, and the fingerprints of the questions and the index."""
        config = self._config
        return DataManifest(
            questions=resolve_locations(config.questions),
            index=get_retriever_address(self.retriever),
            fingerprints={
                "questions": self._questions_fingerprint,
                "index": get_retriever_fingerprint(self.retriever),
            },
            validation=resolve_locations(config.validation) if config.validation else None,
            columns=dict(config.columns) if config.columns else None,
        )

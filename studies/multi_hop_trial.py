"""One trial of the multi-hop study: train if it has a limit, then evaluate or run a probe."""

from functools import partial
from itertools import batched
from pathlib import Path

from depth_probe import probe_depths
from inputs import Inputs
from plan import Trial
from revision_probe import probe_revisions
from trial import get_cpu_minutes, round_score

import sarl
from sarl.config.settings import TrainingSettings
from sarl.data.logs import read_log, write_jsonl
from sarl.data.questions import read_questions
from sarl.data.types import Question
from sarl.methods.teacher import is_guessable
from sarl.retrieval.factory import resolve_gold_ids
from sarl.runs.directory import TrainerState

# A probe saves its rows after each batch, and resumes from them.
PROBE_BATCH_SIZE = 45


class MultiHopTrialRunner:
    """Besides sarl's settings, a trial may have `probe`, `min_searches` and `question_limit`."""

    def __init__(self, trial: Trial, inputs: Inputs) -> None:
        self.trial, self.data = trial, inputs.get_data(trial.data)
        self.directory = trial.get_directory(inputs.work_directory)
        self.settings = settings = dict(trial.settings)
        self.model = inputs.get_model(settings.pop("model"))
        self.probe, self.min_searches = settings.pop("probe", ""), settings.pop("min_searches", 1)
        self.question_limit = settings.pop("question_limit", None)

    def complete(self) -> None:
        """Run whatever remains of the trial, and save its result."""
        self.directory.mkdir(parents=True, exist_ok=True)
        model, cost = self.model, {}
        options = {k: v for k, v in self.settings.items() if k not in TrainingSettings.model_fields}
        if {"steps", "minutes"} & self.settings.keys():
            model, options = self._train(), {}
            step = TrainerState.read(model.model).step
            cost = {"steps": step, "minutes": round(get_cpu_minutes(model, step), 1)}
        questions = self._read_questions()
        rows = (self._run_probe if self.probe else self._evaluate)(model, questions, options)
        columns = {name: [rows[q.id][name] for q in questions] for name in rows[questions[0].id]}
        self.trial.save_result({**cost, "kind": list(map(_get_kind, questions)), **columns})

    def _train(self) -> sarl.Run:
        if sarl.Run.exists(path := self.directory / "run"):
            return sarl.resume(path)
        return sarl.train(self.data.train, self.data.index, path, model=self.model, **self.settings)

    def _read_questions(self) -> list[Question]:
        """With `question_limit`, return that many multi-hop questions, from all sets in turn."""
        files = self.data.dev if self.trial.dev_questions else self.data.validation
        by_kind: dict[str, list[Question]] = {}
        for question in read_questions(files):
            by_kind.setdefault(_get_kind(question), []).append(question)
        if not self.question_limit:
            return [question for questions in by_kind.values() for question in questions]
        sets = [questions for kind, questions in by_kind.items() if kind not in ("nq", "guessable")]
        return [q for row in zip(*sets, strict=False) for q in row][: self.question_limit]

    def _evaluate(self, model, questions: list[Question], options: dict) -> dict[str, dict]:
        path, rows = self.directory / "evaluation", [question.to_row() for question in questions]
        sarl.evaluate(model, rows, self.data.index, out=path, **options)
        return {
            record["id"]: {
                "f1": round_score(record["f1"]),
                "evidence": int(record["recall"] == 1),
                "searches": record["searches"],
            }
            for record in read_log(path / "episodes.jsonl")
        }

    def _run_probe(self, model, questions: list[Question], options: dict) -> dict[str, dict]:
        path: Path = self.directory / "probe.jsonl"
        path.touch()
        rows = {row.pop("id"): row for row in read_log(path)}
        agent = sarl.Agent.load(model, self.data.index, **options)
        pending = resolve_gold_ids([q for q in questions if q.id not in rows], agent.retriever)
        by_text = {question.prompt_text: question for question in pending}

        async def run_probe(rollout: sarl.Rollout) -> None:
            question = by_text[rollout.episode.question]
            min_searches = 1 if _get_kind(question) == "nq" else self.min_searches
            probes = {
                "depth": partial(probe_depths, min_searches=min_searches),
                "revision": probe_revisions,
            }
            rows[question.id] = await probes[self.probe](rollout, question, agent.method)

        for texts in batched(by_text, PROBE_BATCH_SIZE):
            agent.run(run_probe, texts, [0] * len(texts), 0.0, self.probe)
            ids = [by_text[text].id for text in texts]
            write_jsonl(path, [{"id": i, **rows[i]} for i in ids], mode="a")
        return rows | {q.id: rows[by_text[q.prompt_text].id] for q in pending}


def _get_kind(question: Question) -> str:
    dataset = question.dataset.partition("-")[0]
    return "guessable" if dataset != "nq" and is_guessable(question) else dataset

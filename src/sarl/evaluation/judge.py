"""An LLM judge, which decides whether an answer is equivalent to a gold answer."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property

from sarl.agent.auxiliary import PromptTemplate
from sarl.api.spec import AgentSpec
from sarl.config.settings import JUDGE_OUTCOME, Settings
from sarl.data.scoring import normalize_tokens
from sarl.data.types import Question
from sarl.evaluation.circuit_breaker import CircuitBreaker
from sarl.evaluation.directory import Evaluation
from sarl.evaluation.records import Record, require_majority
from sarl.inference.backend import Backend
from sarl.inference.factory import load_backend
from sarl.inference.text_generation import TextGenerator, generate_texts
from sarl.utils.errors import RemoteCallError

JUDGE_TEMPLATE = PromptTemplate(
    "Does the given answer mean the same as one of the gold answers? Say Yes or No.",
    "judge",
    (
        ("Who painted Guernica?\nGold: Pablo Picasso\nGiven: Dali", "No"),
        ("Who wrote Dracula?\nGold: Bram Stoker\nGiven: the Irish author Stoker", "Yes"),
    ),
    choices=("Yes", "No"),
)
_VERDICTS = {"yes": True, "no": False}


class Judge:
    """`model` is a local model or run, or the name of a model at the URL `endpoint`."""

    def __init__(
        self, model: str | os.PathLike[str], endpoint: str | None, device: str = "auto"
    ) -> None:
        self._spec = AgentSpec(
            model,
            endpoint=endpoint,
            key_variable="SARL_JUDGE_API_KEY",
            preset="none",
            method="closed-book",  # so that no index is opened
            mode="free" if endpoint else "guided",
            tools="",
            device=device,
        )
        description = self._spec.describe()
        self.identity: Record = {key: description[key] for key in ("model", "endpoint", "weights")}
        self._cached_verdicts: dict[str, bool] = {}

    def get_verdicts(self, answers: Sequence[tuple[Question, str]]) -> list[bool | RemoteCallError]:
        """Judge each new pair of question and answer in one batch. A failure is not cached."""
        records = [question.dump_fields() | {"answer": answer} for question, answer in answers]
        prompts, errors = [*map(_format_prompt, records)], dict[str, RemoteCallError]()

        def cache_verdict(record: Record, is_correct: bool | None, cause: str) -> None:
            if is_correct is None:
                errors[_format_prompt(record)] = RemoteCallError(cause)
            else:
                self._cached_verdicts[_format_prompt(record)] = is_correct

        distinct = dict(zip(prompts, records, strict=True))
        pending = [record for p, record in distinct.items() if p not in self._cached_verdicts]
        self._judge_records(pending, cache_verdict)
        return [errors.get(prompt) or self._cached_verdicts[prompt] for prompt in prompts]

    def judge_answers(self, evaluation: Evaluation) -> None:
        """Save a verdict for each distinct answer that has none.

        Raises `RemoteCallError`, after saving, if half of the distinct answers have no verdict.
        """

        def save_judgement(record: Record, is_correct: bool | None, cause: str) -> None:
            judgement = {"judge": self.identity, "right": is_correct, "error": cause}
            evaluation.append(
                "judgements", {"key": record["key"], "answer": record["answer"], **judgement}
            )

        unjudged = [r for r in self._read_distinct_answers(evaluation) if r.get("judge") is None]
        self._judge_records(unjudged, save_judgement)
        errors = [r["judge_error"] for r in self._read_distinct_answers(evaluation) if r["answer"]]
        require_majority(errors, "judgements")

    @cached_property
    def _backend(self) -> Backend:
        settings = self._spec.settings
        return load_backend(settings.model, settings, self._spec.endpoint)

    def _judge_records(
        self, records: Sequence[Record], on_verdict: Callable[[Record, bool | None, str], None]
    ) -> None:
        """Call `on_verdict` with each record and its verdict, or with None and the cause.

        An empty answer, an abstention, or an answer with no gold is wrong, without a call.
        """
        circuit_breaker = CircuitBreaker("judgements")

        def parse_reply(record: Record, reply: str | None, error: str) -> None:
            is_correct = _VERDICTS.get("".join(normalize_tokens(reply or "")[:1]))
            cause = error
            if is_correct is None and not error:
                cause = f"the judge said neither Yes nor No: {(reply or '')[:80]!r}"
            on_verdict(record, is_correct, cause)
            circuit_breaker.record_result(error)

        pending = []
        for record in records:
            if record["answer"] and record["answers"] and not record.get("abstained"):
                pending.append(record)
            else:
                on_verdict(record, False, "")
        if pending:
            backend, settings = self._backend, self._spec.settings
            generate_texts(backend, settings, pending, _generate_verdict, parse_reply, "judging")

    def _read_distinct_answers(self, evaluation: Evaluation) -> list[Record]:
        """Return one scored episode record for each pair of question and answer."""
        records = (r for r in evaluation.records(self.identity) if r["answers"] and not r["error"])
        return list({(record["key"], record["answer"]): record for record in records}.values())


def attach_judge(settings: Settings) -> Settings:
    """Return `settings` with the `Judge` that the outcome `judge` needs. It loads on first use."""
    if settings.outcome != JUDGE_OUTCOME:
        return settings
    judge = Judge(settings.judge, settings.judge_endpoint or None, settings.device)
    return settings.attach_objects(judge=judge)


async def _generate_verdict(generator: TextGenerator, record: Record) -> str:
    return await generator.generate(JUDGE_TEMPLATE, _format_prompt(record), max_tokens=1)


def _format_prompt(record: Record) -> str:
    gold_answers = " | ".join(record["answers"])
    lines = record["question"], f"Gold: {gold_answers}", f"Given: {record['answer']}"
    # Each field is one line, so that an answer cannot inject a "Gold:" line.
    return "\n".join(" ".join(line.split()) for line in lines)

"""The record of one episode: its token sequences, and the turns parsed from them."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from sarl.agent.sampler import FinishReason
from sarl.data.scoring import contains_answer, normalize_tokens
from sarl.data.types import Passage

Source = Literal["loop", "user", "retriever", "assessor", "model"]
Ending = Literal[
    "answered",  # a pass ended in an answer, and no assessment followed
    "complete",  # the last verdict was COMPLETE
    "assessments",  # `max_assessments` was reached
    "turns",  # `max_turns` was reached
    "context",  # `max_context` was reached
    "invalid",  # a turn held no valid action
    "failed",  # a remote call failed; the episode is neither scored nor trained on
]


@dataclass(eq=False)
class Span:
    """Consecutive tokens from one source. Only spans from the model can carry loss.

    The fields after `tokens` describe how a span from the model was sampled.
    """

    source: Source
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)
    temperature: float = 0.0
    allowed_token_ids: tuple[int, ...] = ()
    usage: tuple[int, int] | None = None
    finish_reason: FinishReason | None = None


def get_free_text_spans(spans: list[Span]) -> list[Span]:
    """Return the spans that the model sampled without a token constraint."""
    return [span for span in spans if span.source == "model" and not span.allowed_token_ids]


def ends_truncated(spans: list[Span]) -> bool:
    """Return whether the last free-text completion in `spans` ended at its token limit."""
    return any(span.finish_reason == "length" for span in get_free_text_spans(spans)[-1:])


@dataclass
class Turn:
    action: str
    """The name of a tool, "answer" or "invalid"."""
    text: str
    """The action's argument, or JSON if it has several. If invalid, the whole completion."""
    thought: str = ""
    reflection: str = ""
    """The model's comment on the previous observation, in a method that asks for one."""
    queries: list[str] = field(default_factory=list)
    """The queries that the retriever executed."""
    passages: list[Passage] = field(default_factory=list)
    trimmed: int = 0
    """The number of passages that were shown truncated."""
    trimmed_ids: list[str] = field(default_factory=list)
    """The ids of the passages that exceed `passage_tokens`."""
    truncated: bool = False
    """Whether `text` ended at its token limit."""
    observation: str = ""
    """The result of a user's tool."""
    cited_ids: list[str] | None = None
    """The id of the passage behind each of an answer's markers, from [1] on. None if the method
    does not cite."""
    plain_text: str | None = None
    """An answer without its markers, if it has any."""
    abstained: bool = False
    """Whether this answer only says that no answer was found."""
    confidence: float | None = None
    """The probability of the model's verdict that the evidence answers the question."""

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Return the turn that `dataclasses.asdict` serialized as `record`."""
        passages: Any = [Passage(**fields) for fields in record["passages"]]
        return cls(**record | {"passages": passages})

    @property
    def retrieved_ids(self) -> set[str]:
        """The ids of the passages that were retrieved untruncated."""
        return {passage.id for passage in self.passages}.difference(self.trimmed_ids)


def count_distinct_queries(turns: list[Turn]) -> int:
    """Count the executed queries. Those with the same set of words count once."""
    return len({frozenset(normalize_tokens(query)) for turn in turns for query in turn.queries})


@dataclass
class Assessment:
    constraints: str
    analysis: str
    complete: bool
    garbled: bool = False
    """Whether the verdict was missing or unparsable, and so counts as INCOMPLETE."""
    spans: list[Span] = field(default_factory=list, repr=False)


@dataclass
class Verdict:
    """Whether the model finds the answer in `passages`, before it has written one."""

    passages: list[Passage]
    is_yes: bool
    probability: float | None
    """The probability of Yes. None if the model gives only text, and did not state one."""
    spans: list[Span] = field(default_factory=list, repr=False)
    """Its context, which is among the episode's `auxiliary_contexts`."""


@dataclass
class Episode:
    question: str
    spans: list[Span] = field(default_factory=list, repr=False)
    """The main context. Each assessment has a context of its own."""
    turns: list[Turn] = field(default_factory=list)
    assessments: list[Assessment] = field(default_factory=list)
    auxiliary_contexts: list[list[Span]] = field(default_factory=list, repr=False)
    """The contexts of other prompts, such as the one that takes notes on a page."""
    ending: Ending = "answered"
    answer_suffix: str = field(default="", repr=False)
    """What the model samples to end a guided answer in this episode's format."""
    forced_call: Span | None = field(default=None, repr=False)
    """In the tool format, the opening of the first call if `search_first` forced it."""
    error: str = ""
    verdicts: list[Verdict] = field(default_factory=list, repr=False)
    is_grounded: bool = field(default=False, repr=False)
    """Whether the method chooses its citations and may abstain."""
    cached_outcome_scores: list[float] = field(default_factory=list, repr=False)
    cached_reward_components: dict[str, float] | None = field(default=None, repr=False)
    """Both caches ensure that a user's function runs once."""

    @property
    def answers(self) -> list[str]:
        return [turn.text for turn in self.turns if turn.action == "answer"]

    @property
    def answer(self) -> str:
        """The last answer, or "" if there is none."""
        return self.answers[-1] if self.answers else ""

    @property
    def plain_answer(self) -> str:
        """The text that is scored: `answer` without citation markers, or "" if it abstained."""
        turn = self._answer_turn
        return "" if turn.abstained else turn.plain_text or turn.text

    @property
    def abstained(self) -> bool:
        return self._answer_turn.abstained

    @property
    def confidence(self) -> float | None:
        """The model's probability that the evidence answers the question, if the method has one."""
        return self._answer_turn.confidence

    @property
    def citations(self) -> list[Passage]:
        """The passages that `answer` cites: its marker [n] refers to the nth.

        If the method does not cite, they are the shown passages that contain the whole answer.
        """
        shown = {passage.id: passage for passage in self.passages}
        if (cited_ids := self._answer_turn.cited_ids) is not None:
            return [shown[passage_id] for passage_id in cited_ids]
        if self.finish_reason != "stop":
            return []
        return [passage for passage in shown.values() if contains_answer(passage, self.answer)]

    def dump_response(self) -> dict[str, Any]:
        """Return `answer`, `citations`, `abstained` and `confidence` as JSON values."""
        return {
            "answer": self.answer,
            "citations": [asdict(passage) | {"link": passage.link} for passage in self.citations],
            "abstained": self.abstained,
            "confidence": self.confidence,
        }

    @property
    def _answer_turn(self) -> Turn:
        """The last answer's turn, or an empty one."""
        answer_turns = (turn for turn in reversed(self.turns) if turn.action == "answer")
        return next(answer_turns, Turn("answer", ""))

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        """Is "stop" if `answer` is whole, and "length" if it is truncated or missing."""
        return "stop" if self.answer and not self._answer_turn.truncated else "length"

    @property
    def searches(self) -> list[Turn]:
        """The search turns that were executed. One beyond a limit is not."""
        return [turn for turn in self.turns if turn.action == "search" and turn.queries]

    @property
    def passages(self) -> list[Passage]:
        return [passage for turn in self.turns for passage in turn.passages]

    @property
    def retrieved_ids(self) -> set[str]:
        """The ids of the passages that were retrieved untruncated."""
        return {passage_id for turn in self.turns for passage_id in turn.retrieved_ids}

    def get_turns_through_answer(self, answer_index: int) -> list[Turn]:
        """Return the turns up to and including an answer, or all if there is no such answer."""
        ends = [end for end, turn in enumerate(self.turns, 1) if turn.action == "answer"]
        return self.turns[: ends[answer_index]] if answer_index < len(ends) else self.turns

    @property
    def sequences(self) -> list[list[Span]]:
        """Every context. Branches share the `Span` objects of their common prefix."""
        assessment_contexts = (assessment.spans for assessment in self.assessments)
        return [self.spans, *assessment_contexts, *self.auxiliary_contexts]

    @property
    def first_pass(self) -> list[Span]:
        """The main context before the first feedback."""
        sources = [span.source for span in self.spans]
        return self.spans[: sources.index("assessor")] if "assessor" in sources else self.spans

    @property
    def revision(self) -> list[Span]:
        """The main context from the first feedback on."""
        return self.spans[len(self.first_pass) :]

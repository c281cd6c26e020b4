"""A training step, as both trainers get it: same model, questions, prompt, limits and reward."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sarl.agent.episode import Turn
from sarl.agent.loop import Rollout
from sarl.agent.transcript import Transcript
from sarl.config import prompts
from sarl.config.settings import Settings
from sarl.data.questions import read_questions
from sarl.data.types import Passage, Question
from sarl.methods.grpo import Grpo
from sarl.retrieval.bm25 import Bm25Index
from sarl.training.question_sampler import QuestionSampler

PASSAGE_WORDS = 100
# Each workload's data set and batch shape.
WORKLOADS = {
    "reference": ("nq", {"questions_per_step": 4, "group_size": 8, "max_turns": 2, "top_k": 1}),
    "hotpotqa": (
        "hotpotqa",
        {"questions_per_step": 1, "group_size": 4, "max_turns": 8, "top_k": 3},
    ),
}


@dataclass(frozen=True)
class Workload:
    data: Path
    index: Path
    name: str
    steps: int
    overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        """One worked example, searches of 20 tokens and an answer of 10."""
        shared = {
            "method": "grpo",
            "outcome": "f1",
            "instructions": "Search, then answer in a few words.",
            "examples": prompts.EXAMPLES[-1:],
            "think_tokens": 0,
            "query_tokens": 20,
            "answer_tokens": 10,
            "passage_tokens": 1024,
            "learning_rate": 2e-5,
            "train_embeddings": False,
        }
        return Settings(**shared | WORKLOADS[self.name][1] | self.overrides)

    def get_step_batches(self) -> list[list[Question]]:
        """Return the questions of each step."""
        questions = read_questions(self.data / f"{WORKLOADS[self.name][0]}-train.jsonl")
        question_sampler = QuestionSampler(questions, self.settings)
        return [question_sampler.get_step_questions(step + 1) for step in range(self.steps)]


class AlwaysSearchRollout(Rollout):
    """Searches until the last turn, so that both trainers get episodes of the same length."""

    def get_legal_actions(self, reflection: str) -> tuple[str, ...]:
        return super().get_legal_actions(reflection)[:1]

    async def generate_action(
        self, preamble: Turn, actions: tuple[str, ...], context: Transcript
    ) -> Turn:
        turn = await super().generate_action(preamble, actions, context)
        # An empty query would end the episode, and most long episodes have one.
        if turn.action == "invalid" and self.settings.max_turns > 2:
            return replace(turn, action=actions[0], text=self.episode.question)
        return turn


class AlwaysSearchGrpo(Grpo):
    rollout_class = AlwaysSearchRollout


class TruncatingIndex(Bm25Index):
    def search(self, query: str, top_k: int = 3) -> list[Passage]:
        return [
            replace(passage, text=" ".join(passage.text.split()[:PASSAGE_WORDS]))
            for passage in super().search(query, top_k)
        ]


@dataclass
class StepResult:
    seconds: float
    reward: float
    episode_tokens: int
    """The sum of the episodes' lengths."""
    sampling_tokens: int
    training_tokens: int
    """This and `sampling_tokens` count tokens in forward passes, padding included."""


@dataclass
class Timing:
    steps: list[StepResult]
    precision: str
    trained_parameters: int
    peak_gb: float

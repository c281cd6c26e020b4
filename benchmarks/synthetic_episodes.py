"""Episodes of fixed length: the model samples a turn, and a passage of random tokens follows."""

import random
import time
from dataclasses import dataclass
from functools import partial

import torch

from sarl.agent.sampler import Sampler, SamplingRequest
from sarl.config.settings import Settings
from sarl.inference.local.backend import LocalBackend
from sarl.model.policy import Policy
from sarl.model.prefix_tree import Target, TrainingSequence
from sarl.utils.progress import create_progress_bar

INSTRUCTION_TOKENS, QUESTION_TOKENS, TURN_TOKENS, GROUP_SIZE = 200, 15, 12, 8
# An episode's tokens and targets, and the log-probability of each sampled token.
SampledEpisode = tuple[TrainingSequence, list[float]]


@dataclass(frozen=True)
class SyntheticEpisodes:
    episode_count: int
    turn_count: int
    passage_tokens: int
    turn_tokens: int = TURN_TOKENS

    def get_prompt(self, episode_index: int) -> list[int]:
        """Return the instructions, which all episodes share, and the question of this group."""
        question = _generate_tokens(f"{episode_index // GROUP_SIZE}", QUESTION_TOKENS)
        return _generate_tokens("instructions", INSTRUCTION_TOKENS) + question

    def get_passage(self, episode_index: int, turn_index: int) -> list[int]:
        """Return the observation after a turn. It is empty after the last, which is the answer."""
        token_count = self.passage_tokens if turn_index + 1 < self.turn_count else 0
        return _generate_tokens(f"{episode_index} {turn_index}", token_count)

    def generate_rollouts(self, policy: Policy, settings: Settings) -> list[SampledEpisode]:
        """Sample every episode on sarl's engine."""
        return self.sample_from(LocalBackend(policy, settings))

    def sample_from(self, backend: LocalBackend) -> list[SampledEpisode]:
        backend.tokenizer.end_ids = frozenset()
        total_turns = self.episode_count * self.turn_count
        with create_progress_bar("sampling", "turns", total_turns) as bar:

            async def run_episode(index: int, sampler: Sampler) -> SampledEpisode:
                row, logprobs = TrainingSequence(self.get_prompt(index), []), []
                for turn_index in range(self.turn_count):
                    seed = index * self.turn_count + turn_index
                    request = SamplingRequest(list(row.tokens), self.turn_tokens, 1.0, seed)
                    completion = await sampler.sample(request)
                    start = len(row.tokens)
                    row.targets.extend(map(Target, range(start, start + self.turn_tokens)))
                    row.tokens.extend(completion.tokens + self.get_passage(index, turn_index))
                    logprobs += completion.logprobs
                    bar.update()
                return row, logprobs

            jobs = [partial(run_episode, index) for index in range(self.episode_count)]
            return backend.run_jobs(jobs)


def read_clock() -> float:
    """Return the time in seconds, once the GPU's queued kernels have run."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _generate_tokens(seed: str, count: int) -> list[int]:
    return random.Random(seed).choices(range(100, 30_000), k=count)

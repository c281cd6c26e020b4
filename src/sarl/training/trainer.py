"""One training step: sample groups of episodes, then update the policy. Each rank takes a shard."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from sarl.agent.episode import Episode
from sarl.api.agent import Agent
from sarl.config.settings import Settings
from sarl.data.types import Question
from sarl.evaluation.records import require_majority
from sarl.inference.factory import create_training_backend
from sarl.inference.local.scheduler import run_sync
from sarl.methods.teacher import Teacher
from sarl.model import logprobs
from sarl.model.artifacts import get_adapter_base
from sarl.model.policy import Policy
from sarl.retrieval.retriever import Retriever
from sarl.training.advantages import Batch, Group, build_batch, score_group
from sarl.training.batch_loss import BatchLoss, LossMetrics
from sarl.training.optimizer import Optimizer
from sarl.training.teacher_sequences import build_teacher_sequences
from sarl.utils.seeds import derive_seed


@dataclass(frozen=True)
class Update:
    """The result of one optimizer step. `LossMetrics` defines every field but `grad_norm`."""

    loss: float
    grad_norm: float
    entropy: float | None = None
    kl: float | None = None
    clip_fraction: float | None = None
    sampler_gap: float | None = None

    @property
    def applied(self) -> bool:
        return math.isfinite(self.grad_norm)


class Trainer:
    """All ranks must call the constructor and each public method, in the same order."""

    def __init__(self, policy: Policy, retriever: Retriever, settings: Settings) -> None:
        self.policy, self.process_group, self.settings = policy, policy.process_group, settings
        self.optimizer = Optimizer(policy, settings)
        self.backend = create_training_backend(policy, settings)
        # The optimizer's `update_count` when the backend last received the weights.
        self._backend_version: int | None = None
        run_and_sync_errors = self.process_group.run_and_sync_errors
        self.agent = run_and_sync_errors(lambda: Agent(self.backend, retriever, settings))
        self._reference_policy: Policy | None = None
        # Under a new LoRA adapter the base model is the reference, and needs no second copy.
        if settings.kl_weight and (not settings.lora_rank or get_adapter_base(settings.model)):
            self._reference_policy = run_and_sync_errors(
                lambda: Policy(settings.model, settings, log_path=False)
            )

    @contextmanager
    def training_session(
        self, weights_directory: Path, check_interrupt: Callable[..., None]
    ) -> Iterator[None]:
        """Enter `TrainableBackend.training_session`, and make training passes interruptible too."""
        try:
            with (
                self.policy.interruptible(check_interrupt),
                self.backend.training_session(weights_directory, check_interrupt),
            ):
                yield
        finally:
            self._backend_version = None

    def sample(self, step: int, questions: Sequence[Question]) -> list[Group]:
        """Return this rank's scored groups. Their seeds do not depend on the number of ranks."""
        settings, size, agent = self.settings, self.settings.group_size, self.agent
        shard = self.process_group.shard_items(questions, block_size=settings.mini_batches)
        prompts = [question.prompt_text for _, question in shard for _ in range(size)]
        episode_indices = [index * size + member for index, _ in shard for member in range(size)]
        seeds = [derive_seed(settings.seed, step, index) for index in episode_indices]
        episode_questions = [question for _, question in shard for _ in range(size)]
        episodes = self._generate_rollouts(lambda: agent.explore(prompts, seeds), episode_questions)
        grouped = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        return self.process_group.run_and_sync_errors(
            lambda: [
                run_sync(self._score_group(question, members, index))
                for (index, question), members in zip(shard, grouped, strict=True)
            ]
        )

    async def _score_group(self, question: Question, episodes: list[Episode], index: int) -> Group:
        method, tokenizer = self.agent.method, self.backend.tokenizer
        group = score_group(question, episodes, method, tokenizer, index)
        teacher = Teacher(question, self.agent.retriever, tokenizer, self.settings)
        renderer = method.rollout_class.get_renderer(tokenizer, self.settings)
        for episode in episodes:
            if not episode.error:
                targets = await method.label_states(episode, question, teacher, renderer)
                group.teacher_targets.update(targets)
        return group

    def run_validation(self, questions: Sequence[Question]) -> list[Episode]:
        """Return one greedy episode for each question, from the current weights."""
        prompts = [question.prompt_text for question in questions]
        return self._generate_rollouts(lambda: self.agent.answer(prompts), questions)

    def train_step(
        self, step: int, groups: Sequence[Group], before_update: Callable[[], None] = lambda: None
    ) -> list[Update]:
        """Make one update for each mini-batch that has training rows on any rank."""
        gather, count = self.process_group.gather, self.settings.mini_batches
        parts = [[g for g in groups if g.number % count == index] for index in range(count)]
        batches = [build_batch(part, keep_zeros=self.settings.kl_weight > 0) for part in parts]
        # The first mini-batch gets its old log-probabilities from its own forward pass.
        old_logprobs: list[torch.Tensor | None] = [None] * count
        if self.backend.needs_importance_correction:
            old_logprobs[1:] = [self._compute_logprobs(self.policy, b) for b in batches[1:]]
        updates = []
        for part, batch, batch_old_logprobs in zip(parts, batches, old_logprobs, strict=True):
            if any(gather(bool(batch.rows))):
                episode_count = sum(gather(sum(len(group.episodes) for group in part)))
                metrics = self.backward(batch, episode_count, batch_old_logprobs)
                before_update()
                updates.append(Update(grad_norm=self.optimizer.update(step), **metrics._asdict()))
        return updates

    def demonstrate(self, questions: Sequence[Question]) -> tuple[Batch, list[Question]]:
        """Return this rank's teacher batch, and the questions that it demonstrates."""
        shard = [question for _, question in self.process_group.shard_items(questions)]
        inputs = self.agent.retriever, self.backend.tokenizer, self.settings
        batch, demonstrated = Batch(), []
        for question, sequences in self.process_group.run_and_sync_errors(
            lambda: [(q, run_sync(build_teacher_sequences(q, *inputs))) for q in shard]
        ):
            demonstrated += [question] if sequences else []
            for sequence in sequences:
                batch.add_supervised(*sequence)
        return batch, demonstrated

    def train_teacher_step(
        self, step: int, batch: Batch, before_update: Callable[[], None]
    ) -> Update | None:
        """Make one update on the result of `demonstrate`, unless it is empty on all ranks."""
        if not any(self.process_group.gather(bool(batch.rows))):
            return None
        metrics = self.backward(batch, self.settings.questions_per_step)
        before_update()
        return Update(metrics.loss, self.optimizer.update(step))

    def backward(
        self, batch: Batch, episode_count: int, old_logprobs: torch.Tensor | None = None
    ) -> LossMetrics:
        """Accumulate the gradient of the loss on `batch`, and return its metrics over all ranks.

        Args:
            batch: This rank's shard of the mini-batch.
            episode_count: The number of episodes in the mini-batch, over all ranks.
            old_logprobs: For importance correction, the trainer's log-probabilities under the
                weights that sampled `batch`. None if the policy still has those weights.
        """
        settings = self.settings
        loss = BatchLoss(
            batch,
            episode_count,
            settings,
            self.policy.device,
            reference_logprobs=self._compute_reference_logprobs(batch),
            old_logprobs=old_logprobs,
            needs_importance_correction=self.backend.needs_importance_correction,
        )
        local_loss = logprobs.backward(
            self.policy, batch.rows, settings.micro_batch_tokens, loss, loss.entropies
        )
        is_on_policy = self._backend_version == self.optimizer.update_count
        return loss.reduce_metrics(local_loss, self.process_group, is_on_policy)

    def take_token_count(self) -> int:
        """Return the number of tokens that all ranks computed since the last call."""
        # The backend goes first: it may share the policy, and then resets the same counter.
        token_count = self.backend.take_token_count() + self.policy.tokens_computed
        self.policy.tokens_computed = 0
        return sum(self.process_group.gather(token_count))

    def _generate_rollouts(
        self, generate: Callable[[], list[Episode]], questions: Sequence[Question]
    ) -> list[Episode]:
        # A collective operation, so it comes before sampling, which ranks end at different times.
        if self._backend_version != self.optimizer.update_count:
            self.backend.update_weights(self.policy)
            self._backend_version = self.optimizer.update_count
        episodes = self.process_group.run_and_sync_errors(generate)
        scorer = self.agent.method.outcome_scorer
        self.process_group.run_and_sync_errors(lambda: scorer.score_batch(episodes, questions))
        errors = [episode.error for episode in episodes]
        self.process_group.gather_and_reduce(errors, require_majority)
        return episodes

    def _compute_logprobs(self, policy: Policy, batch: Batch) -> torch.Tensor:
        return logprobs.compute_logprobs(policy, batch.rows, self.settings.micro_batch_tokens)

    def _compute_reference_logprobs(self, batch: Batch) -> torch.Tensor | None:
        if not self.settings.kl_weight:
            return None
        if self._reference_policy:
            return self._compute_logprobs(self._reference_policy, batch)
        unsharded_policy = self.policy.get_unsharded_policy()
        with unsharded_policy.model.disable_adapter():
            return self.process_group.run_and_sync_errors(
                lambda: self._compute_logprobs(unsharded_policy, batch)
            )

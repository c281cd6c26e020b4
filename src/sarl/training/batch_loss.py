"""The loss on one mini-batch, evaluated chunk by chunk, and the metrics that it leaves."""

from typing import NamedTuple

import torch

from sarl.config.settings import Settings
from sarl.distributed.process_group import ProcessGroup
from sarl.training.advantages import Batch
from sarl.training.loss import (
    compute_clip_mask,
    compute_importance_weights,
    compute_token_losses,
    estimate_kl,
    get_loss_normalizer,
)


class LossMetrics(NamedTuple):
    """The loss, and means over the policy-gradient tokens of all ranks: None if there are none."""

    loss: float
    entropy: float | None = None
    """Of the distribution that each token was sampled from, at its temperature, in nats."""
    kl: float | None = None
    """The k3 estimate of KL(policy || reference). None if `kl_weight` is 0."""
    clip_fraction: float | None = None
    """The fraction of tokens whose policy gradient is removed by clipping."""
    sampler_gap: float | None = None
    """The absolute difference of the backend's and the trainer's log-probabilities under the same
    weights. None if the trainer computed none under the weights that sampled the batch."""


class BatchLoss:
    """A `logprobs.Loss`. Each tensor has one element for each target of `batch`."""

    def __init__(
        self,
        batch: Batch,
        episode_count: int,
        settings: Settings,
        device: torch.device,
        *,
        reference_logprobs: torch.Tensor | None,
        old_logprobs: torch.Tensor | None,
        needs_importance_correction: bool,
    ) -> None:
        self._settings, self._normalizer = settings, get_loss_normalizer(episode_count, settings)
        self._reference_logprobs = reference_logprobs
        self._needs_importance_correction = needs_importance_correction
        self._sampled_logprobs = torch.tensor(batch.sampled_logprobs, device=device)
        self._advantages = torch.tensor(batch.advantages, device=device)
        self._is_supervised = torch.tensor(batch.is_supervised, dtype=torch.bool, device=device)
        self._current_logprobs = torch.zeros_like(self._sampled_logprobs)
        # The denominator of the clipped ratio.
        if not needs_importance_correction:
            self._old_logprobs = self._sampled_logprobs
        else:
            self._old_logprobs = self._current_logprobs if old_logprobs is None else old_logprobs
        self.entropies = torch.zeros_like(self._sampled_logprobs)
        """An output buffer for `logprobs.backward`."""

    def __call__(self, indices: torch.Tensor, logprobs: torch.Tensor) -> torch.Tensor:
        """Return the part of the loss that the targets at `indices` contribute."""
        self._current_logprobs[indices] = logprobs.detach()
        old_logprobs, advantages = self._old_logprobs[indices], self._advantages[indices]
        reference = None if self._reference_logprobs is None else self._reference_logprobs[indices]
        losses = compute_token_losses(logprobs, old_logprobs, advantages, reference, self._settings)
        if self._needs_importance_correction:
            sampled = self._sampled_logprobs[indices]
            losses = losses * compute_importance_weights(old_logprobs, sampled, self._settings)
        losses = torch.where(self._is_supervised[indices], -advantages * logprobs, losses)
        return losses.sum() / self._normalizer

    def reduce_metrics(
        self, local_loss: float, process_group: ProcessGroup, is_on_policy: bool
    ) -> LossMetrics:
        """Reduce over all ranks. `is_on_policy`: the current weights sampled this batch."""
        current, old = self._current_logprobs, self._old_logprobs
        token_metrics = {
            "entropy": self.entropies,
            "clip_fraction": compute_clip_mask(current, old, self._advantages, self._settings),
        }
        if self._reference_logprobs is not None:
            token_metrics["kl"] = estimate_kl(current, self._reference_logprobs)
        if self._needs_importance_correction:
            token_metrics["sampler_gap"] = (old - self._sampled_logprobs).abs()
        elif is_on_policy:
            token_metrics["sampler_gap"] = (current - self._sampled_logprobs).abs()
        mask = ~self._is_supervised
        local_sums = [values[mask].sum().item() for values in token_metrics.values()]
        rank_sums = process_group.gather((local_loss, mask.sum().item(), *local_sums))
        loss, token_count, *sums = map(sum, zip(*rank_sums, strict=True))
        if not token_count:
            return LossMetrics(loss)
        means = {name: total / token_count for name, total in zip(token_metrics, sums, strict=True)}
        return LossMetrics(loss, **means)

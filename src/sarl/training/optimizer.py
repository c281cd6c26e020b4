"""AdamW on fp32 master weights, for any compute dtype."""

import math
from functools import partial

import torch

from sarl.config.defaults import TEACHER_MOMENTUM
from sarl.config.settings import Settings
from sarl.model.policy import Policy, Weights

BETA_2 = 0.99


class Optimizer:
    def __init__(self, policy: Policy, settings: Settings) -> None:
        self._policy, self._settings, self._master_weights = policy, settings, policy.master_weights
        for name, master in policy.master_weights.items():
            hook = partial(_accumulate_master_gradient, policy, master)
            policy.trainable_parameters[name].register_post_accumulate_grad_hook(hook)
        self.update_count = 0
        """The number of updates that this object has applied."""
        self._adam = torch.optim.AdamW(
            policy.master_weights.values(), weight_decay=settings.weight_decay, fused=True
        )
        # Allocated now, so that a lack of memory shows at once and the heap is not fragmented.
        for master in policy.master_weights.values():
            master.grad = torch.zeros_like(master)
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self._adam.state[master] = {"step": master.new_zeros(()), **moments}

    def get_learning_rate(self, step: int) -> float:
        """Return a rate that depends on `step` alone, so a run can be extended after it ends."""
        settings, peak = self._settings, self._settings.teacher_learning_rate
        if step > settings.teacher_steps:
            peak, step = settings.learning_rate, step - settings.teacher_steps
        warmup = min(1.0, step / max(1, settings.warmup_steps))
        decay = 1 + step / settings.decay_steps if settings.decay_steps else 1.0
        return peak * warmup / decay

    @torch.no_grad()
    def update(self, step: int) -> float:
        """Apply the gradient if it is finite, zero it, and return its norm over all ranks."""
        master_weights = list(self._master_weights.values())
        gradients = [master.grad for master in master_weights if master.grad is not None]
        local_norm = torch.nn.utils.get_total_norm(gradients)
        rank_norms = self._policy.process_group.gather(local_norm.item())
        norm = local_norm.new_tensor(math.hypot(*rank_norms))
        if norm.isfinite():
            torch.nn.utils.clip_grads_with_norm_(master_weights, self._settings.max_grad_norm, norm)
            is_teacher_step = step <= self._settings.teacher_steps
            betas = TEACHER_MOMENTUM if is_teacher_step else self._settings.momentum, BETA_2
            self._adam.param_groups[0].update(lr=self.get_learning_rate(step), betas=betas)
            self._adam.step()
            self._policy.copy_master_weights_to_model()
            self.update_count += 1
        self._adam.zero_grad(set_to_none=False)
        return norm.item()

    def get_state(self) -> Weights:
        """Return Adam's state tensors, not copies, to save or to load into."""
        return {
            f"{name}:{key}": tensor if key == "step" else self._policy.to_dtensor(name, tensor)
            for name, master in self._master_weights.items()
            for key, tensor in self._adam.state[master].items()
        }


def _accumulate_master_gradient(
    policy: Policy, master: torch.Tensor, parameter: torch.Tensor
) -> None:
    """Add the parameter's gradient to its master's, so that micro-batches are summed in fp32."""
    assert parameter.grad is not None
    assert master.grad is not None
    master.grad.add_(policy.get_local_shard(parameter.grad))
    parameter.grad = None

"""The backend that samples from a policy in this process."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from sarl.agent.sampler import Job
from sarl.config.settings import Settings
from sarl.inference.local.engine_check import check_pipelined_engine
from sarl.inference.local.kv_cache import get_cache_capacity
from sarl.inference.local.scheduler import OnlineScheduler, get_engine_class, run_jobs
from sarl.model.device import get_free_bytes
from sarl.model.policy import Policy

# Enough for the prompt and some recent chats. More would make a server's memory look like a leak.
ONLINE_MAX_IDLE_TOKENS = 4096
# A long prompt is computed over several steps, so that other requests keep decoding.
ONLINE_PREFILL_CHUNK_TOKENS = 512


class LocalBackend:
    """A `TrainableBackend`. `policy` must be unsharded."""

    needs_importance_correction = False

    def __init__(self, policy: Policy, settings: Settings) -> None:
        self.policy, self.tokenizer, self._settings = policy, policy.tokenizer, settings
        self._select_capacity()  # A `cache_gb` that is too small is refused now.
        if policy.uses_triton:
            check_pipelined_engine(policy)

    def run_jobs[T](self, jobs: Sequence[Job[T]]) -> list[T]:
        return run_jobs(self.policy, self._select_capacity(), jobs)

    def create_online_scheduler(self) -> OnlineScheduler:
        """Return a scheduler for jobs that arrive over time. The weights must not change."""
        limits = ONLINE_MAX_IDLE_TOKENS, ONLINE_PREFILL_CHUNK_TOKENS
        return OnlineScheduler(
            partial(get_engine_class(self.policy), self.policy, self._select_capacity(), *limits)
        )

    def update_weights(self, policy: Policy) -> None:
        self.policy = policy.get_unsharded_policy()

    def training_session(
        self, weights_directory: Path, check_interrupt: Callable[..., None]
    ) -> AbstractContextManager[object]:
        return self.policy.interruptible(check_interrupt)

    def take_token_count(self) -> int:
        token_count, self.policy.tokens_computed = self.policy.tokens_computed, 0
        return token_count

    def _select_capacity(self) -> int:
        """Return the KV cache's size in tokens, for the memory that is free now."""
        policy, free_bytes = self.policy, get_free_bytes(self.policy.device)
        return get_cache_capacity(policy.config, policy.dtype, self._settings, free_bytes)

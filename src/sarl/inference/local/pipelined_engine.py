"""The GPU's engine. It queues a step before it reads the previous one, so the GPU does not wait."""

from typing import Any

import numpy as np
import torch

from sarl.inference.local.engine import Engine, RunningSequence
from sarl.inference.local.step_runner import MAX_SAMPLED_ROWS, StepRunner
from sarl.model.branches import Branch
from sarl.model.device import Download


class PipelinedEngine(Engine):
    """An `Engine` whose results come one step later.

    A stop string is found one step late too. That step's keys and values serve the episode's next
    request, and its sample is discarded.
    """

    max_running_requests = MAX_SAMPLED_ROWS

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # A graph's memory pool cannot use cached blocks, nor release them during a capture.
        torch.cuda.empty_cache()
        super().__init__(*arguments, **options)
        self._runner = StepRunner(self.policy, self.cache)
        self._in_flight: dict[RunningSequence, int] = {}
        """The sequences of the last step that was queued, and their rows in it."""
        self._download: Download | None = None

    def _advance(self) -> None:
        rows, download = self._in_flight, self._download
        pending = list(self._running.values())
        continuing = [s for s in pending if len(s.tokens) + 1 < s.request.max_tokens]
        # The token in flight is unknown, so its slot enters the trie only when it has been read.
        slots = self.cache.reserve_slots(len(continuing))
        paths = {
            s: np.concatenate([s.path, [slot]]) for s, slot in zip(continuing, slots, strict=True)
        }
        branches = [Branch([~rows[sequence]], path) for sequence, path in paths.items()]
        branches += self._schedule_prefill()
        sampled = paths | {s: s.path for s in self._running.values() if s not in rows}
        self._in_flight = {sequence: row for row, sequence in enumerate(sampled)}
        if branches or sampled:
            last_slots = [path[-1] for path in sampled.values()]
            self._download = self._runner.launch(branches, list(sampled), last_slots)
        if not (pending and download):
            return
        tokens, logprobs = download.wait_for_lists()
        for sequence in pending:
            sequence.tokens.append(token := tokens[rows[sequence]])
            sequence.logprobs.append(logprobs[rows[sequence]])
            if (path := paths.get(sequence)) is not None:
                path[-1] = self.cache.insert_slot(int(path[-2]), token, int(path[-1]))
                sequence.path = path

"""The batch representation of sampling and training: branches of a prefix tree of tokens.

A slot is an index into the keys and values: the KV cache, or the packed batch if there is none.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]


@dataclass(frozen=True)
class Branch:
    """Consecutive tokens to compute. `path` has the slots of their prefix, then their own."""

    tokens: Sequence[int]
    path: Slots

    @property
    def start(self) -> int:
        """The position of the first token."""
        return len(self.path) - len(self.tokens)

    def split_into_chunks(self, size: int) -> Iterator["Branch"]:
        """Split into consecutive branches of at most `size` tokens."""
        for offset in range(0, len(self.tokens), size):
            yield Branch(
                self.tokens[offset : offset + size], self.path[: self.start + offset + size]
            )


def flatten_branches(branches: Sequence[Branch]) -> Slots:
    """Return the token ids, positions and slots of `branches`, with shape [3, token_count]."""
    tokens = [token for branch in branches for token in branch.tokens]
    positions = [position for b in branches for position in range(b.start, len(b.path))]
    slots = np.concatenate([branch.path[branch.start :] for branch in branches])
    return np.array([tokens, positions, slots], np.int64)


def group_branches(branches: Sequence[Branch], size: int) -> Iterator[list[Branch]]:
    """Yield consecutive groups. Each ends with the branch that brings it to `size` tokens."""
    group: list[Branch] = []
    token_count = 0
    for branch in branches:
        group.append(branch)
        token_count += len(branch.tokens)
        if token_count >= size:
            yield group
            group, token_count = [], 0
    if group:
        yield group


def get_common_prefix_length(first: Slots, second: Slots) -> int:
    """Return the length of the common prefix of two 1-D arrays."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length

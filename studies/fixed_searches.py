"""A baseline that ignores the policy's choice to stop."""

import sarl


class FixedSearchRollout(sarl.Rollout):
    def get_legal_actions(self, reflection: str) -> tuple[str, ...]:
        return ("search",) if self.can_search and self.remaining_turns > 1 else ("answer",)


class FixedSearches(sarl.Method):
    """Searches `max_searches` times, whatever the policy would choose."""

    rollout_class = FixedSearchRollout

"""The request queue that the engines share."""

from sarl.agent.sampler import SamplingRequest
from sarl.inference.local.engine_protocol import StepResults
from sarl.inference.local.sampling import validate_request
from sarl.model.policy import Policy
from sarl.utils.errors import SarlError


class BaseEngine:
    """A valid request waits to be scheduled. An invalid one fails alone, at the next step."""

    def __init__(self, policy: Policy, capacity: int) -> None:
        self.policy, self._capacity = policy, capacity
        self._waiting: dict[int, SamplingRequest] = {}
        self._rejected: StepResults = {}

    def add_request(self, episode_id: int, request: SamplingRequest) -> None:
        try:
            validate_request(request, self.policy.config.vocab_size, self._capacity)
        except SarlError as error:
            self._rejected[episode_id] = error
        else:
            self._waiting[episode_id] = request

    def release(self, episode_id: int) -> None:
        self._waiting.pop(episode_id, None)
        self._rejected.pop(episode_id, None)

    def _take_rejected(self) -> StepResults:
        rejected, self._rejected = self._rejected, {}
        return rejected

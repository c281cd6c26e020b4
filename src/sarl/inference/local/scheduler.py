"""Drive an engine for many concurrent episodes: deterministically in batch, or online."""

import asyncio
import itertools
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from sarl.agent.sampler import Completion, Job, SamplingRequest
from sarl.inference.local.engine import Engine
from sarl.inference.local.engine_protocol import EngineProtocol, StepResults
from sarl.inference.local.general_engine import GeneralEngine
from sarl.inference.local.pipelined_engine import PipelinedEngine
from sarl.model.policy import Policy

MAX_CONCURRENT_EPISODES = 128
Requests = dict[int, SamplingRequest]


def get_engine_class(policy: Policy) -> type[Engine | GeneralEngine]:
    if policy.uses_triton:
        return PipelinedEngine
    return Engine if policy.path.packed else GeneralEngine


def run_jobs[T](policy: Policy, capacity: int, jobs: Sequence[Job[T]]) -> list[T]:
    """Return each job's result, in order. The KV cache of `capacity` tokens ends with the call."""
    scheduler_class = OverlappingScheduler if policy.uses_triton else BatchScheduler
    return run_sync(scheduler_class(partial(get_engine_class(policy), policy, capacity)).run(jobs))


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, but also inside a running event loop, such as a notebook's."""
    if asyncio._get_running_loop() is None:
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(asyncio.run, coroutine).result()


@dataclass(frozen=True)
class EpisodeSampler:
    """A `Sampler` that passes each request to `submit` with its episode's id."""

    submit: Callable[[int, SamplingRequest], Awaitable[Completion]]
    episode_id: int

    async def sample(self, request: SamplingRequest) -> Completion:
        return await self.submit(self.episode_id, request)


class Scheduler(ABC):
    """The engine loop. A subclass decides when a step starts and what a failure affects."""

    def __init__(self, create_engine: Callable[[], EngineProtocol]) -> None:
        self._create_engine, self._episode_ids = create_engine, itertools.count()
        self._queued: deque[tuple[int, asyncio.Task[Any], asyncio.Event]] = deque()
        self._running: dict[int, asyncio.Task[Any]] = {}
        self._open_requests: dict[int, tuple[SamplingRequest, asyncio.Future[Completion]]] = {}
        self._new_requests: Requests = {}
        self._state_changed = asyncio.Event()

    @cached_property
    def engine(self) -> EngineProtocol:
        return self._create_engine()

    def _is_ready(self) -> bool:
        """Return whether the next step can start. By default it waits for no search."""
        tasks = self._running.values()
        return bool(self._open_requests) or self._can_admit() or any(t.done() for t in tasks)

    @abstractmethod
    async def _step(self, finished: dict[int, asyncio.Task[Any]], new: Requests) -> StepResults:
        """Call `_step_engine` for the `finished` episodes and the `new` requests."""

    def _enqueue[T](self, job: Job[T]) -> asyncio.Task[T]:
        episode_id, admitted = next(self._episode_ids), asyncio.Event()

        async def run_when_admitted() -> T:
            await admitted.wait()
            return await job(EpisodeSampler(self._sample, episode_id))

        task = asyncio.create_task(run_when_admitted())
        task.add_done_callback(self._on_task_done)
        self._queued.append((episode_id, task, admitted))
        self._state_changed.set()
        return task

    async def _run_until_idle(self) -> None:
        while self._queued or self._running:
            while self._can_admit():
                episode_id, task, admitted = self._queued.popleft()
                self._running[episode_id] = task
                admitted.set()
            while not self._is_ready():
                self._state_changed.clear()
                await self._state_changed.wait()
            finished = {id_: task for id_, task in self._running.items() if task.done()}
            for episode_id in finished:
                del self._running[episode_id]
                self._open_requests.pop(episode_id, None)
                self._new_requests.pop(episode_id, None)
            new_requests, self._new_requests = self._new_requests, {}
            for episode_id, result in (await self._step(finished, new_requests)).items():
                _, future = self._open_requests.pop(episode_id)
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
            # Lets these episodes submit requests for the next step, and Ctrl-C cancel this task.
            await asyncio.sleep(0)

    def _step_engine(self, finished_ids: Sequence[int], new_requests: Requests) -> StepResults:
        for episode_id in finished_ids:
            self.engine.release(episode_id)
        for episode_id, request in new_requests.items():
            self.engine.add_request(episode_id, request)
        return self.engine.step()

    def _can_admit(self) -> bool:
        return bool(self._queued) and len(self._running) < MAX_CONCURRENT_EPISODES

    async def _sample(self, episode_id: int, request: SamplingRequest) -> Completion:
        future = asyncio.Future[Completion]()
        self._open_requests[episode_id], self._new_requests[episode_id] = (request, future), request
        self._state_changed.set()
        return await future

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # Marks it as retrieved: a batch raises only its first exception.
        self._state_changed.set()


class BatchScheduler(Scheduler):
    """Steps only when every running episode waits for a completion.

    A slow search delays a step but never changes its batch, so a run repeats bit for bit.
    """

    async def run[T](self, jobs: Sequence[Job[T]]) -> list[T]:
        """Return each job's result, in order, or raise the first exception."""
        tasks = [self._enqueue(job) for job in jobs]
        try:
            await self._run_until_idle()
        finally:
            vars(self).pop("engine", None)  # An episode's sampler may outlive the batch.
        return [task.result() for task in tasks]

    def _is_ready(self) -> bool:
        return all(id_ in self._open_requests or task.done() for id_, task in self._running.items())

    async def _step(self, finished: dict[int, asyncio.Task[Any]], new: Requests) -> StepResults:
        for task in finished.values():
            task.result()
        return self._step_engine(list(finished), new)


class OverlappingScheduler(BatchScheduler):
    """Steps while other episodes search, so its batches depend on timing."""

    _is_ready = Scheduler._is_ready


class OnlineScheduler(Scheduler):
    """Waits for no search, and steps in a worker thread so that the event loop stays free.

    Batches depend on timing. A failure affects only the job that caused it.
    """

    def __init__(self, create_engine: Callable[[], EngineProtocol]) -> None:
        super().__init__(create_engine)
        self.engine = create_engine()  # Now, so that a lack of memory shows at startup.
        self._executor = ThreadPoolExecutor(1)
        self._engine_loop: asyncio.Task[None] | None = None

    def submit[T](self, job: Job[T]) -> asyncio.Task[T]:
        """Return the job's task. Cancelling it aborts its request and unpins its KV cache."""
        task = self._enqueue(job)
        if self._engine_loop is None or self._engine_loop.done():
            self._engine_loop = asyncio.create_task(self._run_until_idle())
        return task

    async def _step(self, finished: dict[int, asyncio.Task[Any]], new: Requests) -> StepResults:
        run_in_thread = partial(asyncio.get_running_loop().run_in_executor, self._executor)
        in_flight = {id_: request for id_, (request, _) in self._open_requests.items()}
        try:
            return await run_in_thread(self._step_engine, list(finished), new)
        except Exception as error:
            self._discard_engine(error)
        return await run_in_thread(self._retry_by_bisection, in_flight)

    def _retry_by_bisection(self, requests: Requests) -> StepResults:
        """Complete `requests` from their start. Only those that fail alone get an exception."""
        try:
            results = self._step_engine([], requests)
            while len(results) < len(requests):
                results |= self.engine.step()
        except Exception as error:
            self._discard_engine(error)
            if len(requests) <= 1:
                return dict.fromkeys(requests, error)
        else:
            return results
        items = list(requests.items())
        first_results = self._retry_by_bisection(dict(items[::2]))
        return first_results | self._retry_by_bisection(dict(items[1::2]))

    def _discard_engine(self, error: Exception) -> None:
        """A failed step leaves the KV cache half written. Free it before another is allocated."""
        traceback.clear_frames(error.__traceback__)
        vars(self).pop("engine", None)

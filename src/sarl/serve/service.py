"""Answer chats as they arrive, for the HTTP server and for MCP."""

import asyncio
import secrets
import traceback
from collections.abc import Callable

from starlette.exceptions import HTTPException

from sarl.agent.episode import Episode, Turn
from sarl.agent.loop import Rollout
from sarl.agent.sampler import Sampler
from sarl.api.agent import Agent, run_episode
from sarl.inference.local.backend import LocalBackend
from sarl.inference.openai import OpenAIBackend
from sarl.retrieval.follower import IndexFollower
from sarl.serve.answer_stream import AnswerStreamingSampler
from sarl.serve.chat_request import ChatRequest
from sarl.serve.chat_response import count_usage
from sarl.serve.errors import ApiError, to_http_error
from sarl.serve.monitoring import LogEntry, Monitor

MAX_OPEN_REQUESTS = 256
# A search that has returned, or a prefix of the answer.
type Progress = Turn | str


class AgentService:
    """Runs the episodes of `agent`, whose model is in this process or at an endpoint."""

    def __init__(self, agent: Agent, monitor: Monitor) -> None:
        assert isinstance(agent.backend, LocalBackend | OpenAIBackend)
        self.agent, self.monitor = agent, monitor
        self.scheduler = agent.backend.create_online_scheduler()
        self.index = IndexFollower(agent.retriever)
        self.open_requests: set[asyncio.Task[Episode]] = set()
        gauge = monitor.create_gauge("open_requests", "Chats that are queued or running")
        gauge.set_function(lambda: len(self.open_requests))
        self._answers = monitor.create_counter("answers", "Finished chats", "outcome")
        self._searches = monitor.create_counter("searches", "Searches in finished chats")
        self._tokens = monitor.create_counter("tokens", "Tokens in finished chats", "type")

    def submit(
        self,
        chat: ChatRequest,
        log_entry: LogEntry,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> asyncio.Task[Episode]:
        """Start the episode of `chat`. This and its task raise only `HTTPException`."""
        question = chat.build_question()
        if len(self.open_requests) >= MAX_OPEN_REQUESTS:
            raise HTTPException(429, f"{MAX_OPEN_REQUESTS} requests are open", {"Retry-After": "1"})
        if self.monitor.log_text:
            log_entry["question"] = question
        seed = secrets.randbits(56) if chat.seed is None else chat.seed

        async def run_chat(sampler: Sampler) -> Episode:
            rollout = self.agent.create_rollout(question, sampler, chat.temperature or 0.0, seed)
            if on_progress:
                rollout.on_search = rollout.on_answer = on_progress
                if self.agent.method.returns_first_answer:
                    rollout.main.sampler = AnswerStreamingSampler(sampler, rollout)
            return await self._run_rollout(rollout, log_entry)

        task = self.scheduler.submit(run_chat)
        self.open_requests.add(task)
        task.add_done_callback(self.open_requests.discard)
        return task

    async def _run_rollout(self, rollout: Rollout, log_entry: LogEntry) -> Episode:
        episode = rollout.episode

        def log_failure(cause: str) -> None:
            texts = [episode.question, *(turn.text for turn in episode.turns)]
            self.monitor.log_failure(log_entry, cause, texts)

        try:
            rollout.retriever = await asyncio.to_thread(self.index.get_current)
            await run_episode(self.agent.method.infer, rollout)
        except Exception as error:
            log_failure(traceback.format_exc())
            raise to_http_error(error) from None
        if episode.error:
            log_failure(episode.error)  # It may contain an address, so no client gets it.
            raise ApiError(502, "the retriever or the endpoint failed; the log has the cause")
        if episode.ending == "context" and not episode.turns:
            message = "the chat does not fit the model's context"
            raise ApiError(400, message, "messages", "context_length_exceeded")
        self._record_episode(episode, log_entry)
        return episode

    def _record_episode(self, episode: Episode, log_entry: LogEntry) -> None:
        outcome = "answered" if episode.finish_reason == "stop" else "incomplete"
        outcome, usage = "abstained" if episode.abstained else outcome, count_usage(episode)
        self._answers.labels(outcome).inc()
        self._searches.inc(len(episode.searches))
        for token_type in ("prompt", "completion"):
            self._tokens.labels(token_type).inc(usage[f"{token_type}_tokens"])
        log_entry.update(
            outcome=outcome, confidence=episode.confidence, searches=len(episode.searches), **usage
        )
        if self.monitor.log_text:
            log_entry.update(queries=[t.text for t in episode.searches], answer=episode.answer)

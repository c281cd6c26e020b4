"""A backend for OpenAI-compatible chat endpoints. It returns only text, so it is not trainable."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from sarl.agent.sampler import Completion, FinishReason, Job, Sampler, SamplingRequest
from sarl.inference.chat_client import ChatClient
from sarl.inference.chat_reply import (
    ChatReply,
    format_thinking,
    restore_closing_tag,
    split_thinking,
    truncate_at_closing_tag,
)
from sarl.inference.endpoint_tokenizer import EndpointTokenizer
from sarl.inference.http import build_client_options, gather_with_concurrency, require_plain_url
from sarl.inference.local.scheduler import MAX_CONCURRENT_EPISODES, run_sync
from sarl.utils.errors import RemoteCallError

if TYPE_CHECKING:
    from openai import AsyncOpenAI

MAX_CONCURRENCY, RETRIES, TIMEOUT_SECONDS = 16, 3, 600
# Multiples of a request's `max_tokens`: for a model that reasons, and to find out if it does.
REASONING_BUDGET_FACTOR, PROBE_BUDGET_FACTOR = 32, 8


class OpenAIBackend:
    """Samples `model` at `url`, with the API key in the environment variable `key_variable`."""

    def __init__(self, url: str, model: str, key_variable: str) -> None:
        require_plain_url(url, key_variable)
        self.url, self.model, self.key_variable = url, model, key_variable
        self.tokenizer = EndpointTokenizer()
        self.unsupported_parameters: set[str] = set()
        self.has_native_reasoning: bool | None = None
        """None until a reply shows it. See `ChatReply.has_native_reasoning`."""
        self.lacks_opening_tag: bool | None = None
        """None until a whole reply shows it. See `ChatReply.lacks_opening_tag`."""

    def run_jobs[T](self, jobs: Sequence[Job[T]]) -> list[T]:
        """Run the jobs concurrently and return their results in order."""
        return run_sync(self._run_jobs(jobs))

    def create_online_scheduler(self) -> "EndpointScheduler":
        """Return a scheduler for jobs that arrive over time, in one event loop."""
        return EndpointScheduler(_ChatSampler(self, self._create_client()))

    async def _run_jobs[T](self, jobs: Sequence[Job[T]]) -> list[T]:
        async with self._create_client() as client:
            sampler = _ChatSampler(self, client)
            return await gather_with_concurrency(jobs, lambda _: sampler, MAX_CONCURRENCY)

    def _create_client(self) -> "AsyncOpenAI":
        from openai import AsyncOpenAI

        options = build_client_options(
            self.url, self.key_variable, RETRIES, TIMEOUT_SECONDS, is_async=True
        )
        return AsyncOpenAI(**options)


class EndpointScheduler:
    """Runs up to `MAX_CONCURRENT_EPISODES` jobs on one client. The server does the batching."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._semaphore = sampler, asyncio.Semaphore(MAX_CONCURRENT_EPISODES)

    def submit[T](self, job: Job[T]) -> asyncio.Task[T]:
        """Return the job's task. Cancelling it closes its connection to the server."""
        return asyncio.create_task(self._run_job(job))

    async def _run_job[T](self, job: Job[T]) -> T:
        async with self._semaphore:
            return await job(self._sampler)


class _ChatSampler:
    def __init__(self, backend: OpenAIBackend, client: "AsyncOpenAI") -> None:
        self._backend, self._probe_lock = backend, asyncio.Lock()
        self._client = ChatClient(
            client, backend.url, backend.key_variable, backend.unsupported_parameters
        )

    async def sample(self, request: SamplingRequest) -> Completion:
        tokenizer = self._backend.tokenizer
        replies: list[ChatReply] = []
        reply = await self._request_final_reply(request, replies)
        if reply.error:
            raise RemoteCallError(f"{self._backend.url} {reply.error}")
        text = truncate_at_closing_tag(reply.text, request.stop)
        is_truncated = reply.is_truncated and text is None
        if text is None:
            text = reply.text if is_truncated else restore_closing_tag(reply.text, request.stop)
        # Reasoning enters the transcript only if the system prompt asks for it.
        if "<think>" in tokenizer.decode_request(request.tokens)["messages"][0]["content"]:
            text = format_thinking(tokenizer.trim(reply.thinking, request.max_tokens)) + text
        usages = [reply.usage for reply in replies if reply.usage]
        usage = (sum(u[0] for u in usages), sum(u[1] for u in usages)) if usages else None
        finish_reason: FinishReason = "length" if is_truncated else "stop"
        tokens = tokenizer.encode_text(text)
        if reply.tool_call:
            tokens += tokenizer.encode_call(reply.tool_call)
        return Completion(tokens, [], finish_reason, usage)

    async def _request_final_reply(
        self, request: SamplingRequest, replies: list[ChatReply]
    ) -> ChatReply:
        """Repeat `request` while a stop string or the token limit interrupts the reasoning.

        Every reply received is appended to `replies`.
        """
        backend = self._backend
        factor = REASONING_BUDGET_FACTOR if backend.has_native_reasoning else 1
        # Servers apply stop strings inside reasoning too. Without an opening `<think>` that cannot
        # be detected afterwards, so they are sent only to a model known not to reason natively.
        send_stop = backend.has_native_reasoning is False
        while True:
            replies.append(reply := await self._request_reply(request, factor, send_stop))
            if not reply.is_truncated:
                if reply.tool_call or not (
                    send_stop and reply.has_reasoning and not reply.text.strip()
                ):
                    return reply
                send_stop = False
                continue
            if reply.has_reasoning:
                is_interrupted = truncate_at_closing_tag(reply.text, request.stop) is None
            else:
                is_interrupted = await self._detect_native_reasoning(request, replies)
            if not is_interrupted:
                return reply
            if factor == REASONING_BUDGET_FACTOR:
                raise RemoteCallError(
                    f"{backend.url}: {backend.model} spent its limit of "
                    f"{factor * request.max_tokens} tokens on reasoning; raise turn_tokens (the "
                    f"limit is {factor} times that), or lower the server's reasoning effort"
                )
            factor, send_stop = REASONING_BUDGET_FACTOR, False

    async def _detect_native_reasoning(
        self, request: SamplingRequest, replies: list[ChatReply]
    ) -> bool:
        """Truncated reasoning with no opening tag looks like text. One longer reply decides."""
        async with self._probe_lock:
            if self._backend.has_native_reasoning is None:
                replies.append(await self._request_reply(request, PROBE_BUDGET_FACTOR, False))
                self._backend.has_native_reasoning = bool(self._backend.has_native_reasoning)
        return self._backend.has_native_reasoning

    async def _request_reply(
        self, request: SamplingRequest, budget_factor: int, send_stop: bool
    ) -> ChatReply:
        backend = self._backend
        body = {"model": backend.model} | backend.tokenizer.decode_request(request.tokens)
        parameters = {
            "max_tokens": request.max_tokens * budget_factor,
            "temperature": request.temperature,
            "seed": request.seed % 2**31,
        } | ({"stop": list(request.stop)} if send_stop and request.stop else {})
        on_content = request.on_tokens and partial(self._report_content, request.on_tokens)
        reply = await self._client.request_reply(body, parameters, on_content)
        if reply.lacks_opening_tag or not (reply.is_truncated or reply.error):
            backend.lacks_opening_tag = backend.lacks_opening_tag or reply.lacks_opening_tag
        if reply.has_native_reasoning:
            backend.has_native_reasoning = True
        elif backend.has_native_reasoning is None and not (reply.is_truncated or reply.error):
            backend.has_native_reasoning = False
        return reply

    def _report_content(self, on_tokens: Callable[[list[int]], None], content: str) -> None:
        """Pass on the text outside the reasoning, unless all of `content` may be reasoning."""
        if self._backend.lacks_opening_tag is False or "</think>" in content:
            on_tokens(self._backend.tokenizer.encode_text(split_thinking(content)[0]))

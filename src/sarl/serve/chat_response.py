"""An episode as a response of OpenAI's chat completions API, whole or in chunks."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict

from sarl.agent.episode import Episode, Turn
from sarl.evaluation.records import Record, count_tokens
from sarl.serve.errors import ApiError


class ResponseBuilder:
    """Builds the JSON objects of one response. They share one id."""

    def __init__(
        self, model_name: str, stop_strings: Sequence[str] = (), includes_usage: bool = False
    ) -> None:
        response_id = f"chatcmpl-{uuid.uuid4().hex}"
        self._common_fields = {"id": response_id, "created": int(time.time()), "model": model_name}
        self._stop_strings, self._includes_usage = stop_strings, includes_usage
        self._streamed_text = ""

    def build_completion(self, episode: Episode) -> Record:
        content, finish_reason, extra_fields = self._format_answer(episode)
        message = {"role": "assistant", "content": content}
        return self._common_fields | {
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
            "usage": count_usage(episode),
            "searches": [_format_search(turn) for turn in episode.searches],
            **extra_fields,
        }

    def build_first_chunk(self) -> Record:
        return self._build_chunk({"role": "assistant", "content": ""})

    def build_progress_chunk(self, progress: Turn | str) -> Record | None:
        """Return the chunk for a search or an answer's prefix, or None if it adds no text."""
        if isinstance(progress, Turn):
            return self._build_chunk({}) | {"searches": [_format_search(progress)]}
        # The last characters may be the start of a stop string.
        withheld_count = max(map(len, self._stop_strings), default=1) - 1
        text = self._truncate_at_stop(progress)[: max(0, len(progress) - withheld_count)]
        if text == self._streamed_text or not text.startswith(self._streamed_text):
            return None
        return self._build_text_chunk(text)

    def build_final_chunks(self, episode: Episode) -> list[Record]:
        """Complete the streamed text, or raise `ApiError` if the answer does not start with it."""
        content, finish_reason, extra_fields = self._format_answer(episode)
        if not content.startswith(self._streamed_text):
            message = "the model abandoned the answer that it had started; discard that text"
            raise ApiError(500, message, code="answer_abandoned")
        chunks = [
            self._build_text_chunk(content) | extra_fields,
            self._build_chunk({}, finish_reason),
        ]
        if self._includes_usage:
            chunks.append(self._build_chunk({}) | {"choices": [], "usage": count_usage(episode)})
        return chunks

    def _build_text_chunk(self, text: str) -> Record:
        delta, self._streamed_text = text.removeprefix(self._streamed_text), text
        return self._build_chunk({"content": delta})

    def _build_chunk(self, delta: Record, finish_reason: str | None = None) -> Record:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._common_fields | {"object": "chat.completion.chunk", "choices": [choice]}

    def _truncate_at_stop(self, text: str) -> str:
        return text[: min((text.index(s) for s in self._stop_strings if s in text), default=None)]

    def _format_answer(self, episode: Episode) -> tuple[str, str, Record]:
        """Return the content, the finish reason, and the fields that extend OpenAI's format."""
        fields = episode.dump_response()
        answer = fields.pop("answer")
        if (content := self._truncate_at_stop(answer)) != answer:
            return content, "stop", fields | {"citations": []}
        return answer, episode.finish_reason, fields


def count_usage(episode: Episode) -> Record:
    counts = count_tokens(episode)
    total, sampled = counts["tokens"], counts["sampled_tokens"]
    return {"prompt_tokens": total - sampled, "completion_tokens": sampled, "total_tokens": total}


def _format_search(turn: Turn) -> Record:
    return {"query": turn.text, "passages": [asdict(passage) for passage in turn.passages]}

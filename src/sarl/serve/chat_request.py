"""The request body of OpenAI's chat completions API, and its conversion to a question.

Every list is `fail_fast`: a body of invalid items would otherwise build one error for each item,
on the event loop.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from sarl.data.types import MAX_QUESTION_CHARACTERS, append_history
from sarl.serve.errors import ApiError

MODEL_ALIAS = "run"
MAX_MESSAGES, MAX_STOP_STRINGS = 4096, 16
# Fields that the agent cannot honour, each with the non-empty values that request nothing.
UNSUPPORTED_FIELDS: dict[str, list[Any]] = {
    "tools": [],
    "tool_choice": ["none", "auto"],
    "functions": [],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "audio": [],
    "logprobs": [],
    "top_logprobs": [],
    "logit_bias": [],
    # vLLM's structured outputs.
    "structured_outputs": [],
    "guided_json": [],
    "guided_choice": [],
    "guided_regex": [],
    "guided_grammar": [],
}


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[_TextPart], Field(fail_fast=True)] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content).strip()
        return (self.content or "").strip()


class _StreamOptions(BaseModel):
    include_usage: bool | None = False


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    stream: bool | None = False
    stream_options: _StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)] | None = (
        None
    )
    n: Literal[1] | None = None

    @property
    def stop_strings(self) -> list[str]:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [string for string in strings if string]

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def check_supported(self, model_name: str) -> None:
        """Raise `ApiError` for another model than `model_name`, or for an unsupported field."""
        check_model_name(self.model or model_name, model_name)
        extra_fields = self.model_extra or {}
        for name, neutral_values in UNSUPPORTED_FIELDS.items():
            if (value := extra_fields.get(name)) and value not in neutral_values:
                message = f"{name} is not supported: the agent replies in plain text only"
                raise ApiError(400, message, name, "unsupported_parameter")

    def build_question(self) -> str:
        """Return the last message with its history, without system and developer messages."""
        *earlier, last = self.messages
        if last.role != "user" or not last.text:
            raise ApiError(400, "the last message must be the user's question", "messages")
        history = [(m.role, m.text) for m in earlier if m.role in ("user", "assistant") and m.text]
        question = append_history(history, last.text)
        if len(question) > MAX_QUESTION_CHARACTERS:
            message = (
                f"the chat has {len(question)} characters, over the limit of "
                f"{MAX_QUESTION_CHARACTERS}"
            )
            raise ApiError(400, message, "messages", "context_length_exceeded")
        return question


def check_model_name(requested_name: str, model_name: str) -> None:
    if requested_name not in (model_name, MODEL_ALIAS):
        message = f"model {requested_name[:100]!r} does not exist; this server has {model_name!r}"
        raise ApiError(404, message, "model", "model_not_found")

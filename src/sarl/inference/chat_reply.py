"""Parse a chat completion, and separate the model's reasoning from the text that it commits to."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sarl.agent import protocol

_THINK_TAG = re.compile(r"(</?think>)")


@dataclass(frozen=True)
class ChatReply:
    text: str
    """The content outside `<think>` blocks. Only this is parsed for actions and fields."""
    thinking: str
    """The content inside `<think>` blocks."""
    has_native_reasoning: bool
    """The model reasons without an opening `<think>` in the content: the server returns the
    reasoning in another field or hides it, or the chat template has opened the tag."""
    lacks_opening_tag: bool
    """The content starts inside a `<think>` block that the chat template opened."""
    is_truncated: bool
    usage: tuple[int, int] | None
    """Prompt and completion tokens, as billed."""
    error: str
    """Why the reply cannot be scored, or an empty string."""
    tool_call: dict[str, Any] | None
    """The `name` and `arguments` of its first tool call."""

    @property
    def has_reasoning(self) -> bool:
        return self.has_native_reasoning or bool(self.thinking)


def parse_chat_reply(body: Any, has_tools: bool) -> ChatReply:
    """Parse a response body. Raises `AttributeError`, `LookupError` or `TypeError` if malformed."""
    choice, usage = body["choices"][0], body.get("usage") or {}
    message, finish_reason = choice["message"], choice.get("finish_reason")
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    text, thinking, lacks_opening_tag = split_thinking(content)
    is_truncated, is_empty = finish_reason == "length", not content.strip()
    has_native_reasoning = bool(
        lacks_opening_tag
        or message.get("reasoning_content")
        or message.get("reasoning")
        or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        or (is_truncated and is_empty)
    )
    tool_call = None
    if has_tools and message.get("tool_calls"):
        tool_call, error = _parse_tool_call(message["tool_calls"][0]["function"]), ""
    elif message.get("tool_calls") or message.get("function_call"):
        error = "replied with tool_calls instead of text; use --format tools"
    elif message.get("refusal") or finish_reason == "content_filter":
        error = f"refused the request (finish_reason={finish_reason!r})"
    elif is_empty:
        state = "null" if message.get("content") is None else "empty"
        error = f"replied with {state} content (finish_reason={finish_reason!r})"
    else:
        error = ""
    counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
    billed = None if None in counts else (int(counts[0] or 0), int(counts[1] or 0))
    reasoning = thinking, has_native_reasoning, lacks_opening_tag
    return ChatReply(text, *reasoning, is_truncated, billed, error, tool_call)


def _parse_tool_call(function: dict[str, Any]) -> dict[str, Any]:
    """Arguments that are not JSON are the model's error, and count as no arguments."""
    arguments = function.get("arguments")
    with suppress(ValueError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {"name": function["name"], "arguments": arguments if isinstance(arguments, dict) else {}}


def split_thinking(content: str) -> tuple[str, str, bool]:
    """Return the text outside `<think>`, the text inside, and whether an opening tag is missing.

    An unclosed block extends to the end. An unmatched `</think>` closes a block that began with
    the reply. A block after an `<information>` that the model wrote itself is discarded.
    """
    outside: list[str] = []
    inside: list[str] = []
    is_inside = lacks_opening_tag = False
    for part in _THINK_TAG.split(content):
        if part == "</think>" and not is_inside:
            inside, outside, lacks_opening_tag = inside + outside, [], True
        elif part in ("<think>", "</think>"):
            is_inside = part == "<think>"
            if (
                is_inside
                and outside
                and "<information>" in outside[-1]
                and content.lstrip()[0] == "<"
            ):
                break
        else:
            (inside if is_inside else outside).append(part)
    return "".join(outside), "".join(inside), lacks_opening_tag


def format_thinking(thinking: str) -> str:
    """Return a `<think>` block in which no tag can be parsed as an action or a field."""
    return f"<think>{protocol.escape_tags(thinking)}</think>" if thinking else ""


def truncate_at_closing_tag(text: str, closing_tags: tuple[str, ...]) -> str | None:
    """Return `text` through its first closing tag, or None if it has none."""
    ends = [text.index(tag) + len(tag) for tag in closing_tags if tag in text]
    return text[: min(ends)] if ends else None


def restore_closing_tag(text: str, closing_tags: tuple[str, ...]) -> str:
    """Close the last opened tag, since most servers omit the stop string that ended a reply."""
    opened = ((text.rfind(tag.replace("/", "")), tag) for tag in closing_tags)
    index, tag = max(opened, default=(-1, ""))
    return text + tag if index >= 0 else text

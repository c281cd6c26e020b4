"""Assemble a streamed chat completion into the body of a whole one."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal")


async def read_chat_stream(stream: Any, on_content: Callable[[str], None]) -> Any:
    """Consume an `openai.AsyncStream`, and call `on_content` with the content so far.

    Raises `ValueError` if the stream ends before a chunk with a `finish_reason`.
    """
    async with stream:
        if "json" in stream.response.headers.get("content-type", ""):  # `stream` was ignored
            return json.loads(await stream.response.aread())
        message: dict[str, Any] = dict.fromkeys(_TEXT_FIELDS, "")
        functions = defaultdict[int, dict[str, str]](lambda: {"name": "", "arguments": ""})
        finish_reason = usage = None
        async for chunk in stream:
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {}
                finish_reason = choice.get("finish_reason") or finish_reason
                for name in _TEXT_FIELDS:
                    message[name] += delta.get(name) or ""
                for call in delta.get("tool_calls") or ():
                    function = functions[call.get("index", 0)]
                    for name in function:
                        function[name] += (call.get("function") or {}).get(name) or ""
                if delta.get("content"):
                    on_content(message["content"])
    if finish_reason is None:
        raise ValueError("the stream ended without a finish_reason")
    message["tool_calls"] = [{"function": function} for function in functions.values()]
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}

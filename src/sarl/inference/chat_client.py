"""Calls to `/chat/completions` that adapt to the parameters that a server accepts."""

import re
from collections.abc import Callable
from typing import Any

from sarl.agent.transcript import ContextOverflowError
from sarl.inference.chat_reply import ChatReply, parse_chat_reply
from sarl.inference.chat_stream import read_chat_stream
from sarl.inference.http import format_error
from sarl.utils.errors import RemoteCallError, SarlError
from sarl.utils.logging import logger

_RENAMES = {"max_tokens": "max_completion_tokens"}
# Such an error is about this request's length, not about support for the parameter.
_LENGTH_ERROR = re.compile(r"too large|context|exceed", re.IGNORECASE)
_CONTEXT_ERROR = re.compile(r"context[ _](length|window|size)", re.IGNORECASE)


class ChatClient:
    """Wraps an `openai.AsyncOpenAI`. `unsupported` is the backend's set of rejected parameters."""

    def __init__(self, client: Any, url: str, key_variable: str, unsupported: set[str]) -> None:
        self._client, self._url, self._key_variable = client, url, key_variable
        self._unsupported = unsupported

    async def request_reply(
        self,
        body: dict[str, Any],
        parameters: dict[str, Any],
        on_content: Callable[[str], None] | None = None,
    ) -> ChatReply:
        """Post `body` with those of the sampling `parameters` that the server accepts.

        With `on_content`, the reply is streamed, and that is called with the content so far.
        Raises `RemoteCallError` if this call failed, `SarlError` if every call would, and
        `ContextOverflowError` if the messages exceed the server's context.
        """
        import openai

        if on_content:
            parameters = parameters | {"stream": True, "stream_options": {"include_usage": True}}
        try:
            response = await self._post(body, parameters)
            if on_content and isinstance(response, openai.AsyncStream):
                response = await read_chat_stream(response, on_content)
            return parse_chat_reply(response, has_tools="tools" in body)
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise SarlError(f"{self._url} rejected the API key; set {self._key_variable}") from None
        except (openai.APIError, ValueError) as error:
            cause = f"{self._url}: {format_error(error, self._client.api_key)}"
            if isinstance(error, openai.BadRequestError) and _CONTEXT_ERROR.search(str(error)):
                raise ContextOverflowError from None
            is_fatal = isinstance(error, openai.NotFoundError)
            raise (SarlError if is_fatal else RemoteCallError)(cause) from None
        except (AttributeError, LookupError, TypeError):
            raise RemoteCallError(f"{self._url} did not reply with a chat completion") from None

    async def _post(self, body: dict[str, Any], parameters: dict[str, Any]) -> Any:
        """Retry without each parameter that an error names. Remember those if that succeeds."""
        import openai

        rejected, unsupported = set(self._unsupported), []
        while True:
            sent = _remove_parameters(parameters, rejected)
            try:
                response = await self._client.post(
                    "/chat/completions",
                    cast_to=object,
                    body=body | sent,
                    stream="stream" in sent,
                    stream_cls=openai.AsyncStream[object],
                )
                break
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                name = _find_rejected_parameter(f"{error.param or ''} {error}", sent)
                if name is None:
                    raise
                rejected.add(name)
                if not _LENGTH_ERROR.search(str(error)):
                    unsupported.append(name)
        for name in unsupported:
            if name not in self._unsupported:
                self._unsupported.add(name)
                action = f"sending {_RENAMES[name]} instead" if name in _RENAMES else "omitting it"
                logger.warning(f"{self._url} rejects the parameter {name}; {action}")
        return response


def _remove_parameters(parameters: dict[str, Any], rejected: set[str]) -> dict[str, Any]:
    """Rename the `rejected` parameters that have a newer name, and remove the others."""
    renamed = {
        _RENAMES.get(name, name) if name in rejected else name: value
        for name, value in parameters.items()
    }
    return {name: value for name, value in renamed.items() if name not in rejected}


def _find_rejected_parameter(message: str, sent: dict[str, Any]) -> str | None:
    """Return the first parameter in `sent` that the error `message` names."""
    name = next((word for word in re.findall(r"\w+", message.lower()) if word in sent), None)
    # A temperature above 1 is the user's explicit choice, so it is never replaced by a default.
    return None if name == "temperature" and sent[name] > 1 else name

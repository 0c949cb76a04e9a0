"""Failures as HTTP sees them, and the shape that each API gives them."""

import re
from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from engine.api.model import TextTooLongError
from engine.errors import EngineError, RequestError
from engine.runtime.requests import PromptTooLongError

_HEAD = re.compile(r"(\w+)(\[\d+\])?")
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_TOO_LONG = "context_length_exceeded"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class HttpError(Exception):
    def __init__(
        self, status: int, message: str, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        # A path in the message may hold bytes that are not UTF-8.
        self.message = message.encode(errors="replace").decode()
        self.field = field
        self.code = code

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        details = {"message": self.message, "type": kind, "param": self.field, "code": self.code}
        return {"error": details}

    def for_anthropic(self) -> dict[str, Any]:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": self.message}
        return {"type": "error", "error": details}


def error_response(request: Request, error: HttpError) -> JSONResponse:
    path = request.scope["path"]
    anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
    body = error.for_anthropic() if anthropic else error.for_openai()
    return JSONResponse(body, error.status, _HEADERS.get(error.status))


def needs_event(request: Request, error: HttpError) -> bool:
    """Codex, which sends this header, shortens a conversation for an event but not for a 400."""
    return error.code == _TOO_LONG and "originator" in request.headers


def bad_field(field: str, problem: str) -> HttpError:
    return HttpError(400, f"{field or 'The body'} {problem}", field or None)


def refusal(error: EngineError, spellings: Mapping[str, str]) -> HttpError:
    """`spellings` has the client's names for the engine's fields, such as `messages[2]`."""
    field = error.field if isinstance(error, RequestError) else "messages"
    if head := _HEAD.match(field):
        field = spellings.get(field) or spellings.get(head[0]) or spellings.get(head[1]) or field
    if isinstance(error, PromptTooLongError):
        size = f"{error.tokens} tokens > {error.context - 1} maximum"
        return _too_long(size, error.context, field)
    if isinstance(error, TextTooLongError):
        return _too_long(f"{error.characters} characters", error.context, field)
    message = str(error)
    return HttpError(400, message if message.startswith(field) else f"{field}: {message}", field)


def _too_long(size: str, context: int, field: str) -> HttpError:
    """Agents look for these words, or for the code, to compact a conversation."""
    message = (
        f"prompt is too long: {size}. With its reply it is longer than the model's context "
        f"length, which holds {context} tokens. Shorten the prompt, or start the server with a "
        "larger --context."
    )
    return HttpError(400, message, field, _TOO_LONG)

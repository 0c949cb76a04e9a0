"""Windlass: large mixture-of-experts models on ordinary PCs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.api.engine import Engine as Engine
    from engine.api.events import ToolCall as ToolCall
    from engine.api.events import Usage as Usage
    from engine.api.options import ChatOptions as ChatOptions
    from engine.api.options import Options as Options
    from engine.api.stream import Stream as Stream
    from engine.errors import EngineError as EngineError
    from engine.errors import RequestError as RequestError
    from engine.runtime.requests import Logprob as Logprob
    from engine.runtime.requests import PromptTooLongError as PromptTooLongError
    from engine.settings import Settings as Settings

# Imported on first use, so that workers and `--help` do not pay for them.
_HOMES = {
    "ChatOptions": "api.options",
    "Engine": "api.engine",
    "EngineError": "errors",
    "Logprob": "runtime.requests",
    "Options": "api.options",
    "PromptTooLongError": "runtime.requests",
    "RequestError": "errors",
    "Settings": "settings",
    "Stream": "api.stream",
    "ToolCall": "api.events",
    "Usage": "api.events",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"engine.{_HOMES[name]}"), name)

"""What a stream reports, in the order in which it happens. `Finish` comes last."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from engine.replies.pieces import Reasoning as Reasoning
from engine.replies.pieces import Text as Text
from engine.replies.pieces import ToolArguments as ToolArguments
from engine.replies.pieces import ToolCallStart as ToolCallStart
from engine.runtime import requests
from engine.runtime.requests import Logprob

FinishReason: TypeAlias = requests.FinishReason | Literal["tool_calls"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # those of the prompt whose KV was reused
    generated_tokens: int
    prompt_seconds: float  # until the first token, with any wait behind other requests
    reply_seconds: float  # from the first token to the last
    reasoning_tokens: int = 0  # those of the generated ones

    @property
    def prompt_rate(self) -> float | None:
        new = self.prompt_tokens - self.cached_tokens
        return new / self.prompt_seconds if self.prompt_seconds else None

    @property
    def reply_rate(self) -> float | None:
        return (self.generated_tokens - 1) / self.reply_seconds if self.reply_seconds else None


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, as far as the model wrote it


@dataclass(frozen=True, slots=True)
class Progress:
    """Comes at least once before the reply, and after each chunk of a long prompt."""

    prompt_tokens: int
    cached_tokens: int
    done_tokens: int  # the cached ones included


@dataclass(frozen=True, slots=True)
class Logprobs:
    """A generated token's comes before the text that the token completes."""

    items: list[Logprob]
    of_prompt: bool


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    stop: str | None  # the stop string that was found
    usage: Usage


Event: TypeAlias = Progress | Logprobs | Reasoning | Text | ToolCallStart | ToolArguments | Finish

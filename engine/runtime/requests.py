"""What the scheduler is asked, and what it reports. All of it crosses between processes."""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias
from weakref import WeakValueDictionary

from engine.errors import EngineError, RequestError

if TYPE_CHECKING:
    import numpy as np

MAX_ALTERNATIVES = 1000


def require(name: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise RequestError(name, f"{name} must be {expected}, not {value!r}.")


def require_count(name: str, value: int | None, most: float = math.inf) -> None:
    expected = "of at least 0" if most == math.inf else f"from 0 to {most}"
    holds = value is None or (isinstance(value, Integral) and 0 <= value <= most)
    require(name, value, holds, f"a whole number {expected}")


@dataclass(frozen=True)
class Sampling:
    """Penalties apply first, then temperature, top-k, top-p and min-p. Defaults change nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the reply
    presence_penalty: float = 0.0  # these two, on tokens of the reply
    frequency_penalty: float = 0.0
    seed: int | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()  # tokens, and what to add to their logits

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k)
        require_count("seed", self.seed)
        for name, least, most in (
            ("temperature", 0, 100),
            ("top_p", 0, 1),
            ("min_p", 0, 1),
            ("repetition_penalty", 0.01, 100),
            ("presence_penalty", -100, 100),
            ("frequency_penalty", -100, 100),
        ):
            value = getattr(self, name)
            require(name, value, least <= value <= most, f"from {least} to {most}")


class Constraint(Protocol):
    """Where one reply stands in its grammar. An EngineError ends that reply alone."""

    def mask(self, logits: "np.ndarray") -> None:
        """Set the logits of the tokens that cannot come next to minus infinity."""

    def accept(self, token: int) -> None: ...


class Grammar(Protocol):
    def start(self, vocabulary: Any) -> Constraint:
        """Called in the worker, with what `Assignment.vocabulary` returned."""


@dataclass(frozen=True)
class PromptImage:
    start: int  # the first of its rows * columns tokens
    rows: int
    columns: int
    digest: bytes  # of the pixels
    pixels: "np.ndarray" = field(compare=False, repr=False)  # uint8 [height, width, 3]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.start, self.rows, self.columns, self.digest, self.pixels)


_PIXELS: "WeakValueDictionary[bytes, np.ndarray]" = WeakValueDictionary()


def _arrived(start: int, rows: int, columns: int, digest: bytes, pixels: "np.ndarray") -> Any:
    """In the worker, requests with the same image share its pixels, as a request's choices do."""
    return PromptImage(start, rows, columns, digest, _PIXELS.setdefault(digest, pixels))


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    sampling: Sampling
    max_tokens: int | None = None
    end_tokens: frozenset[int] = frozenset()
    # How many alternatives to give with each log-probability; None for no log-probabilities.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    reuse_prefix: bool = True
    grammar: Grammar | None = None
    images: tuple[PromptImage, ...] = ()

    def __post_init__(self) -> None:
        require_count("max_tokens", self.max_tokens)
        require_count("logprobs", self.logprobs, MAX_ALTERNATIVES)
        require_count("prompt_logprobs", self.prompt_logprobs, MAX_ALTERNATIVES)
        if not self.prompt:
            raise RequestError("prompt", "The prompt is empty. Give the model some text.")

    def check_fits(self, context: int) -> None:
        if len(self.prompt) + (self.max_tokens != 0) > context:
            raise PromptTooLongError(len(self.prompt), context)


class PromptTooLongError(EngineError):
    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(tokens, context)
        self.tokens = tokens
        self.context = context

    def __str__(self) -> str:
        return (
            f"The prompt has {self.tokens:,} tokens, and the context holds {self.context:,} for "
            "prompt and reply together. Shorten the prompt or raise --context."
        )


class Logprob(NamedTuple):
    """From the model's own distribution, before penalties and temperature."""

    token: int
    logprob: float
    alternatives: dict[int, float]  # the likeliest tokens, best first


class Prefilled(NamedTuple):
    """Reported when a request leaves the queue, and after each chunk of its prompt."""

    done: int
    cached: int
    logprobs: list[Logprob]  # those that are new; the first token has none


class Sampled(NamedTuple):
    token: int
    logprob: Logprob | None
    seconds: float  # since the request was added


FinishReason: TypeAlias = Literal["end", "stop", "max_tokens", "context", "cancelled", "error"]


class Finished(NamedTuple):
    reason: FinishReason
    error: str = ""


Event: TypeAlias = Prefilled | Sampled | Finished

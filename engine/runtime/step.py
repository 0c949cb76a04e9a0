"""The ragged step: the one shape for prefill, decode and batching."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from engine.kernels.ops import Draw, ExpertCounts
from engine.layers.base import LOOK_BACK
from engine.runtime.images import Grid
from engine.runtime.requests import PromptImage


def tokens_before(tokens: Sequence[int], start: int) -> Sequence[int]:
    return tokens[max(start - LOOK_BACK, 0) : start]


class StateSlots(NamedTuple):
    """Where a span finds its recurrent state, unless it starts a sequence, and leaves it."""

    source: int
    target: int
    # If the sequence passes this length inside the span, its state there is left in `spare` too.
    kept: int = 0
    spare: int = 0

    @staticmethod
    def in_turn(step: int) -> "StateSlots":
        """For a sequence that runs alone."""
        return StateSlots(step % 2, 1 - step % 2)


@dataclass(frozen=True)
class Span:
    """One sequence's share of a step.

    The step writes KV for all its tokens. To commit only some, start the next span earlier.
    Recurrent state can only go back to what a slot still holds.
    """

    tokens: Sequence[int]
    start: int  # how many of the sequence's tokens its pages already hold
    pages: Sequence[int]  # enough for start + len(tokens)
    outputs: int  # logits are wanted for this many of the last tokens
    slots: StateSlots | None = None  # a recurrent model needs them past a sequence's start
    lag: int = 0  # of its positions behind its indices, from earlier images
    # The images that it has tokens of, and on rank 0 their features. Those tokens' ids are unused.
    grids: Sequence[Grid] = ()
    features: Sequence[np.ndarray] = ()
    before: Sequence[int] = ()  # the sequence's last tokens, as `tokens_before` gives them


def token_ids(spans: Sequence[Span]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(span.tokens for span in spans), np.int32)


class ReplySteps(Protocol):
    """Small steps in which every token gives an output, and the device draws the next ones.

    From a start to its `finish`, nothing else may be asked of the runner.
    """

    def start(self, spans: Sequence[Span], draws: Sequence[Draw]) -> None:
        """Return once the device needs nothing more of this thread."""

    def finish(self) -> list[int]:
        """Return the tokens."""

    def go_on(self, draws: Sequence[Draw]) -> None:
        """After one token of each sequence, start a step on those just drawn, in the same pages."""


class StepRunner(Protocol):
    """A page stands for its rows in every layer, on every rank."""

    page_bytes: int
    # Only this many leading pages hold anything. It is kept true before every call.
    kv_extent: int
    # Whether the pages past the extent are put to other use, so that a low extent pays.
    lends_pages: bool

    @property
    def replies(self) -> ReplySteps | None:
        """None where only the host samples."""

    def step(self, spans: Sequence[Span]) -> np.ndarray:
        """Return float32 logits, a row for each output, valid until the next step."""

    def encode(self, image: PromptImage) -> np.ndarray:
        """Its features: float32 [levels, tokens, hidden]."""

    def read_page(self, page: int) -> np.ndarray:
        """A new array of `page_bytes` bytes."""

    def write_page(self, page: int, contents: np.ndarray) -> None: ...

    def expert_counts(self) -> ExpertCounts | None:
        """Rank 0's, or None where no cache holds experts."""


class RecurrentRunner(StepRunner, Protocol):
    """A slot stands for its rows in every recurrent layer, on every rank."""

    state_bytes: int

    def read_state(self, slot: int) -> np.ndarray:
        """A new array of `state_bytes` bytes."""

    def write_state(self, slot: int, contents: np.ndarray) -> None: ...

"""A second, small model that guesses tokens."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from engine.kernels.ops import SMALL_STEP
from engine.runtime.step import Span


class Guesses(NamedTuple):
    """A row for each output of a step, valid until the next step of either model."""

    logits: np.ndarray
    hidden: np.ndarray | None = None  # a prediction head's, from which it can guess on


class Drafter(Protocol):
    """Its KV lies in the model's own pages, so the prefix cache keeps and moves both together."""

    # If so, its row i takes token i + 1 and the model's hidden state for token i.
    reads_hidden: bool
    step_tokens: int
    # Its own, of which it needs two a sequence and one more. 0 if it keeps only KV.
    state_slots: int
    # If not 0, it keeps no KV, and a guess depends on so many of the last rows alone.
    window: int

    def model_hidden(self) -> np.ndarray:
        """With `reads_hidden`: it begins with a row for each token of the model's latest step."""

    def step(self, spans: Sequence[Span], hidden: np.ndarray | None) -> Guesses:
        """Only a small step may have outputs."""


def warm_up(drafter: Drafter, hidden_size: int) -> None:
    """Run each size of step with kernels of its own."""
    for tokens, outputs in ((SMALL_STEP + 2, 0), (2, 2), (2, 1), (1, 1)):
        count = min(tokens, drafter.step_tokens)
        hidden = np.zeros((count, hidden_size), np.float32) if drafter.reads_hidden else None
        drafter.step([Span([0] * count, 0, [0], outputs)], hidden)

"""The cached rows that a token attends to, where an indexer has chosen among them."""

from dataclasses import dataclass

import triton
import triton.language as tl

from engine.kernels.gpu.softmax import PAGE
from engine.kernels.ops import Batch


@dataclass(frozen=True)
class Choice:
    """How many groups of how many tokens. It is false for heads that attend to everything."""

    kept: int
    group: int

    @staticmethod
    def of(batch: Batch, group: int) -> "Choice":
        return Choice(batch.selected.shape[1] if group else 0, group)

    def __bool__(self) -> bool:
        return self.group > 0


def dense_tokens(span: range, length: int, choice: Choice) -> int:
    """How many of a span's first tokens have too few keys to leave any out."""
    longest = (choice.kept + 1) * choice.group - 1 if choice else length
    return min(len(span), max(0, longest - (length - len(span))))


@triton.jit
def attended_count(index: tl.tensor, CHOICE: tl.constexpr) -> tl.tensor:
    count = index + 1
    if CHOICE.group:
        count = tl.minimum(count, CHOICE.kept * CHOICE.group + count % CHOICE.group)
    return count


@triton.jit
def selected_groups(
    selected: tl.tensor, token: tl.tensor, whole: tl.tensor, numbers: tl.tensor, KEPT: tl.constexpr
) -> tl.tensor:
    """The token's groups with these numbers, where it sees `whole` ones and then part of one."""
    own = selected + token.to(tl.int64) * KEPT + numbers
    return tl.where(whole > KEPT, tl.load(own, (whole > KEPT) & (numbers < KEPT), whole), numbers)


@triton.jit
def attended_rows(
    selected: tl.tensor,
    token: tl.tensor,
    index: tl.tensor,
    pages: tl.tensor,
    places: tl.tensor,
    CHOICE: tl.constexpr,
) -> tl.tuple:
    """For some places among a token's rows: the pages, the indices, and whether there is one."""
    whole, real = (index + 1) // CHOICE.group, places < attended_count(index, CHOICE)
    groups = selected_groups(selected, token, whole, places // CHOICE.group, CHOICE.kept)
    indices = groups * CHOICE.group + places % CHOICE.group
    return tl.load(pages + indices // PAGE, real, 0), indices, real

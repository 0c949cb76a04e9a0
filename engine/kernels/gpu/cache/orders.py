"""What a layer's planning kernel tells the kernels after it, and what they all count."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from engine.kernels.gpu.ptx import nanoseconds

# The words of an order. From FIRST_JOB on, each fetch has four: the expert's place in pinned RAM,
# its address in VRAM, its first part and the part at which to stop.
JOBS, SPLIT_EXPERT, SPLIT_ROW, SUMS, BUCKET = map(tl.constexpr, range(5))
FIRST_JOB = tl.constexpr(8)
# In a table of addresses: the CPU runs this expert.
ON_CPU = tl.constexpr(-1)

# Counts of pairs, of bytes, and of nanoseconds.
USES, HITS, FETCHED, FORESEEN, COMPUTED, EXPERT_TIME, LINK_TIME, WAIT_TIME = map(
    tl.constexpr,
    range(0, 16, 2),  # each on 16 bytes, as Triton likes its pointers
)
COUNTER_WORDS = 16
# The link's share of the missing bytes is learnt for each amount of them, in half experts, and
# apart for steps of several tokens.
AMOUNTS = tl.constexpr(12)
BUCKETS = 2 * AMOUNTS.value


class Desk(NamedTuple):
    """Arrays in VRAM, or pointers in a kernel."""

    order: Any  # int64
    table: Any  # int64 [experts]
    shares: Any  # float32 [BUCKETS], for the layers of one layout
    counters: Any  # int64


@triton.jit
def tally(desk: Desk, counter: tl.tensor, amount: tl.tensor) -> None:
    tl.atomic_add(desk.counters + counter, amount.to(tl.int64), sem="relaxed")


@triton.jit
def start_clock(desk: Desk, counter: tl.tensor) -> None:
    tally(desk, counter, -nanoseconds())


@triton.jit
def stop_clock(desk: Desk, counter: tl.tensor) -> None:
    tally(desk, counter, nanoseconds())


@triton.jit
def adapt_share(desk: Desk, asked: tl.tensor, cpu_was_last: tl.tensor) -> None:
    """Move toward the share at which the link and the CPU finish together."""
    at = desk.shares + tl.load(desk.order + BUCKET)
    share = tl.load(at)
    # The slower side should be last less often, since work on it costs more.
    last_wanted = tl.clamp(1 - share, 0.2, 0.5)
    step = tl.where(asked, 0.03 * (cpu_was_last - last_wanted), -0.001)
    tl.debug_barrier()
    tl.store(at, tl.clamp(share + step, 0.0, 1.0))

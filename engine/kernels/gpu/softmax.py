"""What all attention kernels share: reading and rotating heads, and a running softmax.

Scores count in powers of two. Rows are padded with zeros to a power of two of columns.
"""

import math

import triton
import triton.language as tl

from engine.kernels import ops

PAGE = tl.constexpr(ops.PAGE_TOKENS)
# Slices of any length from anywhere in a buffer, on which no kernel may specialise.
BATCH = ["index", "sequence", "table", "table_width"]
# Finite, so that a row which has seen no key yet gives no NaN.
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(math.log2(math.e))


def batch_arguments(batch: ops.Batch) -> tuple[object, ...]:
    return batch.index, batch.sequence, batch.page_table, batch.page_table.shape[1]


def base_two(scale: float) -> float:
    return scale * math.log2(math.e)


@triton.jit
def load_rows(starts: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """From [rows] pointers. `wanted` is None for all of them."""
    column = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    mask = column < SIZE
    if wanted is not None:
        mask = mask & wanted[:, None]
    return tl.load(starts[:, None] + column, mask, 0.0)


@triton.jit
def store_rows(starts: tl.tensor, values: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + column, values, wanted[:, None] & (column < SIZE))


@triton.jit
def rotated_rows(
    starts: tl.tensor,
    angles: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """float32 heads, normed unless `norm` is None. `angles` point to rows of Batch.rotation."""
    x = load_rows(starts, None, SIZE).to(tl.float32)
    column = tl.arange(0, x.shape[1])
    if norm is not None:
        # Loaded in the heads' own shape, so that no value has to move between threads.
        norms = norm + tl.zeros(starts.shape, tl.int32)
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
        x *= inverse * load_rows(norms, None, SIZE)
    if INTERLEAVED:
        pair = tl.arange(0, x.shape[1] // 2)[None, :]
        cosine = tl.load(angles[:, None] + pair, pair < PAIRS, 1.0)
        sine = tl.load(angles[:, None] + PAIRS + pair, pair < PAIRS, 0.0)
        a, b = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        x = tl.reshape(tl.join(a * cosine - b * sine, b * cosine + a * sine), x.shape)
    else:
        RUN: tl.constexpr = PAIRS & -PAIRS
        pair = tl.max_contiguous(tl.multiple_of(column % PAIRS, RUN), RUN)
        partner = tl.where(column < PAIRS, column + PAIRS, pair)
        partner, turned = tl.max_contiguous(tl.multiple_of(partner, RUN), RUN), column < 2 * PAIRS
        cosine = tl.load(angles[:, None] + pair, turned, 1.0)
        sine = tl.load(angles[:, None] + PAIRS + pair, turned, 0.0)
        other = tl.load(starts[:, None] + partner, turned, 0.0).to(tl.float32)
        if norm is not None:
            other *= inverse * tl.load(norms[:, None] + partner, turned, 0.0)
        x = x * cosine + tl.where(column < PAIRS, -other, other) * sine
    return x


@triton.jit
def empty_softmax(ROWS: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """For each row: the highest score, the sum of the shares, and that of the weighted values."""
    peak = tl.full((ROWS,), _LOWEST, tl.float32)
    return peak, tl.zeros_like(peak), tl.zeros((ROWS, triton.next_power_of_2(SIZE)), tl.float32)


@triton.jit
def with_sinks(state: tl.tuple, sinks: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """An empty softmax that has seen, if `wanted`, one score a row whose value is zero."""
    peak, weight, total = state
    return tl.where(wanted, sinks * _LOG2_E, peak), tl.where(wanted, 1.0, weight), total


@triton.jit
def fold(state: tl.tuple, scores: tl.tensor, scale: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Add a block of keys. A score of minus infinity leaves its key out."""
    peak, weight, total = state
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    shares, fade = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    weight = weight * fade + tl.sum(shares, 1)
    return new_peak, weight, tl.dot(shares.to(tl.float16), values, total * fade[:, None])


@triton.jit
def finish(state: tl.tuple) -> tl.tuple:
    """The means, and the log2 of their weights."""
    peak, weight, total = state
    weight = tl.where(weight == 0, 1.0, weight)
    return total * (1 / weight)[:, None], peak + tl.log2(weight)


@triton.jit
def split_shares(weights: tl.tensor, used: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """What the means of several splits of the keys count for, given their log2 weights."""
    weights = tl.where(used, weights, _LOWEST)
    shares = tl.exp2(weights - tl.max(weights, AXIS, keep_dims=True))
    return shares / tl.sum(shares, AXIS, keep_dims=True)


def runs(spans: list[range], most: int) -> list[range]:
    """Join adjacent spans, and cut the results into pieces of at most `most` rows."""
    joined: list[range] = []
    for span in spans:
        start = joined.pop().start if joined and joined[-1].stop == span.start else span.start
        joined.append(range(start, span.stop))
    return [run[first : first + most] for run in joined for first in range(0, len(run), most)]

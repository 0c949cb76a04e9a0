"""The gated delta rule: token by token in small steps, and by chunks on tensor cores in large ones.

A slot holds the convolution's last inputs, oldest first, then float32 [heads, value, key].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand, store_operand, to_half
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.tiles import ceil_div
from engine.kernels.ops import SMALL_STEP, Batch, DeltaHeads, StatePass

_PASS = tl.constexpr(len(StatePass._fields))
_LEVELS = tl.constexpr(5)  # a chunk has two to the power of this many tokens
# A program's share of a head's value columns.
_STEP_STRIP, _CHUNK_STRIP = tl.constexpr(16), tl.constexpr(32)
_ROW_TOKENS = 8
# With a decay by column. Half a chunk's decay, squared, must be a float32.
_COLUMN_LEVELS = tl.constexpr(4)


@dataclass(frozen=True)
class Shape:
    keys: int
    values: int
    size: int
    taps: int
    tiled: bool
    channels: int  # of [queries | keys | values]
    projected: int
    slot: int
    sigmoid_gates: bool
    least_decay: float

    @property
    def chunk(self) -> int:
        return 1 << int((_COLUMN_LEVELS if self.least_decay else _LEVELS).value)


@triton.jit
def read_pass(passes: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """A StatePass."""
    row = passes + sequence * _PASS
    first, stop, source = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    return first, stop, source, tl.load(row + 3), tl.load(row + 4), tl.load(row + 5)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80.0, propagate_nan=tl.PropagateNan.ALL)))


@triton.jit(do_not_specialize=["tokens"])
def convolve_kernel(
    projected: tl.tensor,
    weights: tl.tensor,
    states: tl.tensor,
    sequences: tl.tensor,
    passes: tl.tensor,
    mixed: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """One head's queries, keys or values. Rows past the end repeat the last."""
    await_inputs()
    part = tl.program_id(1)
    rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    token = tl.minimum(rows, tokens - 1)
    columns = part * S.size + tl.arange(0, S.size)[None, :]
    first, stop, source, target, cut, spare = read_pass(passes, tl.load(sequences + token))
    before = states + source.to(tl.int64) * S.slot + columns
    after = states + tl.where(token + 1 == stop, target, spare).to(tl.int64) * S.slot + columns
    keeps = (rows < tokens) & ((token + 1 == stop) | (token + 1 == cut))
    total = tl.zeros(before.shape, tl.float32)
    TAPS: tl.constexpr = S.taps
    for tap in tl.static_range(TAPS):
        row = token + tap + 1 - S.taps
        x = tl.load(projected + row.to(tl.int64) * S.projected + columns, row >= first, 0.0)
        earlier = before + (token + tap - first) * S.channels
        x = x.to(tl.float32) + tl.load(earlier, (row < first) & (source >= 0), 0.0)
        total += x * tl.load(weights + tap * S.channels + columns)
        if tap > 0:
            tl.store(after + (tap - 1) * S.channels, x, keeps)
    total *= sigmoid(total)
    length = tl.sqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    total /= tl.where(part < 2 * S.keys, length, 1.0)
    tl.store(mixed + token.to(tl.int64) * S.channels + columns, total, rows < tokens)


@triton.jit
def _rates(
    projected: tl.tensor, decay: tl.tuple, token: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The share of the error that is corrected, and the logarithm of the state's decay."""
    logits = projected + token.to(tl.int64) * S.projected + S.projected - 2 * S.values + head
    time = tl.load(logits + S.values).to(tl.float32) + tl.load(decay[1] + head)
    small = tl.exp(-tl.abs(time))
    # Slow heads have times so short that 1 + small would round them.
    softplus = tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))
    softplus += tl.where(time < 0, 0.0, time)
    return sigmoid(tl.load(logits).to(tl.float32)), tl.load(decay[0] + head) * softplus


@triton.jit
def _column_rates(
    projected: tl.tensor, decay: tl.tuple, token: tl.tensor, head: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The same for a vector of tokens, with a decay for each of their key columns."""
    columns = head * S.size + tl.arange(0, S.size)[None, :]
    time = tl.load(decay[2] + token[:, None] * S.values * S.size + columns).to(tl.float32)
    fading = S.least_decay * sigmoid(
        -tl.load(decay[0] + head) * (time + tl.load(decay[1] + columns))
    )
    write = tl.load(projected + token * S.projected + S.channels + head)
    return sigmoid(write.to(tl.float32)), fading


@triton.jit
def _strip(STRIP: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """This program's head, its columns of queries and of values, and its places in a slot."""
    head = tl.program_id(0) // (S.size // STRIP)
    key = head % S.keys if S.tiled else head // (S.values // S.keys)
    own, across = tl.program_id(0) * STRIP + tl.arange(0, STRIP), tl.arange(0, S.size)
    places = (S.taps - 1) * S.channels + own[:, None] * S.size + across[None, :]
    return head, key * S.size + across, 2 * S.keys * S.size + own, places


@triton.jit
def delta_step_kernel(
    projected: tl.tensor,
    decay: tl.tuple,
    states: tl.tensor,
    passes: tl.tensor,
    mixed: tl.tensor,
    reads: tl.tensor,
    S: tl.constexpr,
) -> None:
    await_inputs()
    head, queries, values, places = _strip(_STEP_STRIP, S)
    first, stop, source, target, cut, spare = read_pass(passes, tl.program_id(1))
    if first < stop:
        state = tl.load(states + source.to(tl.int64) * S.slot + places, source >= 0, 0.0)
        token = first
        while token < stop:
            row = mixed + token * S.channels
            query, key = tl.load(row + queries), tl.load(row + S.keys * S.size + queries)
            if S.least_decay != 0:
                written, fading = _column_rates(projected, decay, token + tl.arange(0, 1), head, S)
            else:
                written, fading = _rates(projected, decay, token, head, S)
            state *= tl.exp(fading)
            change = written * (tl.load(row + values) - tl.sum(state * key[None, :], 1))
            state += change[:, None] * key[None, :]
            read = tl.sum(state * query[None, :], 1)
            tl.store(reads + (token * S.values - 2 * S.keys) * S.size + values, read)
            token += 1
            if token == cut:
                tl.store(states + spare.to(tl.int64) * S.slot + places, state)
        tl.store(states + target.to(tl.int64) * S.slot + places, state)


@triton.jit
def _inverse(lower: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Of the identity plus a strictly lower triangle, from ever larger blocks on the diagonal.

    A power series would be shorter, but its terms grow huge where keys repeat.
    """
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        between = tl.where((i ^ j) >> level == 1, lower, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, between).to(tl.float16), blocks)
    return inverse


@triton.jit
def _store_reads(
    reads: tl.tensor,
    read: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    S: tl.constexpr,
) -> None:
    at = (token[None, :] * S.values - 2 * S.keys) * S.size + values[:, None]
    tl.store(reads + at, to_half(read), live[None, :])


@triton.jit
def _chunk(
    state: tl.tensor,
    buffers: tl.tuple,
    strip: tl.tuple,
    token: tl.tensor,
    live: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Return the state after it. Its corrections to the state solve one triangular system."""
    projected, decay, mixed, reads = buffers
    head, queries, values = strip
    i = tl.arange(0, token.shape[0])
    rows = mixed + token * S.channels
    query = tl.load(rows[:, None] + queries[None, :])
    key = tl.load(rows[:, None] + S.keys * S.size + queries[None, :])
    value = tl.load(rows[None, :] + values[:, None]).to(tl.float32)
    written, fading = _rates(projected, decay, token, head, S)
    written = tl.where(live, written, 0.0)
    # Nothing is left after this much, and a larger sum would round the later terms away.
    fading = tl.where(live, tl.where(fading < -30, -30.0, fading), 0.0)
    faded, whole = tl.cumsum(fading, 0), tl.sum(fading, 0)
    between = tl.exp(tl.minimum(faded[:, None] - faded[None, :], 0.0))
    overlaps = tl.dot(key, key.T) * between * written[:, None]
    inverse = _inverse(tl.where(i[:, None] > i[None, :], overlaps, 0.0), _LEVELS)
    held, left = to_half(state), tl.exp(faded)[None, :]
    errors = (value - left * tl.dot(held, key.T)) * written[None, :]
    changes = tl.dot(to_half(errors), inverse.to(tl.float16).T)
    scores = tl.where(i[:, None] >= i[None, :], tl.dot(query, key.T) * between, 0.0)
    read = left * tl.dot(held, query.T) + tl.dot(to_half(changes), scores.to(tl.float16).T)
    _store_reads(reads, read, token, live, values, S)
    lasting = to_half(changes * tl.exp(whole - faded)[None, :])
    return state * tl.exp(whole) + tl.dot(lasting, key)


@triton.jit
def _chunk_by_column(
    state: tl.tensor,
    buffers: tl.tuple,
    strip: tl.tuple,
    token: tl.tensor,
    live: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The same with a decay by column, which therefore goes into the products' operands."""
    projected, decay, mixed, reads = buffers
    head, queries, values = strip
    i = tl.arange(0, token.shape[0])
    written, fading = _column_rates(projected, decay, token, head, S)
    written, fading = tl.where(live, written, 0.0), tl.where(live[:, None], fading, 0.0)
    faded, whole = tl.cumsum(fading, 0), tl.sum(fading, 0)[None, :]
    rows = mixed + token[:, None] * S.channels
    query = tl.load(rows + queries[None, :]).to(tl.float32)
    key = tl.load(rows + S.keys * S.size + queries[None, :]).to(tl.float32)
    # The decay between two tokens, as two factors that are measured from the chunk's middle.
    later, earlier = tl.exp(faded - whole / 2), (key * tl.exp(whole / 2 - faded)).T
    overlaps = tl.dot(key * later, earlier) * written[:, None]
    scores = tl.where(i[:, None] >= i[None, :], tl.dot(query * later, earlier), 0.0)
    inverse = _inverse(tl.where(i[:, None] > i[None, :], overlaps, 0.0), _COLUMN_LEVELS)
    held, left = to_half(state), tl.exp(faded)
    errors = tl.load(rows.T + values[:, None]) - tl.dot(held, (key * left).to(tl.float16).T)
    changes = to_half(tl.dot(to_half(errors * written[None, :]), inverse.to(tl.float16).T))
    read = tl.dot(held, (query * left).to(tl.float16).T)
    read += tl.dot(changes, scores.to(tl.float16).T)
    _store_reads(reads, read, token, live, values, S)
    lasting = (key * tl.exp(whole - faded)).to(tl.float16)
    return state * tl.exp(whole) + tl.dot(changes, lasting)


@triton.jit
def delta_chunks_kernel(
    projected: tl.tensor,
    decay: tl.tuple,
    states: tl.tensor,
    passes: tl.tensor,
    mixed: tl.tensor,
    reads: tl.tensor,
    S: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = S.chunk
    head, queries, values, places = _strip(_CHUNK_STRIP, S)
    start, stop, source, target, cut, spare = read_pass(passes, tl.program_id(1))
    state = tl.load(states + source.to(tl.int64) * S.slot + places, source >= 0, 0.0)
    i = tl.arange(0, CHUNK)
    while start < stop:
        end = tl.minimum(start + CHUNK, tl.where(start < cut, cut, stop))
        # Rows past the end repeat the last, and neither write nor decay.
        live, token = start + i < end, tl.minimum(start + i, end - 1).to(tl.int64)
        buffers, strip = (projected, decay, mixed, reads), (head, queries, values)
        if S.least_decay != 0:
            state = _chunk_by_column(state, buffers, strip, token, live, S)
        else:
            state = _chunk(state, buffers, strip, token, live, S)
        if end == cut:
            tl.store(states + spare.to(tl.int64) * S.slot + places, state)
        start = end
    tl.store(states + target.to(tl.int64) * S.slot + places, state)


@triton.jit(do_not_specialize=["tokens"])
def gated_norm_kernel(
    gates: tl.tensor,
    reads: tl.tensor,
    weight: tl.tensor,
    out: Operand,
    eps: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """`gates` is all the projections, unless the gates come apart from them."""
    await_inputs()
    WIDTH: tl.constexpr = S.values * S.size
    rows, first = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * S.size
    token, across = tl.minimum(rows, tokens - 1).to(tl.int64)[:, None], tl.arange(0, S.size)
    x = tl.load(reads + token * WIDTH + first + across[None, :]).to(tl.float32)
    if S.least_decay != 0:
        gate = tl.load(gates + token * WIDTH + first + across[None, :])
    else:
        gate = tl.load(gates + token * S.projected + S.channels + first + across[None, :])
    gate = gate.to(tl.float32)
    # A larger epsilon stands for the queries' scale of 1 / sqrt(size).
    x /= tl.sqrt(tl.sum(x * x, 1) / S.size + eps * S.size)[:, None]
    if S.sigmoid_gates:
        x *= tl.load(weight + across)[None, :] * sigmoid(gate)
    else:
        x *= tl.load(weight + across)[None, :] * gate * sigmoid(gate)
    store_operand(out, x, rows, rows < tokens, first, WIDTH, WIDTH)


def delta_rule(
    workspace: Workspace,
    projected: torch.Tensor,
    heads: DeltaHeads,
    states: torch.Tensor,
    batch: Batch,
    out: Operand,
    apart: Sequence[torch.Tensor] = (),
) -> list[Launch]:
    (tokens, width), size = projected.shape, heads.size
    parts = 2 * heads.keys + heads.values
    channels = parts * size
    taps = len(heads.convolution) // channels
    sizes = heads.keys, heads.values, size, taps, heads.tiled, channels, width, states.shape[1]
    shape = Shape(*sizes, heads.sigmoid_gates, heads.least_decay)
    gates, *times = apart or (projected,)
    mixed = workspace.buffer("mixed", tokens, channels, "narrow")
    reads = workspace.buffer("reads", tokens, heads.values * size, "narrow")
    decay = heads.decay_rates, heads.decay_bias, *times
    scanned = projected, decay, states, batch.passes, mixed, reads
    if tokens <= SMALL_STEP:
        grid = reads.shape[1] // _STEP_STRIP.value, len(batch.passes)
        scan = launch(delta_step_kernel, grid, *scanned, S=shape, early=True)
    else:
        grid = reads.shape[1] // _CHUNK_STRIP.value, len(batch.spans)
        scan = launch(delta_chunks_kernel, grid, *scanned, S=shape)
    tiles = ceil_div(tokens, _ROW_TOKENS)
    convolved = projected, heads.convolution, states, batch.sequence, batch.passes, mixed, tokens
    normed = gates, reads, heads.norm, out, float(heads.eps), tokens
    return [
        launch(
            convolve_kernel, (tiles, parts), *convolved, S=shape, TOKENS=_ROW_TOKENS, early=True
        ),
        scan,
        launch(
            gated_norm_kernel,
            (tiles, heads.values),
            *normed,
            S=shape,
            TOKENS=_ROW_TOKENS,
            early=True,
        ),
    ]

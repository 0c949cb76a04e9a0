"""Attention over pages: split-KV decoding for short spans, flash attention for long ones.

A page is a table of keys and one of values for each KV head: see `kv_tables`. If both are float16,
all heads' keys come first. Else each head's two tables lie together.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.cache_mode import UNQUANTISED
from engine.kernels.gpu.kv_tables import (
    encode,
    load_anchors,
    load_table,
    spread,
    store_encoded,
    table_halves,
)
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand, store_operand, to_half
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.selected_rows import Choice, attended_count, attended_rows, dense_tokens
from engine.kernels.gpu.softmax import (
    BATCH,
    PAGE,
    base_two,
    batch_arguments,
    empty_softmax,
    finish,
    fold,
    load_rows,
    rotated_rows,
    runs,
    split_shares,
    store_rows,
    with_sinks,
)
from engine.kernels.gpu.tiles import Flash, Tuning, ceil_div
from engine.kernels.gpu.workspace import split_arrays
from engine.kernels.ops import SMALL_STEP, Batch, Heads

# At least SMALL_STEP, and as many as tensor cores need.
_RECENT = tl.constexpr(16)
_STORED_TOKENS = tl.constexpr(16)


@dataclass(frozen=True)
class Shape:
    queries: int
    kv: int
    size: int
    pairs: int
    interleaved: bool
    window: int
    norms_values: bool
    first_value: int  # among the heads of a projected row
    first_angle: int
    angles: int  # in a row of Batch.rotation
    key_bits: int
    value_bits: int
    quantised: bool
    anchored: bool

    @staticmethod
    def of(h: Heads, angles: int) -> "Shape":
        rotary, first_value = h.rotary or range(angles), h.row_width // h.size - h.kv
        sizes = h.queries, h.kv, h.size, len(rotary) // 2, h.interleaved
        cache = (
            h.cache.keys,
            h.cache.values,
            h.cache != UNQUANTISED,
            h.cache.anchors(h.selected_group),
        )
        return Shape(*sizes, h.window, h.norms_values, first_value, rotary.start, angles, *cache)


class Projected(NamedTuple):
    """The step's [queries | keys | values], and what prepares them."""

    qkv: torch.Tensor
    rotation: torch.Tensor
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    eps: float
    sinks: torch.Tensor | None


class Splits(NamedTuple):
    """For each token of a launch, each split of its keys, and each head."""

    means: torch.Tensor
    weights: torch.Tensor


@triton.jit
def _place(
    kv: tl.tensor,
    page: tl.tensor,
    head: tl.tensor,
    index: tl.tensor,
    onward: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The table and the slots of a head's keys, so many places after this index of a sequence."""
    if S.quantised:
        BOTH: tl.constexpr = table_halves(S.size, S.key_bits, S.anchored) + table_halves(
            S.size, S.value_bits
        )
        place = kv + (page.to(tl.int64) * S.kv + head) * BOTH, index % PAGE.value + onward
    else:
        row = (page.to(tl.int64) * (2 * S.kv) + head) * PAGE + index % PAGE.value
        place = kv + row * S.size, onward
    return place


@triton.jit
def _values_table(keys: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return keys + table_halves(S.size, S.key_bits, S.anchored) * (1 if S.quantised else S.kv)


@triton.jit
def _start(x: Projected, token: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return x.qkv + (token.to(tl.int64) * (S.first_value + S.kv) + head) * S.size


@triton.jit
def _prepared(
    x: Projected, token: tl.tensor, head: tl.tensor, norm: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    starts, angles = _start(x, token, head, S), x.rotation + token * S.angles
    if S.first_angle:
        angles += S.first_angle
    return rotated_rows(starts, angles, norm, x.eps, S.size, S.pairs, S.interleaved)


@triton.jit
def _anchors(
    x: Projected,
    sequence: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    place: tl.tuple,
    S: tl.constexpr,
) -> tl.tensor:
    """Of some tokens' pages. Those that this step adds may not have been stored yet."""
    first = token - place[1]
    new = tl.load(sequence + first, first >= 0, -1) == tl.load(sequence + token)
    keys = _prepared(x, tl.maximum(first, 0), S.queries + head, x.key_norm, S)
    older = load_anchors(place[0], ~new, S.size, S.key_bits)
    return tl.where(new[:, None], to_half(spread(keys, S.size, S.key_bits)), older)


@triton.jit
def _new_rows(
    x: Projected, token: tl.tensor, head: tl.tensor, anchors: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """One KV head's keys and values for some of the step's tokens, encoded."""
    values = load_rows(_start(x, token, S.first_value + head, S), None, S.size)
    if S.norms_values:
        values = values.to(tl.float32)
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / S.size + x.eps)
    keys = _prepared(x, token, S.queries + head, x.key_norm, S)
    return encode(keys, S.size, S.key_bits, anchors), encode(values, S.size, S.value_bits)


@triton.jit
def _queries(x: Projected, token: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return spread(_prepared(x, token, head, x.query_norm, S), S.size, S.key_bits)


@triton.jit
def _finish(state: tl.tuple, S: tl.constexpr) -> tl.tuple:
    means, weights = finish(state)
    return spread(means, S.size, S.value_bits), weights


@triton.jit
def _store(place: tl.tuple, rows: tl.tuple, wanted: tl.tensor, S: tl.constexpr) -> None:
    store_encoded(place[0], place[1], rows[0], wanted, S.size, S.key_bits)
    store_encoded(_values_table(place[0], S), place[1], rows[1], wanted, S.size, S.value_bits)


@triton.jit
def _load(place: tl.tuple, wanted: tl.tensor, S: tl.constexpr) -> tl.tuple:
    keys = load_table(place[0], place[1], wanted, S.size, S.key_bits, S.anchored)
    return keys, load_table(_values_table(place[0], S), place[1], wanted, S.size, S.value_bits)


@triton.jit
def _first_block(index: tl.tensor, keys: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Where the first block of that many keys starts, of those that this index sees."""
    return tl.maximum(index + 1 - S.window, 0) // keys * keys


@triton.jit
def _sees(limits: tl.tensor, keys: tl.tensor, S: tl.constexpr) -> tl.tensor:
    visible = keys <= limits
    if S.window:
        visible &= keys > limits - S.window
    return visible


@triton.jit
def _fold(
    state: tl.tuple, query: tl.tensor, rows: tl.tuple, visible: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    scores = tl.dot(query, rows[0].T)
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    return fold(state, scores, scale, rows[1])


@triton.jit
def _attend(
    state: tl.tuple,
    query: tl.tensor,
    limits: tl.tensor,
    source: tl.tuple,
    blocks: tl.tuple,
    scale: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Fold in blocks of keys, as queries at the indices in `limits` see them, or else all.

    `source` is (KV, the sequence's pages, the head). `blocks` is (first index, last index, stride).
    """
    kv, pages, head = source
    first, last, stride = blocks
    key = tl.arange(0, KEYS)
    page = tl.load(pages + first // PAGE, first <= last, 0)
    for start in range(first, last + 1, stride):
        at = _place(kv, page, head, start, key, S)
        # A step ahead, so that the keys' loads can be pipelined.
        page = tl.load(pages + (start + stride) // PAGE, start + stride <= last, 0)
        if limits is None:
            state = _fold(state, query, _load(at, None, S), None, scale)
        else:
            visible = _sees(limits[:, None], start + key[None, :], S)
            if S.window:  # in decoding, the newest keys of a window are another split's
                visible &= start + key[None, :] <= last
            state = _fold(state, query, _load(at, start + key <= last, S), visible, scale)
    return state


@triton.jit(do_not_specialize=["start", "stop", *BATCH])
def store_kv_kernel(
    x: Projected,
    kv: tl.tensor,
    index: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    S: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    token = start + tl.program_id(1) * _STORED_TOKENS + tl.arange(0, _STORED_TOKENS)
    rows = tl.minimum(token, stop - 1)
    own = tl.load(index + rows)
    page = tl.load(table + tl.load(sequence + rows) * table_width + own // PAGE)
    place = _place(kv, page, head, own, 0 * own, S)
    anchors = _anchors(x, sequence, rows, head, place, S) if S.anchored else None
    _store(place, _new_rows(x, rows, head, anchors, S), token < stop, S)


@triton.jit(do_not_specialize=["start", "stop", *BATCH])
def prefill_kernel(
    x: Projected,
    kv: tl.tensor,
    index: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    parts: Splits,
    out: Operand,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One head for a tile of a span's tokens. With several splits, it fills `parts`."""
    head, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    # The last tokens have the most keys, so they start first.
    first = start + (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE.queries
    token = first + tl.arange(0, TILE.queries)
    rows, least = tl.minimum(token, stop - 1), tl.load(index + first)
    query = to_half(_queries(x, rows, head, S))
    source = kv, table + tl.load(sequence + first) * table_width, head // (S.queries // S.kv)
    begin, stride = split * TILE.keys, splits * TILE.keys
    state = empty_softmax(TILE.queries, S.size)
    if x.sinks is not None:
        state = with_sinks(state, tl.load(x.sinks + head), split == 0)
    if S.window:
        edge = begin + _first_block(least, TILE.keys, S)
    else:
        # The first of this split's blocks that is not whole for every token.
        edge = begin + (least + stride - TILE.keys - begin) // stride * stride
        state = _attend(state, query, None, source, (begin, edge - 1, stride), scale, S, TILE.keys)
    blocks = edge, least + tl.minimum(TILE.queries, stop - first) - 1, stride
    state = _attend(state, query, least + rows - first, source, blocks, scale, S, TILE.keys)
    means, weights = _finish(state, S)
    if splits == 1:
        column = head * S.size
        store_operand(out, means, token, token < stop, column, column + S.size, S.queries * S.size)
    else:
        at = ((token - start) * splits + split) * S.queries + head
        store_rows(parts.means + at * S.size, means, token < stop, S.size)
        tl.store(parts.weights + at, weights, token < stop)


@triton.jit(do_not_specialize=["start", *BATCH])
def decode_kernel(
    x: Projected,
    kv: tl.tensor,
    index: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    parts: Splits,
    start: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One token's queries of one KV head, over one split of the keys.

    Split 0 has the keys that this step adds, and stores the token's own. The others share the older
    ones, and so can load their first block while the queries are still being computed.
    """
    kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    token, begin = start + tl.program_id(2), (split - 1) * TILE.keys
    last, own_sequence = tl.load(index + token), tl.load(sequence + token)
    pages, back = table + own_sequence * table_width, tl.arange(0, _RECENT)
    if S.window:
        begin += _first_block(last, TILE.keys, S)
    if begin <= last:
        SHARING: tl.constexpr = S.queries // S.kv
        member = tl.arange(0, max(16, triton.next_power_of_2(SHARING)))
        head = kv_head * SHARING + tl.minimum(member, SHARING - 1)
        new = tl.load(sequence + token - back, back <= token, -1) == own_sequence
        state = empty_softmax(member.shape[0], S.size)
        if split == 0:
            place = _place(kv, tl.load(pages + last // PAGE), kv_head, last, 0 * back, S)
            await_inputs()
            floats = _queries(x, token + 0 * member, head, S)
            anchors = None
            if S.anchored:
                own = tl.where(new, back, 0)
                page = tl.load(pages + (last - own) // PAGE)
                places = _place(kv, page, kv_head, last - own, 0 * own, S)
                anchors = _anchors(x, sequence, token - own, kv_head, places, S)
            keys, values = _new_rows(x, tl.maximum(token - back, 0), kv_head, anchors, S)
            _store(place, (keys, values), back == 0, S)
            # Another sequence may hold a NaN.
            recent = keys[0], tl.where(new[:, None], values[0], 0.0)
            if S.window:
                new &= back < S.window
            if x.sinks is not None:
                state = with_sinks(state, tl.load(x.sinks + head), True)
            state = _fold(state, to_half(floats), recent, new[None, :], scale)
        else:
            key, newest = tl.arange(0, TILE.keys), last - tl.sum(new.to(tl.int32))
            block = _place(kv, tl.load(pages + begin // PAGE), kv_head, begin, key, S)
            older = _load(block, begin + key <= newest, S)
            await_inputs()
            query = to_half(_queries(x, token + 0 * member, head, S))
            visible = begin + key <= newest
            if S.window:
                visible &= _sees(last, begin + key, S)
            state = _fold(state, query, older, visible[None, :], scale)
            stride, source = (splits - 1) * TILE.keys, (kv, pages, kv_head)
            if begin + stride <= newest:
                limits = (last if S.window else newest) + 0 * member
                blocks = begin + stride, newest, stride
                state = _attend(state, query, limits, source, blocks, scale, S, TILE.keys)
        means, weights = _finish(state, S)
        at = (tl.program_id(2) * splits + split) * S.queries + head
        store_rows(parts.means + at * S.size, means, member < SHARING, S.size)
        tl.store(parts.weights + at, weights, member < SHARING)


@triton.jit(do_not_specialize=["start", *BATCH])
def selected_kernel(
    x: Projected,
    kv: tl.tensor,
    index: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    selected: tl.tensor,
    parts: Splits,
    start: tl.tensor,
    scale: tl.tensor,
    CHOICE: tl.constexpr,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The same over the keys that were selected, all of which have been stored."""
    kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    token = start + tl.program_id(2)
    last, pages = tl.load(index + token), table + tl.load(sequence + token) * table_width
    SHARING: tl.constexpr = S.queries // S.kv
    member = tl.arange(0, max(16, triton.next_power_of_2(SHARING)))
    head = kv_head * SHARING + tl.minimum(member, SHARING - 1)
    query = to_half(_queries(x, token + 0 * member, head, S))
    state = empty_softmax(member.shape[0], S.size)
    if x.sinks is not None:
        state = with_sinks(state, tl.load(x.sinks + head), split == 0)
    for first in range(split * TILE.keys, attended_count(last, CHOICE), splits * TILE.keys):
        places = first + tl.arange(0, TILE.keys)
        page, key, real = attended_rows(selected, token, last, pages, places, CHOICE)
        rows = _load(_place(kv, page, kv_head, key, 0 * key, S), real, S)
        state = _fold(state, query, rows, real[None, :], scale)
    means, weights = _finish(state, S)
    at = (tl.program_id(2) * splits + split) * S.queries + head
    store_rows(parts.means + at * S.size, means, member < SHARING, S.size)
    tl.store(parts.weights + at, weights, member < SHARING)


@triton.jit(do_not_specialize=["index", "start", "splits", "keys"])
def merge_kernel(
    index: tl.tensor,
    parts: Splits,
    out: Operand,
    start: tl.tensor,
    splits: tl.tensor,
    keys: tl.tensor,
    S: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Splits whose first key would lie more than a block past the token have not been written."""
    WIDTH: tl.constexpr = S.queries * S.size
    token, first = start + tl.program_id(1), tl.program_id(0) * COLUMNS
    column, split = first + tl.arange(0, COLUMNS)[None, :], tl.arange(0, MOST_SPLITS)[:, None]
    last = tl.load(index + token)
    if S.window:
        last -= _first_block(last, keys, S)
    used = (split < splits) & ((split - 1) * keys <= last)
    head = (
        first // S.size
        if tl.constexpr(S.size) % COLUMNS == 0
        else tl.minimum(column, WIDTH - 1) // S.size
    )
    await_inputs()
    at = (tl.program_id(1) * splits + split) * S.queries
    weights = tl.load(parts.weights + at + head, used, 0.0)
    means = tl.load(parts.means + at * S.size + column, used & (column < WIDTH), 0.0)
    merged = tl.sum(split_shares(weights, used, 0) * means, 0, keep_dims=True)
    row = token + tl.arange(0, 1)
    store_operand(out, merged, row, row >= 0, first, WIDTH, WIDTH)


def attend(
    tuning: Tuning,
    workspace: Workspace,
    qkv: torch.Tensor,
    heads: Heads,
    kv: torch.Tensor,
    batch: Batch,
    out: Operand,
) -> list[Launch]:
    tokens, width = len(qkv), heads.queries * heads.size
    shape = Shape.of(heads, batch.rotation.shape[1])
    norms = heads.query_norm, heads.key_norm, float(heads.eps)
    x = Projected(qkv, batch.rotation, *norms, heads.sinks)
    inputs, scale = (x, kv, *batch_arguments(batch)), base_two(heads.scale)
    small = tokens <= SMALL_STEP
    take = workspace.array if small else workspace.scratch
    parts = Splits(*(take(*each) for each in split_arrays(heads.queries, heads.size, small)))
    rows, choice = len(parts.means), Choice.of(batch, heads.selected_group)
    short, long = tuning.decode.fitting(heads.size), tuning.prefill.fitting(heads.size)

    def merge(run: range, splits: int, tile: Flash) -> Launch:
        return launch(
            merge_kernel,
            (ceil_div(width, tuning.merged_columns), len(run)),
            *(batch.index, parts, out, run.start, splits, tile.keys),
            S=shape,
            MOST_SPLITS=max(short.splits, long.splits),
            COLUMNS=tuning.merged_columns,
            warps=1,
            registers=128,
            early=True,
        )

    def decode(run: range) -> list[Launch]:
        splits = min(short.splits, rows // max(1, len(run)))
        if heads.window:
            splits = min(splits, 2 + ceil_div(heads.window, short.keys))
        grid, arguments = (heads.kv, splits, len(run)), (*inputs, parts, run.start, scale)
        limit = 168 if heads.size <= 256 and not shape.quantised else 255
        first = launch(
            decode_kernel, grid, *arguments, S=shape, **short.options, registers=limit, early=True
        )
        return [first, merge(run, splits, short)]

    def store(run: range) -> Launch:
        grid = heads.kv, ceil_div(len(run), _STORED_TOKENS.value)
        return launch(store_kv_kernel, grid, *inputs, run.start, run.stop, S=shape)

    def select(run: range) -> list[Launch]:
        splits = min(short.splits, rows // max(1, len(run)))
        grid, arguments = (heads.kv, splits, len(run)), (batch.selected, parts, run.start, scale)
        options = {"CHOICE": choice, "S": shape, **short.options}
        first = launch(selected_kernel, grid, *inputs, *arguments, **options)
        return [store(run), first, merge(run, splits, short)]

    def prefill(span: range, length: int) -> list[Launch]:
        tiles, ends = ceil_div(len(span), long.queries), (span.start, span.stop)
        # A few tokens after a long history would leave most of the GPU idle.
        splits = max(1, min(long.splits, rows // (tiles * long.queries), length // long.split_keys))
        if heads.window:  # the merge could not tell which splits a tile of tokens had written
            splits = 1
        grid, arguments = (heads.queries, tiles, splits), (*inputs, parts, out, *ends, scale)
        return [
            store(span),
            launch(prefill_kernel, grid, *arguments, S=shape, **long.options),
            *([merge(span, splits, long)] if splits > 1 else []),
        ]

    if small:
        return (select if choice else decode)(range(tokens))
    launches, brief = [], []
    for span, length in zip(batch.spans, batch.lengths, strict=True):
        dense = dense_tokens(span, length, choice)
        if dense > SMALL_STEP:
            launches += prefill(span[:dense], length - len(span) + dense)
            span = span[dense:]
        if span:
            brief.append(span)
    # An empty run only compiles the kernels, so that any large step warms up all of them.
    for run in runs(brief, rows // (2 if choice else 16)) or [range(0)]:
        launches += (select if choice else decode)(run)
    return launches

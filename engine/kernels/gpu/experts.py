"""Products with experts in VRAM. A pair is one choice of one token: token * top_k + choice.

A table gives each expert's address. An entry below 1 means that this GPU does not run it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from engine.formats import TrellisFormat
from engine.kernels.gpu.decoders import RowType, row_type
from engine.kernels.gpu.dense import activate, gate_and_up, row_addresses
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace, round_up
from engine.kernels.gpu.operands import Operand, store_operand
from engine.kernels.gpu.products import gemv
from engine.kernels.gpu.ptx import await_inputs, load_words, nanoseconds
from engine.kernels.gpu.tiles import Tuning, ceil_div
from engine.kernels.gpu.workspace import ALIGNMENT
from engine.kernels.ops import (
    NO_VECTORS,
    SMALL_STEP,
    SWIGLU,
    Activation,
    Deferral,
    ExpertVectors,
    ExpertWeights,
    Routing,
)


@dataclass(frozen=True)
class SlotLayout:
    """A slot holds one expert's three matrices as they lie in the file, the gate first.

    Kernels are compiled for it, so it also has the activation that joins them.
    """

    experts: int
    top_k: int
    hidden: int
    inner: int
    up_at: int
    down_at: int
    size: int
    activation: Activation = SWIGLU
    scale_bytes: int = 0  # with which a gate or an up in EXL3 starts, before its bands

    @property
    def offsets(self) -> tuple[int, int, int]:
        return 0, self.up_at, self.down_at

    @staticmethod
    def of(weights: ExpertWeights, top_k: int) -> "SlotLayout":
        gate, up = weights.gate[0], weights.up[0]
        inner, hidden = gate.shape
        size = round_up(weights.bytes_each, ALIGNMENT)
        # Rows come in 32s, so each matrix starts on 32 bytes.
        offsets = gate.nbytes, gate.nbytes + up.nbytes
        scales = gate.format.part_bytes(hidden)[0] if isinstance(gate.format, TrellisFormat) else 0
        sizes = weights.count, top_k, hidden, inner, *offsets, size
        return SlotLayout(*sizes, weights.activation, scales)


@dataclass(frozen=True)
class ExpertType:
    """What kernels need to know of a layer's experts. Tuples are for gate, up and down."""

    layout: SlotLayout
    kinds: tuple[RowType, ...]
    codebooks: tuple[torch.Tensor, ...]
    vectors: ExpertVectors = NO_VECTORS

    @staticmethod
    def of(weights: ExpertWeights, top_k: int, kit: Kit) -> "ExpertType":
        firsts = weights.gate[0], weights.up[0], weights.down[0]
        return ExpertType(
            SlotLayout.of(weights, top_k),
            tuple(row_type(each.format, each.shape[1]) for each in firsts),
            tuple(kit.codebook(each.format) for each in firsts),
            weights.vectors.map(lambda each: kit.place(kit.cpu.dequantise(each))),
        )


@dataclass(frozen=True)
class Mixture:
    """The arguments of one `mix_experts`."""

    x: Operand
    routing: Routing
    scale: float
    out: torch.Tensor
    deferral: Deferral
    router_input: Operand | None = None  # unless the caller routed by itself

    def carry(self, workspace: Workspace) -> torch.Tensor | None:
        """Where deferred sums wait."""
        if not (self.deferral.choices or self.deferral.collects):
            return None
        tokens, hidden = self.out.shape
        return workspace.buffer("gpu.deferred", tokens, hidden, lasting=True)

    def sum_arguments(self, workspace: Workspace) -> tuple[Any, ...]:
        prompt = self.routing.experts.shape[1] - self.deferral.choices
        return self.out, self.carry(workspace), prompt, int(self.deferral.collects)


@triton.jit
def add_sums(
    out: tl.tensor,
    carry: tl.tensor,
    collects: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    now: tl.tensor,
    later: tl.tensor,
) -> None:
    total = tl.load(out + at, inside) + now
    if carry is not None:
        total += tl.load(carry + at, inside & (collects != 0), 0.0)
        tl.debug_barrier()  # several threads may hold one element
        tl.store(carry + at, later, inside)
    tl.store(out + at, total, inside)


@triton.jit
def finish_gated(
    gate: tl.tensor,
    up: tl.tensor,
    vectors: ExpertVectors,
    expert: tl.tensor,
    first: tl.tensor,
    INNER: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """Apply the biases and the activation to a tile of products, from row `first`."""
    if vectors.gate_bias is not None:
        at = expert * INNER + tl.minimum(first + tl.arange(0, gate.shape[1]), INNER - 1)[None, :]
        gate += tl.load(vectors.gate_bias + at)
        up += tl.load(vectors.up_bias + at)
    return activate(gate, up, ACTIVATION)


@triton.jit
def gated_rows(
    x: Operand,
    expert: tl.tensor,
    address: tl.tensor,
    codebooks: tl.tuple,
    vectors: ExpertVectors,
    pairs: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    out: Operand,
    LAYOUT: tl.constexpr,
    TYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile of one expert's gated values, from row `first`, for the wanted ones of `pairs`."""
    matrices = address, address + LAYOUT.up_at
    x_rows = tl.where(wanted, pairs // LAYOUT.top_k, -1)
    INNER: tl.constexpr = LAYOUT.inner
    gate, up = gate_and_up(x, x_rows, matrices, codebooks, first, INNER, TYPES, TILE)
    ACTIVATION: tl.constexpr = LAYOUT.activation
    y = finish_gated(gate, up, vectors, expert, first, INNER, ACTIVATION)
    store_operand(out, y, pairs, wanted, first, INNER, INNER)


@triton.jit
def finish_down(
    y: tl.tensor, vectors: ExpertVectors, expert: tl.tensor, rows: tl.tensor, HIDDEN: tl.constexpr
) -> tl.tensor:
    """Apply the bias and scale to down products, to whose shape `expert` and `rows` broadcast."""
    if vectors.down_bias is not None:
        y += tl.load(vectors.down_bias + expert * HIDDEN + tl.minimum(rows, HIDDEN - 1))
    if vectors.scale is not None:
        y *= tl.load(vectors.scale + expert)
    return y


@triton.jit
def expert_gated_kernel(
    x: Operand,
    table: tl.tensor,
    codebooks: tl.tuple,
    vectors: ExpertVectors,
    routed: tl.tensor,
    out: Operand,
    LAYOUT: tl.constexpr,
    TYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    await_inputs()
    expert = tl.load(routed + tl.program_id(1))
    address = tl.load(table + expert)
    if address > 0:
        pairs, first = tl.program_id(1) + tl.arange(0, 1), tl.program_id(0) * TILE.rows
        gated_rows(
            x,
            expert,
            address,
            codebooks,
            vectors,
            pairs,
            pairs >= 0,
            first,
            out,
            LAYOUT,
            TYPES,
            TILE,
        )


@triton.jit(do_not_specialize=["prompt_choices", "collects"])
def expert_down_kernel(
    inner: Operand,
    table: tl.tensor,
    codebook: tl.tensor,
    vectors: ExpertVectors,
    routed: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    carry: tl.tensor,
    prompt_choices: tl.tensor,
    collects: tl.tensor,
    clock: tl.tensor,
    LAYOUT: tl.constexpr,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Add a tile of rows of all of one token's experts. `clock`, if any, gains the time."""
    HIDDEN: tl.constexpr = LAYOUT.hidden
    token, rows = tl.program_id(1), tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)
    choice = tl.arange(0, TILE.tokens)[None, :]
    pairs = token * LAYOUT.top_k + tl.minimum(choice, LAYOUT.top_k - 1)
    expert = load_words((routed + pairs).to(tl.int64), 1, ".cg")[0]
    weight = load_words((weights + pairs).to(tl.int64), 1, ".cg")[0].to(tl.float32, bitcast=True)
    low, high = load_words((table + expert).to(tl.int64), 2, ".cg")
    address = high.to(tl.int64) << 32 | low.to(tl.uint32).to(tl.int64)
    held = (address > 0) & (choice < LAYOUT.top_k)
    # An absent expert takes the activations for its weights, as they stay in the cache.
    stand_in = inner.quants if TYPE.quantised else inner.floats
    down = tl.where(held, address + LAYOUT.down_at, stand_in.to(tl.int64))
    addresses = row_addresses(down, tl.where(held, rows[:, None], 0), HIDDEN, TYPE)
    y = gemv(inner, pairs[:, :, None], addresses[:, :, None], codebook.to(tl.int64), TYPE, TILE)
    y = finish_down(y, vectors, expert, rows[:, None], HIDDEN)
    y, later = tl.where(held, weight * y, 0.0), 0.0
    if carry is not None:
        later = scale * tl.sum(tl.where(choice < prompt_choices, 0.0, y), 1)
        y = tl.where(choice < prompt_choices, y, 0.0)
    add_sums(
        out, carry, collects, token * HIDDEN + rows, rows < HIDDEN, scale * tl.sum(y, 1), later
    )
    if clock is not None:  # noqa: SIM102  (Triton settles this one when it compiles)
        if (tl.program_id(0) == tl.num_programs(0) - 1) & (token == tl.num_programs(1) - 1):
            tl.atomic_add(clock, nanoseconds(), sem="relaxed")


def inner_operand(workspace: Workspace, kind: ExpertType, tokens: int) -> Operand:
    """The gated values, with a row for each pair."""
    inner = workspace.operand("gpu.expert_inner", tokens, kind.layout.top_k * kind.layout.inner)
    return inner._replace(floats=None) if tokens > SMALL_STEP or kind.kinds[2].quantised else inner


def gated(
    tuning: Tuning, kind: ExpertType, table: torch.Tensor, work: Mixture, inner: Operand
) -> Launch:
    layout, tile = kind.layout, tuning.gated(1, kind.kinds[0])
    return launch(
        expert_gated_kernel,
        (ceil_div(layout.inner, tile.rows), work.routing.experts.numel()),
        *(work.x, table, kind.codebooks[:2], kind.vectors, work.routing.experts, inner),
        LAYOUT=layout,
        TYPES=kind.kinds[:2],
        early=True,
        **tile.options,
    )


def down(
    tuning: Tuning,
    workspace: Workspace,
    kind: ExpertType,
    table: torch.Tensor,
    work: Mixture,
    inner: Operand,
    clock: torch.Tensor | None = None,
) -> Launch:
    layout, routing = kind.layout, work.routing
    tile = tuning.expert_down(layout.top_k, kind.kinds[2])
    return launch(
        expert_down_kernel,
        (ceil_div(layout.hidden, tile.rows), len(work.out)),
        *(inner, table, kind.codebooks[2], kind.vectors, routing.experts, routing.weights),
        *(float(work.scale), *work.sum_arguments(workspace), clock),
        LAYOUT=layout,
        TYPE=kind.kinds[2],
        early=True,
        **tile.options,
    )

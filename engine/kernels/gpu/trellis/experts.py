"""Experts in small steps, a pair at a time, and in large ones, a tile of one expert's pairs."""

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.experts import ExpertType, Mixture, add_sums, finish_down
from engine.kernels.gpu.grouped import Grouped, store_results
from engine.kernels.gpu.launch import Launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand
from engine.kernels.gpu.ptx import await_inputs, nanoseconds
from engine.kernels.gpu.tiles import Tuning, power_of_two
from engine.kernels.gpu.trellis.levels import BLOCK
from engine.kernels.gpu.trellis.product import GEMV, Part, Product, Work, locate, results, share
from engine.kernels.ops import ExpertVectors


@triton.jit(do_not_specialize=["prompt_choices", "collects"])
def trellis_mix_kernel(
    work: Work,
    sums: tl.tensor,
    vectors: ExpertVectors,
    weights: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    carry: tl.tensor,
    prompt_choices: tl.tensor,
    collects: tl.tensor,
    clock: tl.tensor,
    TOP_K: tl.constexpr,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Add a band of all of one token's experts. `clock`, if any, gains the time."""
    HIDDEN: tl.constexpr = PARTS[0].outputs
    await_inputs()
    band, token, choice = tl.program_id(0), tl.program_id(1), tl.arange(0, ROWS)
    pairs = token * TOP_K + tl.minimum(choice, TOP_K - 1)
    expert = tl.load(work.routed + pairs)
    slot = tl.load(work.table + expert)
    held, columns = (slot > 0) & (choice < TOP_K), band * BLOCK + tl.arange(0, BLOCK)
    y = results(sums, pairs, held, band, locate(work, slot, band, PARTS)[1], S)
    y = finish_down(y, vectors, expert[:, None], columns[None, :], HIDDEN)
    y, later = tl.where(held[:, None], scale * tl.load(weights + pairs)[:, None] * y, 0.0), 0.0
    if carry is not None:
        later = tl.sum(tl.where(choice[:, None] < prompt_choices, 0.0, y), 0)
        y = tl.where(choice[:, None] < prompt_choices, y, 0.0)
    add_sums(out, carry, collects, token * HIDDEN + columns, columns < HIDDEN, tl.sum(y, 0), later)
    if clock is not None:  # noqa: SIM102  (Triton settles this one when it compiles)
        if (band == S.bands - 1) & (token == tl.num_programs(1) - 1):
            tl.atomic_add(clock, nanoseconds(), sem="relaxed")


@triton.jit(do_not_specialize=["wave"])
def trellis_results_kernel(
    work: Work,
    wave: tl.tensor,
    sums: tl.tensor,
    vectors: ExpertVectors,
    weights: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = PARTS[0].outputs
    expert, slot, pairs, wanted = share(work, wave, tl.program_id(1), S, ROWS)
    if slot > 0:
        band = tl.program_id(0)
        columns = band * BLOCK + tl.arange(0, BLOCK)
        y = results(sums, pairs, wanted, band, locate(work, slot, band, PARTS)[1], S)
        y = finish_down(y, vectors, expert, columns[None, :], HIDDEN)
        store_results(out, y, weights, pairs, wanted, columns, HIDDEN)


def _products(workspace: Workspace, kind: ExpertType, tokens: int) -> tuple[Product, Product]:
    """That of the gates and ups, and that of the downs."""
    layout, top_k = kind.layout, kind.layout.top_k
    sides = zip(
        kind.kinds, (layout.inner, layout.inner, layout.hidden), layout.offsets, strict=True
    )
    *both, down = (Part.of(each, outputs, at=at) for each, outputs, at in sides)
    sizes = {"experts": layout.experts, "top_k": top_k}
    return (
        Product(workspace, both, layout.hidden, tokens, readers=top_k, **sizes),
        Product(workspace, [down], layout.inner, tokens, **sizes),
    )


def small_step(
    workspace: Workspace,
    kind: ExpertType,
    table: torch.Tensor,
    work: Mixture,
    inner: Operand,
    clock: torch.Tensor | None = None,
) -> tuple[list[Launch], list[Launch]]:
    """The launches that fill `inner`, and those that go on from there."""
    (tokens, top_k), routing = work.routing.experts.shape, work.routing
    both, down = _products(workspace, kind, tokens)
    pairs = Work(table=table, routed=routing.experts), 0, tokens * top_k
    mix = down.by_block(
        trellis_mix_kernel,
        (down.shape.bands, tokens),
        power_of_two(top_k),
        *(pairs[0], down.sums, kind.vectors, routing.weights, float(work.scale)),
        *(*work.sum_arguments(workspace), clock),
        TOP_K=top_k,
    )
    gating = [
        both.turn(*pairs, 1, work.x.floats),
        both.multiply(*pairs, GEMV),
        both.activate(*pairs, 1, inner, kind.layout.activation, kind.vectors),
    ]
    return gating, [down.turn(*pairs, 1, inner.floats), down.multiply(*pairs, GEMV), mix]


class TrellisGrouped(Grouped):
    def __init__(
        self,
        tuning: Tuning,
        workspace: Workspace,
        kind: ExpertType,
        work: Mixture,
        counts: torch.Tensor,
    ) -> None:
        super().__init__(tuning, workspace, kind, work, counts)
        self._both, self._down = _products(workspace, kind, len(work.out))

    def wave(
        self, table: torch.Tensor, waves: torch.Tensor, number: int, pairs_each: float, tiles: int
    ) -> list[Launch]:
        kind, both, down, inner = self._kind, self._both, self._down, self._inner
        tile = self._tuning.expert_gemm_for(pairs_each, kind.kinds[2])
        pairs = Work(table=table, groups=self.groups, waves=waves), number, tiles
        ends = down.sums, kind.vectors, self._work.routing.weights, self.results
        return [
            both.turn(*pairs, tile.tokens, self._work.x.halves),
            both.multiply(*pairs, tile),
            both.activate(*pairs, tile.tokens, inner, kind.layout.activation, kind.vectors),
            down.turn(*pairs, tile.tokens, inner.halves),
            down.multiply(*pairs, tile),
            down.by_block(
                trellis_results_kernel, (down.shape.bands, tiles), tile.tokens, *pairs[:2], *ends
            ),
        ]


def grouping(kind: ExpertType) -> type[Grouped]:
    return TrellisGrouped if kind.kinds[0].trellis else Grouped

"""The kernels and the description that products with dense matrices and with experts share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from engine.formats import TRELLIS_BLOCK
from engine.kernels.gpu.decoders import RowType
from engine.kernels.gpu.experts import finish_gated
from engine.kernels.gpu.grouped import group_tile
from engine.kernels.gpu.hadamard import hadamard
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand, store_operand, to_half
from engine.kernels.gpu.ptx import await_inputs, prefetch
from engine.kernels.gpu.tiles import Tile, ceil_div
from engine.kernels.gpu.trellis.levels import BLOCK, PLANE, STEP, gemm, gemv
from engine.kernels.gpu.workspace import trellis_arrays
from engine.kernels.ops import NO_VECTORS, SMALL_STEP, Activation, ExpertVectors

GEMV = Tile(1, TRELLIS_BLOCK, lanes=4, warps=4, prefetch=64, registers=96)
# Sums wait times this, so that an expert's largest fit in float16.
_SUM_SCALE = tl.constexpr(1 / 16)


@dataclass(frozen=True)
class Part:
    """One of the matrices that read the same inputs."""

    bits: int
    codebook: str
    outputs: int
    lead: int
    at: int  # in an expert's slot
    scale_bytes: int
    band_bytes: int
    first_band: int = 0  # these two count those of the parts before it
    first_column: int = 0

    @staticmethod
    def of(kind: RowType, outputs: int, lead: int = 0, at: int = 0) -> "Part":
        assert kind.trellis
        sizes = kind.trellis.part_bytes(kind.inputs)
        return Part(kind.trellis.bits, kind.trellis.codebook, outputs, lead, at, *sizes)


@dataclass(frozen=True)
class Shape:
    inputs: int
    padded: int
    bands: int
    splits: int
    experts: int  # or 0
    readers: int  # adjacent rows that have the same inputs


class Work(NamedTuple):
    """Which matrices multiply which rows: tokens, or else pairs as in experts.py.

    Kernels also get a `number`: of tokens for `matrices`, and of the wave for `groups`.
    """

    matrices: Any = None  # one for each part; or else experts' addresses in `table`
    table: Any = None
    routed: Any = None  # in a small step
    groups: Any = None  # with `waves`, in a large one
    waves: Any = None


@triton.jit
def share(
    work: Work, number: tl.tensor, index: tl.tensor, S: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """A tile's expert; its slot, below 1 if there is nothing to do; its rows; and which count."""
    rows = index * ROWS + tl.arange(0, ROWS)
    if work.matrices is not None:
        expert, slot, wanted = 0, tl.full((), 1, tl.int64), rows < number
    elif work.routed is not None:
        expert, wanted = tl.load(work.routed + index), rows >= 0
        slot = tl.load(work.table + expert)
    else:
        expert, rows, wanted = group_tile(work.groups, work.waves, number, index, S.experts, ROWS)
        slot = tl.load(work.table + expert, expert < S.experts, 0)
    return expert, slot, rows.to(tl.int64), wanted


@triton.jit
def _matrix(work: Work, slot: tl.tensor, PARTS: tl.constexpr, PART: tl.constexpr) -> tl.tensor:
    if work.matrices is not None:
        return work.matrices[PART].to(tl.int64)
    else:  # noqa: RET505  (Triton also compiles what follows a return)
        return slot + PARTS[PART].at


@triton.jit
def locate(work: Work, slot: tl.tensor, band: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """The part that has this one of all the bands, and the band's address."""
    part, address = 0, 0
    for i in tl.static_range(len(PARTS)):
        own = tl.cast(band - PARTS[i].first_band, tl.int64)
        start = _matrix(work, slot, PARTS, i) + PARTS[i].scale_bytes + own * PARTS[i].band_bytes
        part, address = tl.where(own >= 0, i, part), tl.where(own >= 0, start, address)
    return part, address


@triton.jit
def _scales(address: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A row of them for each address."""
    starts = tl.multiple_of(address.to(tl.pointer_type(tl.float16)), 16)
    return tl.load(starts[:, None] + tl.arange(0, BLOCK)[None, :], wanted[:, None], 0.0)


@triton.jit
def results(
    sums: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    band: tl.tensor,
    address: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK] of a band that lies at that address, or at one for each row."""
    at = sums + (rows[:, None] * (S.splits * S.bands) + band) * BLOCK + tl.arange(0, BLOCK)[None, :]
    scales, total = _scales(address + rows * 0, wanted), 0.0
    for split in tl.static_range(tl.constexpr(S.splits)):
        total += tl.load(at + split * S.bands * BLOCK, wanted[:, None], 0.0).to(tl.float32)
    return hadamard(total, BLOCK) * (scales.to(tl.float32) / _SUM_SCALE)


@triton.jit(do_not_specialize=["number"])
def trellis_inputs_kernel(
    work: Work,
    number: tl.tensor,
    x: tl.tensor,
    turned: tl.tensor,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    await_inputs()
    _, slot, rows, wanted = share(work, number, tl.program_id(1), S, ROWS)
    if slot > 0:
        first = tl.program_id(0) * BLOCK
        columns = first + tl.arange(0, BLOCK)[None, :]
        at = x + (rows // S.readers)[:, None] * S.inputs + columns
        values = tl.load(at, wanted[:, None] & (columns < S.inputs), 0.0).to(tl.float32)
        for i in tl.static_range(len(PARTS)):
            scales = _scales(_matrix(work, slot, PARTS, i) + 2 * first + rows * 0, wanted)
            place = turned + (rows[:, None] * len(PARTS) + i) * S.padded + columns
            tl.store(place, to_half(hadamard(values * scales, BLOCK)), wanted[:, None])


@triton.jit(do_not_specialize=["number"])
def trellis_product_kernel(
    work: Work,
    number: tl.tensor,
    turned: tl.tensor,
    sums: tl.tensor,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    KINDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`KINDS` has the first part of each run that shares a format, and then their count."""
    program, split = tl.program_id(0), tl.program_id(1)
    if S.experts > 0:  # Neighbours share their inputs.
        await_inputs()
        TILES: tl.constexpr = S.bands * BLOCK.value // TILE.rows
        index, top = program // TILES, program % TILES * TILE.rows
    else:  # They share their weights.
        indices = 1 if TILE.tokens == 1 else tl.cdiv(number, TILE.tokens)
        index, top = program % indices, program // indices * TILE.rows
    _, slot, rows, wanted = share(work, number, index, S, TILE.tokens)
    if slot > 0:
        part, band = locate(work, slot, top // BLOCK, PARTS)
        planes, blocks = band + 2 * BLOCK, S.padded // BLOCK
        first, stop = split * blocks // S.splits * BLOCK, (split + 1) * blocks // S.splits * BLOCK
        y = tl.full((TILE.tokens, TILE.rows), 0, tl.float32)
        for i in tl.static_range(len(KINDS) - 1):
            if len(KINDS) == 2 or (part >= KINDS[i]) & (part < KINDS[i + 1]):
                starts = (rows * len(PARTS) + part) * S.padded
                y = _multiply(
                    turned,
                    starts,
                    wanted,
                    planes,
                    top % BLOCK,
                    first,
                    stop,
                    tl.constexpr(PARTS[KINDS[i]].bits),
                    tl.constexpr(PARTS[KINDS[i]].codebook),
                    TILE,
                )
        y *= _SUM_SCALE
        at = sums + (rows[:, None] * S.splits + split) * (S.bands * BLOCK) + top
        y = to_half(y) if sums.dtype.element_ty == tl.float16 else y
        tl.store(at + tl.arange(0, TILE.rows)[None, :], y, wanted[:, None])


@triton.jit
def _multiply(
    turned: tl.tensor,
    starts: tl.tensor,
    wanted: tl.tensor,
    planes: tl.tensor,
    top: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    BITS: tl.constexpr,
    CODEBOOK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    if TILE.prefetch > 0:
        own = planes + first // STEP * (BITS * PLANE)
        prefetch(own, BLOCK // STEP * BITS * PLANE, TILE.prefetch)
    turned += await_inputs()
    if TILE.tensor_cores:
        starts = tl.multiple_of(turned + starts, 16)
        y = gemm(starts, wanted, planes, top, first, stop, BITS, CODEBOOK, TILE)
    else:
        y = gemv((turned + tl.sum(starts)).to(tl.int64), planes, first, stop, BITS, CODEBOOK)
    return y


@triton.jit(do_not_specialize=["number"])
def trellis_gated_kernel(
    work: Work,
    number: tl.tensor,
    sums: tl.tensor,
    vectors: ExpertVectors,
    out: Operand,
    ACTIVATION: tl.constexpr,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    INNER: tl.constexpr = PARTS[0].outputs
    await_inputs()
    expert, slot, rows, wanted = share(work, number, tl.program_id(1), S, ROWS)
    if slot > 0:
        bands = tl.program_id(0), tl.program_id(0) + PARTS[1].first_band
        gate = results(sums, rows, wanted, bands[0], locate(work, slot, bands[0], PARTS)[1], S)
        up = results(sums, rows, wanted, bands[1], locate(work, slot, bands[1], PARTS)[1], S)
        first = bands[0] * BLOCK
        y = finish_gated(gate, up, vectors, expert, first, INNER, ACTIVATION)
        store_operand(out, y, rows, wanted, first, INNER, INNER)


class Product:
    """Working memory for some parts' product with a step's rows, and its launches.

    Each of those takes the work, its number, and how many tiles of rows it has.
    """

    def __init__(
        self,
        workspace: Workspace,
        parts: Sequence[Part],
        inputs: int,
        tokens: int,
        *,
        experts: int = 0,
        top_k: int = 0,
        readers: int = 1,
    ) -> None:
        placed, bands, columns = [], 0, 0
        for part in parts:
            placed.append(replace(part, first_band=bands, first_column=columns))
            bands += ceil_div(part.lead + part.outputs, TRELLIS_BLOCK)
            columns += part.outputs
        arrays = trellis_arrays(tokens, top_k, inputs, len(parts), bands)
        self.turned, self.sums = (workspace.scratch(*each) for each in arrays)
        sizes = inputs, self.turned.shape[2], bands, self.sums.shape[1]
        self.parts, self.shape = tuple(placed), Shape(*sizes, experts, readers)
        self.early = tokens <= SMALL_STEP

    def by_block(
        self, kernel: Any, grid: tuple[int, int], rows: int, *arguments: Any, **constants: Any
    ) -> Launch:
        """For a kernel whose programs each transform a block of so many rows."""
        constants |= {"S": self.shape, "PARTS": self.parts, "ROWS": rows}
        warps = min(rows, 8 if rows > 32 else 4)
        return launch(kernel, grid, *arguments, warps=warps, early=self.early, **constants)

    def turn(self, work: Work, number: int, tiles: int, rows: int, x: torch.Tensor) -> Launch:
        grid = self.shape.padded // TRELLIS_BLOCK, tiles
        return self.by_block(trellis_inputs_kernel, grid, rows, work, number, x, self.turned)

    def multiply(self, work: Work, number: int, tiles: int, tile: Tile) -> Launch:
        tile = replace(tile, rows=min(tile.rows, TRELLIS_BLOCK), lanes=min(tile.lanes, 4))
        formats = [(part.bits, part.codebook) for part in self.parts]
        changes = (i for i in range(1, len(formats)) if formats[i] != formats[i - 1])
        return launch(
            trellis_product_kernel,
            (tiles * self.shape.bands * TRELLIS_BLOCK // tile.rows, self.shape.splits),
            *(work, number, self.turned, self.sums),
            S=self.shape,
            PARTS=self.parts,
            KINDS=(0, *changes, len(formats)),
            early=self.early,
            **tile.options,
        )

    def activate(
        self,
        work: Work,
        number: int,
        tiles: int,
        rows: int,
        out: Operand,
        activation: Activation,
        vectors: ExpertVectors = NO_VECTORS,
    ) -> Launch:
        """For a gate and an up."""
        grid, arguments = (self.shape.bands // 2, tiles), (work, number, self.sums, vectors, out)
        return self.by_block(trellis_gated_kernel, grid, rows, *arguments, ACTIVATION=activation)

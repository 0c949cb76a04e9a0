"""How work is divided among programs and threads. Fixed rules: nothing is tuned at run time."""

from dataclasses import dataclass, replace
from typing import Any

from engine.kernels.gpu.decoders import RowType
from engine.kernels.gpu.workspace import (
    EXPANDED_TOKENS,
    LARGE_LATENT_SPLITS,
    LATENT_SPLITS,
    MAX_SPLITS,
    SMALL_LATENT_ROWS,
)
from engine.kernels.ops import SMALL_STEP

# A lone float matrix of at most this many rows may be a router, whose near ties need float32.
ROUTER_ROWS = 512
# Up to this many rows, more programs gain more than sharing activations between rows does.
_FEW_ROWS = 8192


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class Tile:
    """One program's share of a matrix product."""

    tokens: int
    rows: int
    # Of a row, a loop step takes this many units in a GEMV, and groups of 32 in a GEMM.
    lanes: int
    warps: int
    stages: int = 1
    unroll: int = 1
    # Adjacent units that one thread of a GEMV takes, which can then share their loads.
    span: int = 1
    prefetch: int = 0
    # Whether weights are the left operand of a GEMM, which suits few tokens.
    flipped: bool = False
    # Unless it is given a limit, ptxas saves registers by waiting for one load after another.
    registers: int | None = None
    tensor_cores: bool = False
    float32: bool = False
    # The same bits on every card. Tensor cores round differently from one generation to the next.
    portable: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """For `launch`."""
        sizes = {"warps": self.warps, "stages": self.stages, "registers": self.registers}
        return {"TILE": self, "fused": not self.portable, **sizes}


@dataclass(frozen=True)
class Flash:
    """One program's share of attention."""

    queries: int  # tokens of one head, or heads of one token
    keys: int  # at a time
    warps: int
    stages: int
    splits: int = 1  # the most programs that share a query's keys
    split_keys: int = 1  # and the fewest keys that are worth a split

    @property
    def options(self) -> dict[str, Any]:
        return {"TILE": self, "warps": self.warps, "stages": self.stages}

    def fitting(self, head_size: int) -> "Flash":
        """Wide heads take half as much at a time, to fit in a GeForce's shared memory."""
        if head_size <= 128:
            return self
        return replace(self, queries=max(16, self.queries // 2), keys=self.keys // 2)


_DENSE_GEMM = Tile(tokens=128, rows=128, lanes=2, warps=8, stages=3, tensor_cores=True)
_SMALL_GEMM = replace(_DENSE_GEMM, tokens=64, rows=64, warps=4, stages=2)
_EXPERT_GEMMS = (
    replace(_SMALL_GEMM, tokens=32, rows=128, flipped=True),
    replace(_DENSE_GEMM, warps=4, flipped=True),
)
_ROUTER_GEMM = replace(_SMALL_GEMM, float32=True)
_PORTABLE_GEMM = replace(_ROUTER_GEMM, tokens=16, rows=32, lanes=1, portable=True)


@dataclass(frozen=True)
class Tuning:
    gemv_warps: int = 4
    gemv_lanes: int = 64
    gemv_rows_per_thread: int = 2
    gemv_unroll: int = 2
    gemv_registers: int | None = 80
    gated_rows: int = 32  # whole groups, since a program rounds its own outputs
    gated_warps: int = 16
    gated_lanes: int = 16
    gated_registers: int | None = 64
    down_warps: int = 4
    down_lanes: int = 8
    down_rows_per_thread: int = 2
    dense_gemm: Tile = _DENSE_GEMM
    expert_gemms: tuple[Tile, ...] = _EXPERT_GEMMS
    router_gemm: Tile = _ROUTER_GEMM
    portable_gemm: Tile = _PORTABLE_GEMM
    # For ranks, which must all choose the same experts.
    portable_routers: bool = False
    decode: Flash = Flash(16, 64, 4, 3, MAX_SPLITS)
    prefill: Flash = Flash(64, 64, 4, 2, 8, 1024)
    merged_columns: int = 32
    absorb_gemm: Tile = Tile(16, 128, 4, 4, flipped=True, tensor_cores=True)
    latent_decode: Flash = Flash(16, 32, 4, 3, LATENT_SPLITS)
    latent_values_gemm: Tile = Tile(32, 32, 8, 4, tensor_cores=True)
    expand_gemm: Tile = _DENSE_GEMM
    latent_prefill: Flash = Flash(64, 32, 4, 3)
    expanded_tokens: int = EXPANDED_TOKENS
    # A row of at most this many columns is all-reduced by one program, which also does the waiting.
    reduce_columns: int = 8192
    reduce_warps: int = 32
    # How a large all-reduce is cut, which all ranks must do alike.
    chunks: int = 8
    least_chunk_bytes: int = 1 << 20
    chunks_ahead: int = 2

    def linear(self, tokens: int, kind: RowType, outputs: int, stacked: bool) -> Tile:
        router = not (stacked or kind.quantised) and outputs <= ROUTER_ROWS
        portable = self.portable_routers and not stacked and outputs <= ROUTER_ROWS
        if tokens > SMALL_STEP and portable:
            return self.portable_gemm
        if tokens > SMALL_STEP:
            return self.router_gemm if router else self.dense_gemm
        # A router has few rows, so each gets many threads.
        lanes = _lanes(kind, 256 if router else self.gemv_lanes)
        warps = max(self.gemv_warps, lanes // 32)
        few = router or (tokens == 1 and outputs <= _FEW_ROWS)
        rows = 32 * warps // lanes * max(1, self.gemv_rows_per_thread // (2 if few else 1))
        tile = self._gemv(tokens, rows, lanes, warps, self.gemv_registers)
        return replace(tile, portable=True) if portable else tile

    def latent_splits(self, tokens: int) -> int:
        several = LARGE_LATENT_SPLITS if tokens > SMALL_STEP else SMALL_LATENT_ROWS // SMALL_STEP
        return min(self.latent_decode.splits, LATENT_SPLITS if tokens == 1 else several)

    def expert_gemm_for(self, rows_per_expert: float, kind: RowType, gated: bool = False) -> Tile:
        """One of `expert_gemms`, with half the rows if it serves a gate and an up together."""
        fits = (tile for tile in self.expert_gemms if rows_per_expert <= 0.75 * tile.tokens)
        tile = next(fits, self.expert_gemms[-1])
        return replace(tile, rows=tile.rows // 2) if gated else tile

    def gated(self, tokens: int, kind: RowType, outputs: int = 0) -> Tile:
        if tokens > SMALL_STEP:
            return replace(self.dense_gemm, rows=self.dense_gemm.rows // 2)
        lanes = _lanes(kind, self.gated_lanes)
        return self._gemv(
            tokens, self.gated_rows, lanes, min(self.gated_warps, lanes), self.gated_registers
        )

    def expert_down(self, top_k: int, kind: RowType) -> Tile:
        """For small steps: a token's experts lie along the tile's first axis."""
        choices, lanes = power_of_two(top_k), _lanes(kind, self.down_lanes)
        rows = max(1, 32 * self.down_warps // (choices * lanes)) * self.down_rows_per_thread
        return Tile(
            choices,
            rows,
            lanes,
            self.down_warps,
            unroll=self.gemv_unroll,
            registers=self.gemv_registers,
        )

    def _gemv(self, tokens: int, rows: int, lanes: int, warps: int, registers: int | None) -> Tile:
        if tokens == 1:
            return Tile(1, rows, lanes, warps, unroll=self.gemv_unroll, registers=registers)
        return Tile(4, rows, lanes, warps)


def _lanes(kind: RowType, most: int) -> int:
    """The most threads for a row that leave at most a quarter of them idle."""
    units, lanes = kind.inputs // kind.unit, most
    while 3 * ceil_div(units, lanes) * lanes > 4 * units:
        lanes //= 2
    return lanes

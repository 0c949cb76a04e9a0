"""How work is divided among programs and threads. Fixed rules: nothing is tuned at run time."""

from dataclasses import dataclass, field, replace
from typing import Any

from triton import knobs
from triton.language import target_info

from engine.kernels.gpu.decoders import RowType
from engine.kernels.gpu.workspace import (
    BRIEF_STEP,
    EXPANDED_TOKENS,
    LARGE_LATENT_SPLITS,
    LATENT_SPLITS,
    MAX_SPLITS,
    SMALL_LATENT_ROWS,
)
from engine.kernels.ops import SMALL_STEP

# A lone float matrix of at most this many rows may be a router, whose near ties need float32.
ROUTER_ROWS = 512
_TALL_ROWS = 32768
_NARROW_MLP = 4096
# Prefetching costs instructions, and gains only for programs that start before their inputs exist.
_PREFETCHED_BYTES = 8 << 20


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
    # If not 0, a GEMV first asks for its weights to be brought into L2, in pieces of these bytes.
    prefetch: int = 0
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
        """Wide heads take less at a time, to fit in a GeForce's shared memory."""
        if head_size <= 128:
            return self
        times = power_of_two(head_size) // 128
        return replace(
            self, queries=max(16, self.queries // times), keys=max(16, self.keys // times)
        )


def _large_gemm() -> Tile:
    """Two programs fit on a multiprocessor, so that one multiplies while the other decodes."""
    target = None if knobs.runtime.interpret else target_info.current_target()
    if target and target.arch == 90:  # its operands stay in shared memory, which spares registers
        return Tile(128, 128, lanes=2, warps=8, stages=3, registers=128, tensor_cores=True)
    return Tile(128, 64, lanes=2, warps=4, stages=3, tensor_cores=True)


_BRIEF_GEMM = Tile(32, 32, lanes=8, warps=4, stages=2, tensor_cores=True)
_ROUTER_GEMM = Tile(64, 32, lanes=2, warps=4, stages=4, tensor_cores=True, float32=True)
_PORTABLE_GEMM = replace(_ROUTER_GEMM, tokens=16, rows=32, lanes=1, stages=2, portable=True)
_EXPERT_GEMM = Tile(64, 128, lanes=2, warps=4, stages=2, tensor_cores=True)


@dataclass(frozen=True)
class Tuning:
    gemv_warps: int = 4
    gemv_lanes: int = 64
    gemv_rows_per_thread: int = 1  # doubled for tall matrices, and for slow decoders
    gemv_registers: int | None = 80
    gated_rows: int = 32  # whole groups, since a program rounds its own outputs
    gated_warps: int = 16
    gated_lanes: int = 16
    gated_registers: int | None = 64
    down_warps: int = 8
    down_lanes: int = 32
    down_rows: int = 4
    dense_gemm: Tile = field(default_factory=_large_gemm)
    brief_gemm: Tile = _BRIEF_GEMM
    expert_gemms: tuple[Tile, ...] = field(default_factory=lambda: (_EXPERT_GEMM, _large_gemm()))
    router_gemm: Tile = _ROUTER_GEMM
    portable_gemm: Tile = _PORTABLE_GEMM
    # For ranks, which must all choose the same experts.
    portable_routers: bool = False
    decode: Flash = Flash(16, 64, 4, 3, MAX_SPLITS)
    prefill: Flash = Flash(64, 64, 4, 2, 8, 1024)
    merged_columns: int = 32
    absorb_gemm: Tile = Tile(16, 64, 4, 4, tensor_cores=True)
    latent_decode: Flash = Flash(16, 32, 4, 3, LATENT_SPLITS)
    latent_values_gemm: Tile = Tile(32, 32, 4, 2, 2, tensor_cores=True)
    expand_gemm: Tile = field(default_factory=lambda: replace(_large_gemm(), warps=8))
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
        narrow = not stacked and outputs <= ROUTER_ROWS
        router, portable = narrow and not kind.quantised, narrow and self.portable_routers
        if tokens > SMALL_STEP:
            if portable or router:
                return self.portable_gemm if portable else self.router_gemm
            return self.brief_gemm if narrow else self._gemm(tokens)
        # In these two formats, neighbouring units have their bits in the same bytes.
        span = 2 if tokens == 1 and kind.name in ("Q2_K", "Q3_K") else 1
        slow = _is_slow(kind)
        # A router has few rows, so each gets many threads.
        lanes = _lanes(kind, 256 if router else self.gemv_lanes // (2 if slow else 1), span)
        warps = max(self.gemv_warps, lanes // 32)
        # A thread's rows share its activations, but fewer programs keep fewer loads in flight.
        tall = not router and (tokens > 1 or outputs > (_TALL_ROWS // 4 if slow else _TALL_ROWS))
        each = self.gemv_rows_per_thread * (2 if tall else 1)
        if slow and tokens == 1 and span == 1:
            each *= 2
        tile = Tile(4, 32 * warps // lanes * each, lanes, warps, portable=portable)
        if tokens > 1:
            return tile
        return replace(
            tile,
            tokens=1,
            unroll=1 if slow else 2,
            span=span,
            prefetch=32 if outputs * kind.row_bytes <= _PREFETCHED_BYTES else 0,
            registers=self.gemv_registers,
        )

    def latent_splits(self, tokens: int) -> int:
        several = LARGE_LATENT_SPLITS if tokens > SMALL_STEP else SMALL_LATENT_ROWS // SMALL_STEP
        return min(self.latent_decode.splits, LATENT_SPLITS if tokens == 1 else several)

    def expansion(self, head_size: int) -> Tile:
        """A program makes whole heads, and a wide one's sums alone fill a limit on registers."""
        return self.expand_gemm if head_size <= 128 else replace(self.expand_gemm, registers=None)

    def expert_gemm_for(self, rows_per_expert: float, kind: RowType, gated: bool = False) -> Tile:
        """One of `expert_gemms`, with half the rows if it serves a gate and an up together."""
        fits = (tile for tile in self.expert_gemms if rows_per_expert <= 0.75 * tile.tokens)
        tile = next(fits, self.expert_gemms[-1])
        return replace(tile, rows=tile.rows // 2) if gated else tile

    def gated(self, tokens: int, kind: RowType, outputs: int | None = None) -> Tile:
        """`outputs` is for a lone MLP. Experts give several times as many programs."""
        if tokens > SMALL_STEP:
            tile = self._gemm(tokens)
            return replace(tile, rows=max(32, tile.rows // 2))
        threads = 2 if tokens == 1 and outputs and outputs <= _NARROW_MLP else 1
        lanes = _lanes(kind, self.gated_lanes * threads)
        tile = Tile(4, self.gated_rows, lanes, min(self.gated_warps * threads, lanes))
        if tokens > 1:
            return tile
        return replace(tile, tokens=1, unroll=2, registers=self.gated_registers)

    def expert_down(self, top_k: int, kind: RowType) -> Tile:
        """For small steps: a token's experts take the place of the tile's tokens."""
        choices, units = power_of_two(top_k), kind.inputs // kind.unit
        # Short rows fill few threads, which then each take more of one row and fewer rows.
        short = units < self.down_lanes and not _is_slow(kind)
        lanes = _lanes(kind, self.down_lanes // 4 if short else self.down_lanes)
        warps = min(self.down_warps, max(1, choices * lanes // 32))
        rows, unroll = (self.down_rows // 2, 3) if short else (self.down_rows, 1)
        return Tile(choices, rows, lanes, warps, unroll=unroll, registers=self.gemv_registers)

    def sizes_to_compile(self, tokens: int) -> tuple[int, ...]:
        """Other sizes of step whose dense kernels this one warms up."""
        return (BRIEF_STEP + 1,) if SMALL_STEP < tokens <= BRIEF_STEP else ()

    def _gemm(self, tokens: int) -> Tile:
        return self.brief_gemm if tokens <= BRIEF_STEP else self.dense_gemm


def _is_slow(kind: RowType) -> bool:
    """Whether decoding, and not VRAM, limits a GEMV."""
    return kind.name.startswith(("IQ", "MXFP4", "NVFP4", "Q2_K", "Q3_K"))


def _lanes(kind: RowType, most: int, span: int = 1) -> int:
    """The most threads for a row that leave at most a quarter of them idle."""
    units, lanes = kind.inputs // kind.unit // span, most
    while 3 * ceil_div(units, lanes) * lanes > 4 * units:
        lanes //= 2
    return lanes

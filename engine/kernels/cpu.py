"""The CPU back end: ops are appended to a native program, which then runs without Python."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple
from itertools import accumulate, compress

import numpy as np
import psutil

from engine.errors import EngineError
from engine.formats import FORMATS, Format, cpu_codebook
from engine.kernels.cpu_residuals import CpuResiduals
from engine.kernels.exchange import Exchange
from engine.kernels.mapped_files import MappedFiles
from engine.kernels.ops import (
    NO_DEFERRAL,
    PAGE_TOKENS,
    SWIGLU,
    Activation,
    Batch,
    CompressedHeads,
    Deferral,
    DeltaHeads,
    ExpertShare,
    ExpertWeights,
    Gating,
    Heads,
    IndexHeads,
    LatentHeads,
    Pooling,
    Routing,
)
from engine.kernels.paging import PagedLayer, Pager
from engine.kernels.residual_ops import ResidualOps
from engine.native import native
from engine.weights import StoredTensor

INSTRUCTION_SETS = ("amx", "avx512_bf16", "avx512", "avx_vnni", "avx2", "plain")
_LARGE_PAGE = 2 << 20
_ARENA_PIECE = 64 << 20


def best_instruction_set() -> str:
    """The best that this CPU has, up to the cap in WINDLASS_ISA."""
    cap = os.environ.get("WINDLASS_ISA") or INSTRUCTION_SETS[0]
    if cap not in INSTRUCTION_SETS:
        raise EngineError(f"WINDLASS_ISA is {cap!r}. Use one of {', '.join(INSTRUCTION_SETS)}.")
    allowed = INSTRUCTION_SETS[INSTRUCTION_SETS.index(cap) :]
    return next(name for name in native.instruction_sets() if name in allowed)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    if not array.flags.c_contiguous:
        raise ValueError("only contiguous arrays can be copied")
    return array.reshape(-1).view(np.uint8)


def _native_keys(pooling: Pooling, pages: np.ndarray, batch: Batch) -> native.PooledKeys:
    rotary = pooling.rotary or range(batch.rotation.shape[1])
    return native.PooledKeys(
        (pooling.size, pooling.group, pooling.turned.start, len(pooling.turned)),
        (rotary.start, len(rotary)),
        pooling.overlaps,
        pooling.interleaved,
        (pooling.norm, pooling.norm_bias, pooling.gate_bias),
        pooling.eps,
        pages,
        batch.index,
        batch.sequence,
        batch.page_table,
        batch.rotation,
    )


class CpuOps:
    """Buffers and operands are numpy arrays."""

    def __init__(
        self,
        threads: int,
        processors: Sequence[int] = (),
        step_tokens: int = 512,
        *,
        pools: int = 1,
        copy_to_large_pages: bool = False,
        paged_share: float | None = None,
        instruction_set: str | None = None,
        exchange: Exchange | None = None,
    ) -> None:
        self._exchange = exchange
        self.instruction_set = instruction_set or best_instruction_set()
        self.processor = native.Processor(threads, list(processors), self.instruction_set, pools)
        self.files = MappedFiles()
        # A large page lies on one node, and would hold several pools' rows.
        self.large_pages = pools == 1
        self.pager = None
        if paged_share is not None:
            self.pager = Pager(paged_share, self.large_pages, self.processor.place_pages)
        self._step_tokens = step_tokens
        self._copy_to_large_pages = copy_to_large_pages
        self._arena = np.zeros(0, np.uint8)
        # Reading more ahead than RAM holds would only push out what was read before.
        self._room_to_prefetch = psutil.virtual_memory().available
        self._buffers: dict[tuple[str, int, str], np.ndarray] = {}
        self._program = native.Program(self.processor)
        self.residuals: ResidualOps = CpuResiduals(
            self.processor, lambda: self._program, self.buffer
        )

    def rounds_to_bytes(self, format: Format) -> bool:
        """Whether products of many tokens do so with its weights."""
        return self.instruction_set == "avx512_bf16" and format.block_weights == 256

    # Loading

    def vector(self, *stored: StoredTensor) -> np.ndarray:
        return np.concatenate([self.dequantise(each).ravel() for each in stored])

    def dequantise(self, stored: StoredTensor) -> np.ndarray:
        out = np.empty(stored.shape, np.float32)
        rows = out.reshape(-1, stored.shape[-1])
        self.row_reader(stored)(np.arange(len(rows), dtype=np.int32), rows)
        return out

    def row_reader(
        self, stored: StoredTensor, scale: float = 1.0
    ) -> Callable[[np.ndarray, np.ndarray], None]:
        """Return read(rows, out), which decodes rows from the file at once, outside any step."""
        if stored.format.band_rows > 1:  # whose rows cannot be decoded one by one
            stored = stored.recoded(FORMATS["F32"])
        matrix = self.matrix_from(self.files.bytes(stored), stored.format, stored.shape)
        return lambda rows, out: self.processor.dequantise_rows(matrix, rows, scale, out)

    def matrix(self, stored: StoredTensor) -> native.Matrix:
        return self._load([stored], self.weight_bytes([stored]))[0]

    def expert_bank(
        self, weights: ExpertWeights, top_k: int, share: ExpertShare
    ) -> native.ExpertBank:
        ids = [*share.held, *share.on_host]
        projections = weights.gate, weights.up, weights.down
        tensors = [projection[expert] for projection in projections for expert in ids]
        matrices = self._load(tensors, self.expert_bytes(tensors))
        gate, up, down = (matrices[i * len(ids) : (i + 1) * len(ids)] for i in range(3))
        bank = self.bank_from(weights, ids, gate, up, down)
        if self.pager:
            self.pager.add_layer(bank, weights, top_k, ids)
        if paged := self.paged(bank):
            paged.load()
        return bank

    def router(
        self,
        stored: StoredTensor,
        gating: Gating,
        bank: native.ExpertBank,
        bias: np.ndarray | None = None,
    ) -> Callable[[np.ndarray, Routing], None]:
        weights = [self.matrix(stored)]
        weights[0].forbid_rounding()  # which would change the choice of experts

        def route(x: np.ndarray, out: Routing) -> None:
            logits = self.buffer("router_logits", len(x), stored.shape[0])
            self.linear(x, weights, logits, bias=bias)
            self.route(logits, gating, out)

        if paged := self.paged(bank):
            paged.set_router(route, stored.shape[0] // gating.groups * gating.kept_groups)
        return route

    def kv_pages(self, pages: int, heads: Heads | LatentHeads | Pooling) -> np.ndarray:
        return self.allocate((pages, PAGE_TOKENS * heads.token_bytes // 2), "uint16")

    def matrix_from(
        self, data: np.ndarray, format: Format, shape: Sequence[int], lead: int = 0
    ) -> native.Matrix:
        """A matrix on those very bytes, which it keeps alive. `lead` is as in StoredTensor."""
        rows, columns = math.prod(shape[:-1]), shape[-1]
        name = "Q4_512" if format.shares_scales else format.name
        return native.Matrix(self.processor, name, data, rows, columns, cpu_codebook(format), lead)

    def bank_from(
        self, weights: ExpertWeights, ids: Sequence[int], *gate_up_down: Sequence[native.Matrix]
    ) -> native.ExpertBank:
        """Those of the experts, on matrices that are already loaded."""
        gate, up, down = gate_up_down
        vectors = weights.vectors.map(lambda each: self.dequantise(each).reshape(weights.count, -1))
        activation = astuple(weights.activation)
        return native.ExpertBank(weights.count, ids, gate, up, down, activation, vectors)

    def place(self, arrays: Sequence[np.ndarray]) -> None:
        """Put each pool's rows of some matrices on its NUMA node.

        Call it on fresh memory in normal pages, before filling or pinning that.
        """
        self.processor.place_pages(arrays)

    def paged(self, bank: native.ExpertBank) -> PagedLayer | None:
        return self.pager.layers.get(bank) if self.pager else None

    def expert_bytes(self, tensors: Sequence[StoredTensor]) -> list[np.ndarray]:
        """If experts are paged, their bank must then be given to the pager."""
        return self.pager.stand_ins(tensors) if self.pager else self.weight_bytes(tensors)

    def _load(
        self, tensors: Sequence[StoredTensor], arrays: Sequence[np.ndarray]
    ) -> list[native.Matrix]:
        pairs = zip(arrays, tensors, strict=True)
        return [self.matrix_from(data, each.format, each.shape, each.lead) for data, each in pairs]

    def weight_bytes(self, tensors: Sequence[StoredTensor]) -> list[np.ndarray]:
        """Copies where the plan has room for them or the file's layout differs, else mappings."""
        copied = [self._copy_to_large_pages or not stored.in_place for stored in tensors]
        to_copy = list(compress(tensors, copied))
        # One allocation for all: a process may have fewer mappings than a large model has experts.
        starts = [0, *accumulate(-(-stored.nbytes // 64) * 64 for stored in to_copy)]
        memory = self._take_from_arena(starts[-1])
        copies = [memory[at : at + each.nbytes] for at, each in zip(starts, to_copy, strict=False)]
        self.place(copies)
        self.files.read(zip(to_copy, copies, strict=True))
        filled = iter(copies)
        return [
            next(filled) if copy else self._map(each)
            for each, copy in zip(tensors, copied, strict=True)
        ]

    def _map(self, stored: StoredTensor) -> np.ndarray:
        self._room_to_prefetch -= stored.nbytes
        if self._room_to_prefetch > 0:
            self.files.prefetch(stored)
        return self.files.bytes(stored)

    def _take_from_arena(self, size: int) -> np.ndarray:
        if size > _ARENA_PIECE // 8:
            return native.allocate(size, self.large_pages)
        if size > len(self._arena):
            self._arena = native.allocate(_ARENA_PIECE, self.large_pages)
        taken, self._arena = self._arena[:size], self._arena[size:]
        return taken

    # Working memory

    def layer(self, tokens: int) -> AbstractContextManager[None]:
        return nullcontext()

    def buffer(self, name: str, tokens: int, width: int, dtype: str = "float32") -> np.ndarray:
        dtype = "float32" if dtype == "narrow" else dtype
        key = name, width, dtype
        if key not in self._buffers:
            self._buffers[key] = self.allocate((self._step_tokens, width), dtype)
        return self._buffers[key][:tokens]

    def operand(self, name: str, tokens: int, width: int) -> np.ndarray:
        return self.buffer(name, tokens, width)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return native.allocate(size, size >= _LARGE_PAGE).view(dtype).reshape(shape)

    host_array = allocate

    # Ops

    def upload(self, source: np.ndarray, out: np.ndarray) -> None:
        self._program.copy(_as_bytes(source), _as_bytes(out))

    download = upload

    def add_rows(self, source: np.ndarray, out: np.ndarray) -> None:
        self._program.add(source, out)

    def take_rows(self, x: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        self._program.take_rows(x, rows, out)

    def rms_norm(self, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray) -> None:
        self._program.rms_norm(x, weight, eps, out)

    def norm_parts(self, x: np.ndarray, weights: Sequence[np.ndarray], eps: float) -> None:
        self._program.norm_parts(x, weights, eps)

    def add_normed(
        self, x: np.ndarray, weight: np.ndarray, eps: float, scale: float, out: np.ndarray
    ) -> None:
        self._program.add_normed(x, weight, eps, scale, out)

    def soft_cap(self, x: np.ndarray, cap: float) -> None:
        self._program.soft_cap(x, cap)

    def linear(
        self,
        x: np.ndarray,
        weights: Sequence[native.Matrix],
        out: np.ndarray,
        *,
        bias: np.ndarray | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        self._program.linear(x, weights, bias, scale, accumulate, out)

    def linear_by_group(
        self, x: np.ndarray, weights: native.Matrix, groups: int, out: np.ndarray
    ) -> None:
        rows = len(x) * groups
        self._program.linear_by_head(x.reshape(rows, -1), weights, groups, out.reshape(rows, -1))

    def gated(
        self,
        x: np.ndarray,
        gate: native.Matrix,
        up: native.Matrix,
        out: np.ndarray,
        activation: Activation = SWIGLU,
    ) -> None:
        self._program.gated(x, gate, up, astuple(activation), out)

    def attention(
        self, qkv: np.ndarray, heads: Heads, kv: np.ndarray, batch: Batch, out: np.ndarray
    ) -> None:
        rotary = heads.rotary or range(batch.rotation.shape[1])
        self._program.attention(
            qkv,
            heads.queries,
            heads.kv,
            heads.size,
            heads.scale,
            heads.interleaved,
            heads.query_norm,
            heads.key_norm,
            heads.eps,
            heads.window,
            heads.sinks,
            heads.norms_values,
            heads.keys_are_values,
            (rotary.start, len(rotary)),
            (heads.cache.keys, heads.cache.values),
            kv,
            batch.index,
            batch.sequence,
            batch.page_table,
            batch.rotation,
            batch.selected,
            heads.selected_group,
            out,
        )

    def latent_attention(
        self,
        queries: np.ndarray,
        latents: np.ndarray,
        heads: LatentHeads,
        kv: np.ndarray,
        batch: Batch,
        out: np.ndarray,
    ) -> None:
        self._program.latent_attention(
            queries,
            latents,
            (heads.queries, heads.plain, heads.rotated, heads.value, heads.latent),
            heads.scale,
            heads.interleaved,
            heads.latent_norm,
            heads.eps,
            heads.keys,
            heads.values,
            (heads.cache.keys, heads.cache.values),
            kv,
            batch.index,
            batch.sequence,
            batch.page_table,
            batch.rotation,
            batch.selected,
            heads.selected_group,
            out,
        )

    def pool_keys(
        self,
        projected: np.ndarray,
        pooling: Pooling,
        pages: np.ndarray,
        states: np.ndarray | None,
        batch: Batch,
    ) -> None:
        self._program.pool_keys(
            projected, _native_keys(pooling, pages, batch), states, batch.passes
        )

    def select_keys(
        self,
        queries: np.ndarray,
        weights: np.ndarray,
        heads: IndexHeads,
        pages: np.ndarray,
        batch: Batch,
    ) -> None:
        self._program.select_keys(
            queries,
            weights if heads.weighted else None,
            heads.query_norm,
            _native_keys(heads.keys, pages, batch),
            batch.selected,
        )

    def compressed_attention(
        self,
        queries: np.ndarray,
        rows: np.ndarray,
        heads: CompressedHeads,
        window: np.ndarray,
        pages: np.ndarray | None,
        batch: Batch,
        out: np.ndarray,
    ) -> None:
        self._program.compressed_attention(
            queries,
            rows,
            (heads.queries, heads.window, heads.rotary.start, len(heads.rotary)),
            heads.scale,
            (heads.row_norm, heads.sinks),
            heads.eps,
            window.view(np.uint16),
            batch.passes,
            _native_keys(heads.keys, pages, batch) if heads.keys and pages is not None else None,
            batch.index,
            batch.sequence,
            batch.page_table,
            batch.rotation,
            batch.selected if heads.selects else None,
            out,
        )

    def delta_rule(
        self,
        projected: np.ndarray,
        heads: DeltaHeads,
        states: np.ndarray,
        batch: Batch,
        out: np.ndarray,
        apart: Sequence[np.ndarray] = (),
    ) -> None:
        gates, times = apart or (None, None)
        convolved = (2 * heads.keys + heads.values) * heads.size
        self._program.delta_rule(
            projected,
            (heads.keys, heads.values, heads.size),
            heads.tiled,
            (heads.convolution, heads.decay_rates, heads.decay_bias, heads.norm),
            heads.eps,
            heads.sigmoid_gates,
            heads.least_decay,
            gates,
            times,
            states,
            batch.passes,
            self.buffer("mixed", len(out), convolved + heads.values + len(heads.decay_bias)),
            out,
        )

    def sigmoid_gate(self, gates: np.ndarray, x: np.ndarray) -> None:
        self._program.sigmoid_gate(gates, x)

    def route(self, logits: np.ndarray, gating: Gating, out: Routing) -> None:
        self._program.route(
            logits,
            gating.normalise,
            gating.sigmoid,
            gating.bias,
            gating.groups,
            gating.kept_groups,
            gating.group_leaders,
            gating.root_softplus,
            out.experts,
            out.weights,
        )

    def mix_experts(
        self,
        x: np.ndarray,
        bank: native.ExpertBank,
        routing: Routing,
        scale: float,
        out: np.ndarray,
        *,
        meanwhile: Callable[[], None] | None = None,
        deferral: Deferral = NO_DEFERRAL,
    ) -> None:
        def mix(first: int, count: int, sums: np.ndarray) -> None:
            self._program.mix_experts(
                x, bank, routing.experts, routing.weights, first, count, scale, sums
            )

        self.announce(x, bank, routing.experts)
        # Nothing is awaited here, so deferring only gives the same result as on a GPU.
        prompt = routing.experts.shape[1] - deferral.choices
        mix(0, prompt, out)
        if deferral.collects:
            self._program.add(self.buffer("deferred_experts", *out.shape), out)
        if deferral.choices:
            deferred = self.buffer("deferred_experts", *out.shape)
            self.clear(deferred)
            mix(prompt, deferral.choices, deferred)
        if meanwhile:
            meanwhile()

    def announce(self, x: np.ndarray, bank: native.ExpertBank, experts: np.ndarray) -> None:
        """Start reading the paged experts of this routing, and those that are likely to follow."""
        if paged := self.paged(bank):
            paged.announce(self._program, x, experts)

    def clear(self, out: np.ndarray) -> None:
        self._program.clear(out)

    def all_reduce(self, x: np.ndarray, routing: Routing | None) -> None:
        if self._exchange is None:
            raise ValueError("an all-reduce needs an exchange")
        experts = routing.experts if routing else None
        self._program.all_reduce(self._exchange.mailbox, self._exchange.rank, experts, x)

    # Running

    def claim_kv(self, pages: int) -> None:
        """Pages that were never written take no RAM anyway."""

    def expert_counts(self) -> None:
        return None

    def run(self, step: Callable[[], None]) -> None:
        self.record(step)()

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        self._program = native.Program(self.processor)
        step()
        return self._program.run

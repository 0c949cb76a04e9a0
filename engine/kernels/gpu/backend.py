"""The op interface on a GPU. Ops add launches to a trace, which `run` or `record` carries out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from engine.kernels.cpu import CpuOps
from engine.kernels.exchange import Exchange
from engine.kernels.gpu import (
    attention,
    compressed_attention,
    dense,
    embedding,
    latent_attention,
    sampling,
    waits,
)
from engine.kernels.gpu import rows as row_ops
from engine.kernels.gpu.addition import add
from engine.kernels.gpu.by_group import linear_by_group
from engine.kernels.gpu.cache.hand_off import time_hand_offs
from engine.kernels.gpu.cache.layer import CachedLayer
from engine.kernels.gpu.decoders import row_type
from engine.kernels.gpu.dense import Matrix
from engine.kernels.gpu.driver import Driver
from engine.kernels.gpu.experts import Mixture
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.mixtures import ExpertBank, Mixtures
from engine.kernels.gpu.operands import Operand
from engine.kernels.gpu.peers import Peers
from engine.kernels.gpu.pooling import pool_keys
from engine.kernels.gpu.recurrent import delta_rule
from engine.kernels.gpu.rescaling import add_normed, norm_parts, sigmoid_gate, soft_cap
from engine.kernels.gpu.residuals import GpuResiduals
from engine.kernels.gpu.routers import fuse_norms
from engine.kernels.gpu.routing import route
from engine.kernels.gpu.selection import select_keys
from engine.kernels.gpu.tiles import Tuning
from engine.kernels.gpu.trellis import dense as trellis
from engine.kernels.gpu.wait_choice import preferred_wait
from engine.kernels.gpu.waits import Trace
from engine.kernels.ops import (
    NO_DEFERRAL,
    PAGE_TOKENS,
    SMALL_STEP,
    SWIGLU,
    Activation,
    Batch,
    CompressedHeads,
    Deferral,
    DeltaHeads,
    ExpertCounts,
    ExpertShare,
    ExpertWeights,
    Gating,
    Heads,
    IndexHeads,
    LatentHeads,
    Pooling,
    Routing,
)
from engine.kernels.residual_ops import ResidualOps
from engine.weights import StoredTensor


class GpuOps:
    """`reserve` is the VRAM to take at once: what the plan counts, less the CUDA context.

    `transient` is the part of it for large steps, which the expert cache has between them.
    `wait` forces "spin" or "host" for recorded steps. Ranks spin only if all of them would.
    """

    def __init__(
        self,
        index: int,
        cpu: CpuOps,
        step_tokens: int,
        reserve: int = 0,
        *,
        transient: int = 0,
        wait: str | None = None,
        exchange: Exchange | None = None,
        driver: Driver | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        if driver is None:
            from engine.kernels.gpu.cuda_driver import CudaDriver

            driver = CudaDriver(index)
        self.tuning = replace(tuning or Tuning(), portable_routers=exchange is not None)
        self.kit = kit = Kit(driver, cpu, self.tuning, step_tokens, reserve, transient)
        self.driver, self.stream, self.pinned, self.arena = (
            driver,
            kit.stream,
            kit.pinned,
            kit.arena,
        )
        self.mixtures = Mixtures(kit)
        self.residuals: ResidualOps = GpuResiduals(
            kit.workspace, cpu.residuals, lambda each: self._trace.add(each)
        )
        self.spin_seconds = waits.SPIN_SECONDS
        # Measured when the first experts are left in RAM: seconds for a round trip.
        self.hand_offs: dict[str, float] = {}
        self._forced_wait = wait or waits.forced_method()
        self._workspace, self._spins = kit.workspace, kit.spins
        self._large_layers, self._runs_while_tracing = 0, False
        self._kv: list[torch.Tensor] = []
        self._peers = None
        if exchange:
            self._peers = Peers(exchange, self.stream, self._spins, self.pinned, self._workspace)
        self._trace = self._new_trace()

    @property
    def wait_method(self) -> str:
        """This rank's choice."""
        untimed = "spin" if self._peers else "host"
        return self._forced_wait or (preferred_wait(self.hand_offs) if self.hand_offs else untimed)

    @property
    def time_outs(self) -> int:
        """How many steps were run again because a spin gave up."""
        return self._spins.time_outs

    # Loading

    def vector(self, *stored: StoredTensor) -> torch.Tensor:
        values = [self.kit.cpu.dequantise(each).ravel() for each in stored]
        return self.kit.place(np.concatenate(values))

    def matrix(self, stored: StoredTensor) -> Matrix:
        return self.kit.matrix(stored)

    def expert_bank(self, weights: ExpertWeights, top_k: int, share: ExpertShare) -> ExpertBank:
        bank, cache = self.mixtures.add_layer(weights, top_k, share), self.mixtures.cache
        if cache and not self.hand_offs and not self._forced_wait:
            self.hand_offs = time_hand_offs(self.kit, self._new_trace(), cache.small_steps.mailbox)
        return bank

    def router(
        self,
        stored: StoredTensor,
        gating: Gating,
        bank: ExpertBank,
        bias: torch.Tensor | None = None,
    ) -> Callable[[Operand, Routing], None]:
        router = self.mixtures.add_router(stored, gating, bank, bias)
        if isinstance(bank, CachedLayer) and not bank.drafts:
            bank.store.add_router(stored, gating, bias)
        return lambda x, out: self.mixtures.route(self._trace, router, bank, x, out)

    def row_decoder(
        self, stored: StoredTensor, scale: float
    ) -> Callable[[np.ndarray, torch.Tensor], None]:
        kind, codebook = row_type(stored.format, stored.shape[1]), self.kit.codebook(stored.format)

        def decode(source: np.ndarray, out: torch.Tensor) -> None:
            with self._workspace.layer():
                packed = self.buffer("gpu.packed_rows", len(out), kind.row_bytes // 4, "int32")
                self.upload(source, packed)
                self._trace.add(embedding.unpack(packed, kind, codebook, scale, out))

        return decode

    def kv_pages(self, pages: int, heads: Heads | LatentHeads | Pooling) -> torch.Tensor:
        halves = PAGE_TOKENS * heads.token_bytes // 2
        self._kv.append(self.allocate((pages, halves), "float16"))
        return self._kv[-1]

    # Working memory

    @contextmanager
    def layer(self, tokens: int) -> Iterator[None]:
        if self.mixtures.cache and tokens > SMALL_STEP:
            self.mixtures.cache.begin_large_step(self._trace, tokens)
        with self._workspace.layer():
            yield
        self._large_layers += tokens > SMALL_STEP
        # A small step would restock the cache at each advance, under experts that are in use.
        if self._runs_while_tracing and tokens > SMALL_STEP:
            self._trace.extent = self._workspace.peak
            self._trace.advance()

    def buffer(self, name: str, tokens: int, width: int, dtype: str = "float32") -> torch.Tensor:
        return self._workspace.buffer(name, tokens, width, dtype)

    def operand(self, name: str, tokens: int, width: int) -> Operand:
        return self._workspace.operand(name, tokens, width)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return self.arena.allocate(shape, dtype)

    def host_array(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        return self.pinned.zeros(shape, dtype, "a step's inputs and outputs")

    # Ops

    def upload(self, source: np.ndarray, out: torch.Tensor) -> None:
        self._trace.add(
            row_ops.copy(self.pinned.alias(source, torch.int32), out, _words(source, out))
        )

    def download(self, source: torch.Tensor, out: np.ndarray) -> None:
        self._trace.add(
            row_ops.copy(source, self.pinned.alias(out, torch.int32), _words(out, source))
        )

    def add_rows(self, source: np.ndarray, out: torch.Tensor) -> None:
        self._trace.add(add(self.pinned.alias(source, torch.float32), out))

    def take_rows(self, x: torch.Tensor, rows: torch.Tensor, out: torch.Tensor) -> None:
        self._trace.add(row_ops.take_rows(x, rows, out))

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float, out: Operand) -> None:
        self._trace.add(row_ops.rms_norm(x, weight, eps, out))

    def norm_parts(self, x: torch.Tensor, weights: Sequence[torch.Tensor], eps: float) -> None:
        self._trace.add(*norm_parts(x, weights, eps))

    def add_normed(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, scale: float, out: torch.Tensor
    ) -> None:
        self._trace.add(add_normed(x, weight, eps, scale, out))

    def soft_cap(self, x: torch.Tensor, cap: float) -> None:
        self._trace.add(soft_cap(x, cap))

    def linear(
        self,
        x: Operand,
        weights: Sequence[Matrix],
        out: torch.Tensor,
        *,
        bias: torch.Tensor | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        arguments = x, weights, out, bias, scale, accumulate
        if any(matrix.kind.trellis for matrix in weights):
            self._trace.add(*trellis.linear(self.tuning, self._workspace, *arguments))
        else:
            self._trace.add(*dense.linear(self.tuning, *arguments))

    def linear_by_group(self, x: Operand, weights: Matrix, groups: int, out: Operand) -> None:
        self._trace.add(*linear_by_group(self.tuning, x, weights, groups, out))

    def gated(
        self, x: Operand, gate: Matrix, up: Matrix, out: Operand, activation: Activation = SWIGLU
    ) -> None:
        arguments = x, gate, up, out, activation
        if gate.kind.trellis:
            self._trace.add(*trellis.gated(self.tuning, self._workspace, *arguments))
        else:
            self._trace.add(*dense.gated(self.tuning, *arguments))

    def attention(
        self, qkv: torch.Tensor, heads: Heads, kv: torch.Tensor, batch: Batch, out: Operand
    ) -> None:
        self._trace.add(*attention.attend(self.tuning, self._workspace, qkv, heads, kv, batch, out))

    def latent_attention(
        self,
        queries: torch.Tensor,
        latents: torch.Tensor,
        heads: LatentHeads,
        kv: torch.Tensor,
        batch: Batch,
        out: Operand,
    ) -> None:
        arguments = queries, latents, heads, kv, batch, out
        self._trace.add(*latent_attention.attend(self.tuning, self._workspace, *arguments))

    def pool_keys(
        self,
        projected: torch.Tensor,
        pooling: Pooling,
        pages: torch.Tensor,
        states: torch.Tensor | None,
        batch: Batch,
    ) -> None:
        self._trace.add(*pool_keys(projected, pooling, pages, states, batch))

    def select_keys(
        self,
        queries: torch.Tensor,
        weights: torch.Tensor,
        heads: IndexHeads,
        pages: torch.Tensor,
        batch: Batch,
    ) -> None:
        self._trace.add(*select_keys(self._workspace, queries, weights, heads, pages, batch))

    def compressed_attention(
        self,
        queries: torch.Tensor,
        rows: torch.Tensor,
        heads: CompressedHeads,
        window: torch.Tensor,
        pages: torch.Tensor | None,
        batch: Batch,
        out: Operand,
    ) -> None:
        arguments = queries, rows, heads, window, pages, batch, out
        self._trace.add(*compressed_attention.attend(self._workspace, *arguments))

    def delta_rule(
        self,
        projected: torch.Tensor,
        heads: DeltaHeads,
        states: torch.Tensor,
        batch: Batch,
        out: Operand,
        apart: Sequence[torch.Tensor] = (),
    ) -> None:
        self._trace.add(*delta_rule(self._workspace, projected, heads, states, batch, out, apart))

    def sigmoid_gate(self, gates: torch.Tensor, x: Operand) -> None:
        self._trace.add(sigmoid_gate(gates, x))

    def route(self, logits: torch.Tensor, gating: Gating, out: Routing) -> None:
        self._trace.add(route(logits, gating, out))

    def mix_experts(
        self,
        x: Operand,
        bank: ExpertBank,
        routing: Routing,
        scale: float,
        out: torch.Tensor,
        *,
        meanwhile: Callable[[], None] | None = None,
        deferral: Deferral = NO_DEFERRAL,
    ) -> None:
        work = Mixture(x, routing, scale, out, deferral)
        self.mixtures.mix(self._trace, bank, work, meanwhile or (lambda: None))
        if len(out) == 1:
            fuse_norms(self._trace.segments)

    def sample(self, logits: torch.Tensor, draws: torch.Tensor, out: torch.Tensor) -> None:
        self._trace.add(*sampling.sample(self._workspace, logits, draws, out))

    def clear(self, out: torch.Tensor) -> None:
        self._trace.add(row_ops.clear(out))

    def all_reduce(self, x: torch.Tensor, routing: Routing | None) -> None:
        trace, peers = self._trace, self._peers
        if peers is None:
            raise ValueError("an all-reduce needs an exchange")
        offer, wait, add = peers.reduction(self.tuning, x, routing, trace.allowance)
        trace.add(offer)
        trace.await_peers(peers, wait)
        trace.add(*add)
        trace.needs_host |= len(x) > SMALL_STEP

    # Running

    def claim_kv(self, pages: int) -> None:
        if cache := self.mixtures.cache:
            cache.settle(self._kv)
            cache.claim_kv(pages)

    def expert_counts(self) -> ExpertCounts | None:
        return self.mixtures.cache.counts() if self.mixtures.cache else None

    def trace(self, step: Callable[[], None]) -> Trace:
        self._trace, cache = self._new_trace(), self.mixtures.cache
        if cache:
            cache.settle(self._kv)
            self._trace.prepare = partial(cache.prepare, self._trace)
        self._workspace.begin_step()
        step()
        self._trace.extent = self._workspace.peak
        return self._trace

    def run(self, step: Callable[[], None]) -> None:
        # The first large step is traced whole, so that its kernels compile side by side.
        self._runs_while_tracing = self._large_layers > 0
        try:
            trace = self.trace(step)
        finally:
            self._runs_while_tracing = False
        waits.run_eagerly(trace)

    def record(self, step: Callable[[], None]) -> waits.Replay:
        trace = self.trace(step)
        waits.run_eagerly(trace)  # kernels cannot be loaded during a capture
        by_host = trace.on_any_rank(trace.needs_host or self.wait_method == "host")
        return waits.METHODS["host" if by_host else "spin"](trace)

    def _new_trace(self) -> Trace:
        return Trace(
            self.stream, self._spins, self.spin_seconds, will_spin=self.wait_method == "spin"
        )


def _words(array: np.ndarray, buffer: torch.Tensor) -> int:
    if array.nbytes != buffer.nbytes or array.nbytes % 4:
        raise ValueError(f"cannot copy between {array.nbytes} and {buffer.nbytes} bytes")
    return array.nbytes // 4

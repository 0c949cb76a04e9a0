"""The op interface on a GPU. Ops add launches to a trace, which `run` or `record` carries out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from engine.formats import Format
from engine.kernels.cpu import CpuOps
from engine.kernels.exchange import Exchange
from engine.kernels.gpu import attention, dense, experts, latent_attention, waits
from engine.kernels.gpu import rows as row_ops
from engine.kernels.gpu.decoders import lookup_table, row_type
from engine.kernels.gpu.dense import Matrix
from engine.kernels.gpu.driver import Driver
from engine.kernels.gpu.experts import SlotLayout, Slots
from engine.kernels.gpu.hand_off import time_hand_offs
from engine.kernels.gpu.mailbox import Mailbox
from engine.kernels.gpu.memory import Arena, Workspace, round_up
from engine.kernels.gpu.operands import Operand, float_rows
from engine.kernels.gpu.peers import Peers
from engine.kernels.gpu.pinned import PinnedMemory, pinning_budget
from engine.kernels.gpu.rounds import Spins
from engine.kernels.gpu.routing import route
from engine.kernels.gpu.staging import PIECE_BYTES, StagingRing
from engine.kernels.gpu.stream import Stream
from engine.kernels.gpu.tiles import Tuning
from engine.kernels.gpu.waits import Trace
from engine.kernels.host_experts import HostExperts
from engine.kernels.ops import (
    NO_DEFERRAL,
    PAGE_TOKENS,
    SMALL_STEP,
    Batch,
    Deferral,
    ExpertShare,
    ExpertWeights,
    Gating,
    Heads,
    LatentHeads,
    Routing,
)
from engine.weights import StoredTensor


@dataclass(frozen=True)
class ExpertBank:
    slots: Slots
    # Where to ask for the experts with no slot, if there are any.
    mailbox: Mailbox | None
    host_layer: int


class GpuOps:
    """`reserve` is the VRAM to take at once: what the plan counts, less the CUDA context.

    `wait` forces "spin" or "host" for recorded steps. Ranks spin only if all of them would.
    """

    def __init__(
        self,
        index: int,
        cpu: CpuOps,
        step_tokens: int,
        reserve: int = 0,
        *,
        wait: str | None = None,
        exchange: Exchange | None = None,
        driver: Driver | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        if driver is None:
            from engine.kernels.gpu.cuda_driver import CudaDriver

            driver = CudaDriver(index)
        self.driver = driver
        self.stream = Stream(driver)
        self.tuning = replace(tuning or Tuning(), portable_routers=exchange is not None)
        self.spin_seconds = waits.SPIN_SECONDS
        # Measured when the first experts are left to the CPU: seconds for a round trip.
        self.hand_offs: dict[str, float] = {}
        self.pinned = PinnedMemory(driver, pinning_budget())
        self.arena = Arena(driver, reserve)
        self._forced_wait = wait or waits.forced_method()
        self._cpu = cpu
        self._step_tokens = step_tokens
        self._ring = StagingRing(self.stream, self.pinned, PIECE_BYTES)
        self._workspace = Workspace(self.arena, step_tokens)
        self._codebooks: dict[Format, torch.Tensor] = {}
        self._mailboxes: dict[tuple[int, int], Mailbox] = {}
        self._spins = Spins(self.arena, self.pinned)
        self._peers = None
        if exchange:
            self._peers = Peers(exchange, self.stream, self._spins, self.pinned, self._workspace)
        self._trace = self._new_trace()

    @property
    def wait_method(self) -> str:
        """This rank's choice."""
        untimed = "spin" if self._peers else "host"
        fastest = min(self.hand_offs, key=self.hand_offs.__getitem__, default=untimed)
        return self._forced_wait or fastest

    @property
    def time_outs(self) -> int:
        """How many steps were run again because a spin gave up."""
        return self._spins.time_outs

    # Loading

    def vector(self, *stored: StoredTensor) -> torch.Tensor:
        return self._place(np.concatenate([self._cpu.dequantise(each).ravel() for each in stored]))

    def matrix(self, stored: StoredTensor) -> Matrix:
        data = self.allocate((stored.nbytes,), "uint8")
        self._load([(0, stored)], data)
        outputs, inputs = stored.shape
        return Matrix(data, self._codebook(stored.format), row_type(stored.format, inputs), outputs)

    def expert_bank(self, weights: ExpertWeights, top_k: int, share: ExpertShare) -> ExpertBank:
        resident = len(share.held)
        matrices = weights.gate, weights.up, weights.down
        firsts = [each[0] for each in matrices]
        up_at, down_at, size = np.cumsum([round_up(each.nbytes, 16) for each in firsts]).tolist()
        data = self.allocate((resident, size), "uint8")
        self._load(
            [
                (slot * size + offset, each[expert])
                for slot, expert in enumerate(share.held)
                for offset, each in zip((0, up_at, down_at), matrices, strict=True)
            ],
            data,
        )
        table = np.full(weights.count, -1, np.int32)
        table[share.held] = range(resident)
        slots = Slots(
            data,
            self._place(table),
            SlotLayout(weights.count, top_k, up_at, down_at, size),
            tuple(row_type(each.format, each.shape[1]) for each in firsts),
            tuple(self._codebook(each.format) for each in firsts),
        )
        if not share.on_host:
            return ExpertBank(slots, None, 0)
        mailbox = self._mailbox(weights.gate[0].shape[1], top_k)
        layer = mailbox.host.add_layer(weights, share.on_host)
        if not self.hand_offs and not self._forced_wait:
            trace = self._new_trace()
            self.hand_offs = time_hand_offs(trace, mailbox, layer, self.arena, self.pinned)
        return ExpertBank(slots, mailbox, layer)

    def kv_pages(self, pages: int, heads: Heads | LatentHeads) -> torch.Tensor:
        if isinstance(heads, LatentHeads):
            return self.allocate((pages, PAGE_TOKENS, heads.latent + heads.rotated), "float16")
        return self.allocate((pages, 2 * heads.kv, PAGE_TOKENS, heads.size), "float16")

    def _load(self, parts: Sequence[tuple[int, StoredTensor]], out: torch.Tensor) -> None:
        files = self._cpu.files
        self._ring.send([(offset, files.bytes(stored)) for offset, stored in parts], out)
        for _, stored in parts:
            files.release(stored)

    def _place(self, values: np.ndarray) -> torch.Tensor:
        out = self.allocate(values.shape, values.dtype.name)
        self._ring.send([(0, values)], out)
        return out

    def _codebook(self, format: Format) -> torch.Tensor:
        if format not in self._codebooks:
            self._codebooks[format] = self._place(lookup_table(format))
        return self._codebooks[format]

    def _mailbox(self, hidden: int, top_k: int) -> Mailbox:
        if (hidden, top_k) not in self._mailboxes:
            host = HostExperts(self._cpu, hidden, top_k, self._step_tokens)
            self._mailboxes[hidden, top_k] = Mailbox(host, hidden, top_k, self._spins)
        return self._mailboxes[hidden, top_k]

    # Working memory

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

    def take_rows(self, x: torch.Tensor, rows: torch.Tensor, out: torch.Tensor) -> None:
        self._trace.add(row_ops.take_rows(x, rows, out))

    def rms_norm(self, x: torch.Tensor, weight: torch.Tensor, eps: float, out: Operand) -> None:
        self._trace.add(row_ops.rms_norm(x, weight, eps, out))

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
        self._trace.add(dense.linear(self.tuning, x, weights, out, bias, scale, accumulate))

    def gated(self, x: Operand, gate: Matrix, up: Matrix, out: Operand) -> None:
        self._trace.add(dense.gated(self.tuning, x, gate, up, out))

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
        trace, slots, mailbox = self._trace, bank.slots, bank.mailbox
        if mailbox:
            trace.add(
                mailbox.post(float_rows(x), routing, slots.table, bank.host_layer, trace.allowance)
            )
        if len(slots.data):
            trace.add(*experts.mix(self.tuning, self._workspace, x, slots, routing, scale, out))
        if meanwhile:
            meanwhile()
        if mailbox:
            trace.await_reply(mailbox)
            trace.add(*mailbox.collect(scale, out))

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

    def trace(self, step: Callable[[], None]) -> Trace:
        self._trace = self._new_trace()
        step()
        return self._trace

    def run(self, step: Callable[[], None]) -> None:
        waits.run_eagerly(self.trace(step))

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        trace = self.trace(step)
        waits.run_eagerly(trace)  # kernels cannot be loaded during a capture
        by_host = trace.on_any_rank(trace.needs_host or self.wait_method == "host")
        return waits.METHODS["host" if by_host else "spin"](trace)

    def _new_trace(self) -> Trace:
        return Trace(self.stream, self._spins, self.spin_seconds)


def _words(array: np.ndarray, buffer: torch.Tensor) -> int:
    if array.nbytes != buffer.nbytes or array.nbytes % 4:
        raise ValueError(f"cannot copy between {array.nbytes} and {buffer.nbytes} bytes")
    return array.nbytes // 4

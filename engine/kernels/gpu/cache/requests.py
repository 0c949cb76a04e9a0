"""Requests to the CPU in a small step: post one, and later collect its reply."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.cpu import CpuOps
from engine.kernels.gpu.cache import orders
from engine.kernels.gpu.cache.orders import Desk, adapt_share, start_clock, stop_clock
from engine.kernels.gpu.experts import SlotLayout
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.operands import Operand, store_operand
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.rounds import (
    ROUND,
    Box,
    Link,
    Spins,
    announce,
    await_round,
    field,
    running,
    slot,
)
from engine.kernels.gpu.rows import row_warps
from engine.kernels.host_experts import CPU, GPU, HEADER, HostExperts

_CPU = tl.constexpr(CPU)
_ROUND, _FETCHED, _LAYER, _TOKENS, _DEFERRED, _COLLECTS, _SPLIT_EXPERT, _SPLIT_ROW, _SCALE = (
    tl.constexpr(place[1]) for place in (HEADER.fields or {}).values()
)


@dataclass(frozen=True)
class Request:
    """Sizes, and the byte offsets that `HostExperts` describes."""

    hidden: int
    inner: int
    top_k: int
    experts_at: int
    weights_at: int
    rows_at: int
    inner_at: int


class Header(NamedTuple):
    layer: Any
    tokens: Any
    deferred: Any
    collects: Any
    scale: Any


@triton.jit
def _asks(desk: Desk) -> tl.tensor:
    return (tl.load(desk.order + orders.SUMS) > 0) | (
        tl.load(desk.order + orders.SPLIT_EXPERT) >= 0
    )


@triton.jit
def post(
    link: Link,
    desk: Desk,
    x: tl.tensor,
    routed: tl.tensor,
    weights: tl.tensor,
    header: Header,
    allowance: tl.tensor,
    BOX: tl.constexpr,
    REQUEST: tl.constexpr,
) -> None:
    """Post the round, with a request if the order has work for the CPU. For one program."""
    number, wanted, asks = tl.load(link.state + ROUND) + 1, running(link), _asks(desk)
    split, split_row = (
        tl.load(desk.order + orders.SPLIT_EXPERT),
        tl.load(desk.order + orders.SPLIT_ROW),
    )
    if wanted & asks:
        request = slot(link, BOX.own, number, BOX)
        choice = tl.arange(0, triton.next_power_of_2(REQUEST.top_k))
        column = tl.arange(0, triton.next_power_of_2(REQUEST.hidden))
        for token in range(header.tokens):
            pairs, chosen = token * REQUEST.top_k + choice, choice < REQUEST.top_k
            at, inside = token * REQUEST.hidden + column, column < REQUEST.hidden
            row, shares = tl.load(x + at, inside), tl.load(weights + pairs, chosen)
            experts = tl.load(routed + pairs, chosen, 0)
            left = (tl.load(desk.table + experts) == orders.ON_CPU) | (experts == split)
            tl.store(field(request, REQUEST.rows_at, tl.float32) + at, row, inside)
            tl.store(field(request, REQUEST.weights_at, tl.float32) + pairs, shares, chosen)
            experts = tl.where(left, experts, -1)
            tl.store(field(request, REQUEST.experts_at, tl.int32) + pairs, experts, chosen)
        tl.store(field(request, _ROUND, tl.int64), number)
        tl.store(field(request, _LAYER, tl.int32), header.layer)
        tl.store(field(request, _TOKENS, tl.int32), header.tokens)
        tl.store(field(request, _DEFERRED, tl.int32), header.deferred)
        tl.store(field(request, _COLLECTS, tl.int32), header.collects)
        tl.store(field(request, _SPLIT_EXPERT, tl.int32), split)
        tl.store(field(request, _SPLIT_ROW, tl.int32), split_row)
        tl.store(field(request, _SCALE, tl.float32), header.scale)
        announce(link, number, allowance, BOX, True)
    elif wanted:
        announce(link, number, allowance, BOX, False)


@triton.jit
def begin_waiting(link: Link, desk: Desk, BOX: tl.constexpr) -> None:
    """Tell the CPU that the GPU has done its share."""
    if _asks(desk):
        start_clock(desk, orders.WAIT_TIME)
        number = tl.load(link.state + ROUND)
        tl.store(field(slot(link, BOX.own, number, BOX), _FETCHED, tl.int64), number)


@triton.jit(do_not_specialize=["tokens"])
def collect_kernel(
    link: Link,
    desk: Desk,
    routed: tl.tensor,
    inner: Operand,
    out: tl.tensor,
    tokens: tl.tensor,
    BOX: tl.constexpr,
    REQUEST: tl.constexpr,
    WARPS: tl.constexpr,
    BEGINS_WAITING: tl.constexpr,
) -> None:
    """Wait for the reply, add its sums to `out`, and complete a split expert's gated values."""
    INNER: tl.constexpr = REQUEST.inner
    await_inputs()
    number, asks, cpu_was_last = tl.load(link.state + ROUND), _asks(desk), 0
    sums, bucket = tl.load(desk.order + orders.SUMS), tl.load(desk.order + orders.BUCKET)
    split = tl.load(desk.order + orders.SPLIT_EXPERT)
    first = tl.load(desk.order + orders.SPLIT_ROW).to(tl.int32) // 32 * 32
    if BEGINS_WAITING:
        begin_waiting(link, desk, BOX)
    if asks:
        if await_round(link, number, BOX, WARPS):
            reply, taken = slot(link, _CPU, number, BOX), 0
            cpu_was_last = tl.load(field(reply, 0, tl.int32), volatile=True)
            choice = tl.arange(0, triton.next_power_of_2(REQUEST.top_k))
            column = tl.arange(0, triton.next_power_of_2(REQUEST.hidden))
            row = tl.arange(0, triton.next_power_of_2(INNER))[None, :]
            for token in range(tokens):
                # Both reads of RAM start before either is used, so they share one round trip.
                at, summed = token * REQUEST.hidden + column, (column < REQUEST.hidden) & (sums > 0)
                theirs = tl.load(
                    field(reply, REQUEST.rows_at, tl.float32) + at, summed, volatile=True
                )
                source = field(reply, REQUEST.inner_at, tl.float32) + taken * (INNER - first) + row
                gated = tl.load(source, (row < INNER - first) & (split >= 0), 0.0, volatile=True)
                pairs = token * REQUEST.top_k + choice
                mine = tl.load(routed + pairs, choice < REQUEST.top_k, -2) == split
                pair = tl.max(tl.where(mine, pairs, -1))
                tl.store(out + at, tl.load(out + at, summed) + theirs, summed)
                rows = pair + tl.arange(0, 1)
                store_operand(inner, gated, rows, rows >= 0, first, INNER, INNER)
                taken += (pair >= 0).to(tl.int32)
        stop_clock(desk, orders.WAIT_TIME)
    if bucket >= 0:
        adapt_share(desk, asks, cpu_was_last)


class Mailbox:
    def __init__(self, cpu: CpuOps, layout: SlotLayout, spins: Spins) -> None:
        sizes = layout.hidden, layout.inner, layout.top_k
        self.host = host = HostExperts(cpu, *sizes)
        self.link = spins.link(host.memory, "the mailbox")
        self.box = Box.of((host.requests, host.replies), GPU)
        self.request = Request(
            *sizes, host.experts_at, host.weights_at, host.rows_at, host.inner_at
        )

    def collect(
        self,
        desk: Desk,
        routed: torch.Tensor,
        inner: Operand,
        out: torch.Tensor,
        spins: bool = True,
    ) -> Launch:
        """Unless it `spins`, the wait began in an earlier kernel."""
        warps = row_warps(self.request.hidden)
        return launch(
            collect_kernel,
            (1,),
            *(self.link, desk, routed, inner, out, len(out)),
            BOX=self.box,
            REQUEST=self.request,
            WARPS=warps,
            BEGINS_WAITING=spins,
            warps=warps,
            early=True,
        )

    def recover(self) -> None:
        """With the GPU idle after a time-out: answer the one request that may be open."""
        self.host.serve(1, 0.0)

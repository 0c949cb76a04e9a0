"""Test and time both wait methods on this machine, with requests that name no expert."""

import time

import numpy as np
import torch
import triton
import triton.language as tl

from engine.errors import EngineError
from engine.kernels.gpu.cache import orders
from engine.kernels.gpu.cache.orders import Desk
from engine.kernels.gpu.cache.requests import Header, Mailbox, post
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import launch
from engine.kernels.gpu.operands import Operand
from engine.kernels.gpu.rounds import Link
from engine.kernels.gpu.rows import copy
from engine.kernels.gpu.waits import METHODS, Trace, run_eagerly

_ROUNDS, _REPEATS = 8, 3


@triton.jit(do_not_specialize=["allowance"])
def ping_kernel(
    link: Link,
    desk: Desk,
    x: tl.tensor,
    routed: tl.tensor,
    allowance: tl.tensor,
    BOX: tl.constexpr,
    REQUEST: tl.constexpr,
) -> None:
    post(link, desk, x, routed, x, Header(0, 1, 0, 0, 1.0), allowance, BOX, REQUEST)


def time_hand_offs(kit: Kit, trace: Trace, mailbox: Mailbox) -> dict[str, float]:
    """Seconds for a round trip, by each method that carries data intact. `trace` starts empty."""
    host, hidden, allocate = mailbox.host, mailbox.request.hidden, kit.arena.allocate
    sent, received = kit.pinned.zeros((2, hidden), "float32", "testing the mailbox")
    row, routed = allocate((1, hidden), "float32"), allocate((1, mailbox.request.top_k), "int32")
    order = np.full(orders.FIRST_JOB.value, -1, np.int64)
    order[[orders.SUMS.value, orders.SPLIT_ROW.value]] = 1, 0
    zeros = allocate((orders.COUNTER_WORDS,), "int64")
    desk = Desk(kit.place(order), zeros, row, zeros)
    trace.add(copy(kit.pinned.alias(sent, torch.int32), row, hidden))
    for _ in range(_ROUNDS):
        arguments = mailbox.link, desk, row, routed, round(trace.allowance * 1e6)
        trace.add(launch(ping_kernel, (1,), *arguments, BOX=mailbox.box, REQUEST=mailbox.request))
        trace.await_reply(mailbox)
        trace.add(mailbox.collect(desk, routed, Operand(row, None, None, None), row))
    trace.add(copy(row, kit.pinned.alias(received, torch.int32), hidden))
    run_eagerly(trace)

    def floats(slot: int) -> np.ndarray:
        return host.memory[slot + host.rows_at :][: 4 * hidden].view(np.float32)

    timings = {}
    random = np.random.default_rng(0)
    for name, method in METHODS.items():
        replay, times, intact = method(trace), [], True
        for _ in range(_REPEATS):
            sent[:] = random.standard_normal(hidden)
            # The true replies are zeros, so one that is read too early shows.
            for slot in host.replies.slots:
                floats(slot)[:] = np.nan
            start = time.perf_counter()
            replay()
            times.append(time.perf_counter() - start)
            copies = received, *map(floats, host.requests.slots)
            intact &= all(np.array_equal(each, sent) for each in copies)
        if intact:
            timings[name] = min(times) / _ROUNDS
    if not timings:
        raise EngineError(
            "Data was damaged between the GPU and the CPU. "
            "Update the GPU driver, or run with --devices cpu."
        )
    return timings

import threading
import time
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pytest
import torch

from engine.errors import EngineError
from engine.kernels.cpu import CpuOps
from engine.kernels.exchange import Exchange
from engine.kernels.gpu import waits
from engine.kernels.gpu.tiles import Tuning
from engine.kernels.ops import Routing
from tests.gpu.backend import HAS_CUDA, make_gpu_ops
from tests.gpu.ranks import run_ranks

pytestmark = pytest.mark.triton
WIDTH, STEP, TOP_K = 96, 12, 2
# Several chunks, the last of them short.
CHUNKED = replace(Tuning(), least_chunk_bytes=128, chunks=5, chunks_ahead=2)
SHORT_SPIN = 0.1 if HAS_CUDA else 0.3
team = partial(run_ranks, step_tokens=STEP, width=WIDTH, tuning=CHUNKED)


class Sums:
    """One rank's step: independent all-reduces of values that every rank can work out."""

    def __init__(self, ops, rank, ranks, count=2):
        self.ops, self.rank, self.ranks, self.seed = ops, rank, ranks, 0
        self.x, self.y = ops.host_array((2, count, STEP, WIDTH), "float32")
        self.experts = ops.host_array((STEP, TOP_K), "int32")

    def step(self, tokens):
        ops = self.ops
        hidden, experts = ops.buffer("h", tokens, WIDTH), ops.buffer("e", tokens, TOP_K, "int32")
        ops.upload(self.experts[:tokens], experts)
        for number, (x, y) in enumerate(zip(self.x, self.y, strict=True)):
            ops.upload(x[:tokens], hidden)
            ops.all_reduce(hidden, None if number % 2 else Routing(experts, None))
            ops.download(hidden, y[:tokens])

    def eager(self, tokens):
        return partial(self.ops.run, partial(self.step, tokens))

    def record(self, tokens):
        return self.ops.record(partial(self.step, tokens))

    def check(self, replay, tokens):
        self.seed += 1
        rng = np.random.default_rng(self.seed)
        parts = rng.standard_normal((self.ranks, *self.x.shape), np.float32)
        self.x[:], self.y[:] = parts[self.rank], np.nan
        self.experts[:] = rng.integers(0, 400, self.experts.shape)
        replay()
        np.testing.assert_array_equal(self.y[:, :tokens], reduce(np.add, parts)[:, :tokens])


@pytest.mark.parametrize(
    ("ranks", "wait", "tokens"), [(2, "spin", 1), (3, "spin", 2), (4, "host", 1), (2, "host", 8)]
)
def test_every_rank_gets_the_bits_of_the_sum_in_rank_order(ranks, wait, tokens):
    def work(ops, rank):
        sums = Sums(ops, rank, ranks)
        replay = sums.record(tokens)
        for _ in range(100 if HAS_CUDA else 1):
            sums.check(replay, tokens)
        return ops.time_outs

    assert team(ranks, work, wait=wait) == [0] * ranks


def test_layers_with_different_working_memory_each_sum_their_own_payloads():
    class Layers(Sums):
        def step(self, tokens):
            ops = self.ops
            hidden = ops.buffer("h", tokens, WIDTH)
            for number, (x, y) in enumerate(zip(self.x, self.y, strict=True)):
                with ops.layer(tokens):
                    ops.buffer("other", tokens, WIDTH << number)
                    ops.upload(x[:tokens], hidden)
                    ops.all_reduce(hidden, None)
                    ops.download(hidden, y[:tokens])

    def work(ops, rank):
        sums = Layers(ops, rank, 2)
        for _ in range(2):  # the second runs while it is traced
            sums.check(sums.eager(9), 9)

    team(2, work, transient=1 << 20)


@pytest.mark.parametrize("ranks", [2, 4])
def test_large_steps_go_in_chunks_between_small_ones(ranks):
    def work(ops, rank):
        sums = Sums(ops, rank, ranks, count=1)
        for tokens in STEP, 1, 9, 9:
            sums.check(sums.eager(tokens), tokens)

    team(ranks, work)


def test_a_large_step_is_never_spun():
    def work(ops, rank):
        sums = Sums(ops, rank, 2, count=1)
        sums.check(sums.record(9), 9)

    team(2, work, wait="spin")


def test_a_row_wider_than_a_program_is_shared_out():
    def work(ops, rank):
        sums = Sums(ops, rank, 2)
        sums.check(sums.record(1), 1)

    team(2, work, wait="spin", tuning=replace(CHUNKED, reduce_columns=64))


@pytest.mark.parametrize(("wait", "tokens"), [("spin", 1), ("host", STEP)])
def test_other_routing_fails_the_step_on_every_rank(wait, tokens):
    def work(ops, rank):
        sums = Sums(ops, rank, 3, count=1)
        replay = sums.record(tokens) if wait == "spin" else sums.eager(tokens)
        sums.experts[tokens - 1] = (5, 7) if rank == 1 else (7, 5)
        with pytest.raises(EngineError, match="--split layer") as failure:
            replay()
        sums.check(replay, tokens)
        return str(failure.value).partition(",")[0]

    assert team(3, work, wait=wait) == [
        "Rank 0 chose other experts than rank 1",
        "Rank 1 chose other experts than rank 0 and rank 2",
        "Rank 2 chose other experts than rank 1",
    ]


def after_the_others_gave_up(sums, replay, tokens, late, gave_up):
    """Rank `late` starts the step only when rank 0 or 1, whichever it is not, has timed out."""
    if sums.rank == late:
        assert gave_up.wait(60)
        gave_up.clear()
    elif sums.rank == 1 - late:
        drain = sums.ops.stream.drain

        def drain_and_tell():
            del sums.ops.stream.drain
            drain()
            gave_up.set()

        sums.ops.stream.drain = drain_and_tell
    sums.check(replay, tokens)


@pytest.mark.parametrize("first_round", [2**32 - 2, 2**63 - 2, 2**64 - 2])
def test_a_counter_may_wrap(first_round):
    def work(ops, rank):
        sums = Sums(ops, rank, 2, count=1)
        replay = sums.record(1)
        time.sleep(0.05 * rank)  # so that rank 0 sees a counter from before the wrap
        sums.check(replay, 1)
        sums.check(sums.eager(9), 9)
        return ops.time_outs

    assert team(2, work, wait="spin", first_round=first_round) == [0, 0]


# With one all-reduce, the late rank itself never times out.
@pytest.mark.parametrize(("ranks", "count", "first_round"), [(2, 1, 0), (3, 3, 2**63 - 8)])
def test_after_a_time_out_all_ranks_run_the_step_again(ranks, count, first_round):
    gave_up = threading.Event()

    def work(ops, rank):
        sums = Sums(ops, rank, ranks, count)
        patient = sums.record(1)
        ops.spin_seconds = SHORT_SPIN
        after_the_others_gave_up(sums, sums.record(1), 1, 1, gave_up)
        sums.check(patient, 1)
        return ops.time_outs

    assert team(ranks, work, wait="spin", first_round=first_round) == [1] * ranks


def test_ranks_rest_from_spinning_together():
    gave_up = threading.Event()

    def work(ops, rank):
        sums = Sums(ops, rank, 2, count=1)
        ops.spin_seconds = SHORT_SPIN
        replay = sums.record(1)
        for late in 1, 0:
            after_the_others_gave_up(sums, replay, 1, late, gave_up)
        time.sleep(2 * SHORT_SPIN * rank)
        sums.check(replay, 1)
        return ops.time_outs

    assert team(2, work, wait="spin") == [2, 2]


@pytest.mark.parametrize("tokens", [1, STEP])
def test_a_slow_rank_is_no_error_and_is_awaited_asleep(tokens):
    def work(ops, rank):
        sums = Sums(ops, rank, 2, count=1)
        sums.check(sums.eager(tokens), tokens)
        ops.spin_seconds, ops.stream.hang_seconds = 0.001, 0.5 if HAS_CUDA else 1.5
        time.sleep(rank * 1.1 * ops.stream.hang_seconds)
        start = time.thread_time()
        sums.check(sums.eager(tokens), tokens)
        return (time.thread_time() - start) / ops.stream.hang_seconds

    assert team(2, work)[0] < 0.5


@pytest.mark.parametrize(("choices", "spins"), [([None, None], True), ([None, "host"], False)])
def test_ranks_spin_only_if_all_would(monkeypatch, choices, spins):
    monkeypatch.delenv(waits.WAIT_VARIABLE, raising=False)
    spun = []
    monkeypatch.setitem(waits.METHODS, "spin", lambda t: spun.append(t) or waits.spinning(t))

    def work(ops, rank):
        sums = Sums(ops, rank, 2, count=1)
        sums.check(sums.record(1), 1)

    team(2, work, wait=choices)

    assert len(spun) == 2 * spins


def test_nobody_spins_while_a_rank_is_still_capturing():
    captured = threading.Event()

    def work(ops, rank):
        capture = ops.driver.capture

        def slowly(launches):
            time.sleep(0.2)
            graph = capture(launches)
            captured.set()
            return graph

        if rank:
            ops.driver.capture = slowly
        Sums(ops, rank, 2, count=1).record(1)
        return captured.is_set()

    assert team(2, work, wait="spin") == [True, True]


def test_the_protocol_is_that_of_cpu_ranks():
    """A CPU rank answers the GPU's post, and would fail on another checksum."""
    floats, experts = 2 * WIDTH, np.random.default_rng(0).integers(0, 2**20, (2, 300), np.int32)
    memory = Exchange.allocate(2, floats)
    exchanges = [Exchange.attach(memory, rank, 2, floats) for rank in range(2)]
    cpu = CpuOps(1, step_tokens=2, exchange=exchanges[1])
    gpu = make_gpu_ops(CpuOps(1), 2, exchange=exchanges[0])
    x, routed = gpu.buffer("x", 2, WIDTH).fill_(1), gpu.buffer("e", *experts.shape, "int32")
    routed.copy_(torch.from_numpy(experts))
    trace = gpu.trace(partial(gpu.all_reduce, x, Routing(routed, None)))
    y = np.full((2, WIDTH), 2, np.float32)

    gpu.driver.launch(trace.segments[0])
    gpu.stream.drain()
    cpu.run(partial(cpu.all_reduce, y, Routing(experts, None)))
    gpu.driver.launch(trace.segments[1])
    gpu.stream.drain()

    trace.peers.check()
    assert x.tolist() == y.tolist() == [[3] * WIDTH] * 2

import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import EngineError
from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.kernels.gpu import waits
from engine.kernels.gpu.launch import Alias
from engine.kernels.gpu.wait_choice import preferred_wait
from engine.kernels.ops import ExpertShare, ExpertWeights, Gating, Routing
from tests.gpu.backend import HAS_CUDA, make_gpu_ops
from tests.gpu.ranks import run_ranks

pytestmark = pytest.mark.triton
HIDDEN, INNER, EXPERTS, TOP_K, LAYERS, STEP = 96, 32, 4, 2, 3, 12
# For a team: the first rank leaves an expert to the CPU, and the last one has none.
SHARES = ExpertShare(range(1), range(3, 4)), ExpertShare(range(1, 3)), ExpertShare(range(0))
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU")
needs_double = pytest.mark.skipif(HAS_CUDA, reason="would end this process's use of the GPU")


class Model:
    """Layers of experts alone. Each adds to the hidden state that the next one reads."""

    def __init__(self, folder, resident=0, *, ops=None, rank=None, layers=LAYERS, **options):
        self.ops = ops = ops or make_gpu_ops(CpuOps(2, step_tokens=STEP), STEP, **options)
        self.rank = rank
        share = ExpertShare.first(resident, EXPERTS) if rank is None else SHARES[rank]
        self.rng = np.random.default_rng(0)
        self.banks, self.values = [], []
        for _ in range(layers):
            shapes = (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
            tensors = [
                reference.random_tensor(folder, FORMATS["F32"], (EXPERTS, *shape), self.rng)
                for shape in shapes
            ]
            weights = ExpertWeights(*(stored.unstack() for stored, _ in tensors))
            self.banks.append(ops.expert_bank(weights, TOP_K, share))
            self.values.append([values for _, values in tensors])
        self.mailbox = ops.mixtures.cache and ops.mixtures.cache.small_steps.mailbox
        self.x, self.y = ops.host_array((2, STEP, HIDDEN), "float32")
        self.experts = ops.host_array((STEP, TOP_K), "int32")
        self.weights = ops.host_array((STEP, TOP_K), "float32")
        self.ones = ops.allocate((HIDDEN,), "float32").fill_(1)

    def step(self, tokens):
        ops = self.ops
        hidden, x = ops.buffer("hidden", tokens, HIDDEN), ops.operand("x", tokens, HIDDEN)
        routing = Routing(ops.buffer("e", tokens, TOP_K, "int32"), ops.buffer("w", tokens, TOP_K))
        ops.upload(self.x[:tokens], hidden)
        ops.upload(self.experts[:tokens], routing.experts)
        ops.upload(self.weights[:tokens], routing.weights)
        for bank in self.banks:
            ops.rms_norm(hidden, self.ones, 1e-5, x)
            if self.rank:
                ops.clear(hidden)
            ops.mix_experts(x, bank, routing, 0.5, hidden)
            if self.rank is not None:
                ops.all_reduce(hidden, routing)
        ops.download(hidden, self.y[:tokens])

    def record(self, tokens):
        return self.ops.record(lambda: self.step(tokens))

    def check(self, replay, tokens, tolerance=1e-5):
        self.x[:], self.y[:] = self.rng.standard_normal(self.x.shape), np.nan
        self.experts[:], self.weights[:] = reference.route(self.x[:, :EXPERTS], TOP_K, Gating(True))
        replay()
        expected, routing = self.x[:tokens], (self.experts[:tokens], self.weights[:tokens])
        for values in self.values:
            normed = reference.rms_norm(expected, np.ones(HIDDEN), 1e-5)
            expected = expected + 0.5 * reference.mix_experts(normed, values, *routing, False)
        assert reference.relative_error(self.y[:tokens], expected) < tolerance

    def counts(self):
        host = self.mailbox.host
        counters = host.requests.counter, host.replies.counter
        return tuple(int(host.memory[at : at + 8].view(np.int64)[0]) for at in counters)

    def stall(self, after):
        """Once, after this many replies, the CPU does nothing until the GPU has given up."""
        host, left = self.mailbox.host, after
        serve = host.serve

        def stalling(rounds, patience):
            nonlocal left
            if left:
                served = serve(min(rounds, left), patience)
                left -= served
                return served
            del host.serve
            while not self.ops.driver.idle():
                time.sleep(0.01)
            requests, replies = self.counts()
            assert requests - replies <= 1
            return 0

        host.serve = stalling


@pytest.mark.parametrize("wait", ["spin", "host"])
@pytest.mark.parametrize(("tokens", "resident"), [(1, 2), (3, 0)])
def test_a_recorded_step_follows_its_inputs_and_equals_an_eager_one(
    tmp_path, wait, tokens, resident
):
    model = Model(tmp_path, resident, wait=wait)
    replay = model.record(tokens)

    for _ in range(2):
        model.check(replay, tokens)

    recorded = model.y[:tokens].copy()
    model.ops.run(lambda: model.step(tokens))
    np.testing.assert_array_equal(model.y[:tokens], recorded)
    assert model.counts() == (4 * LAYERS, 4 * LAYERS)
    assert model.ops.time_outs == 0


def test_a_layer_that_is_all_in_vram_needs_no_mailbox(tmp_path):
    model = Model(tmp_path, EXPERTS)

    model.check(model.record(1), 1)

    assert model.mailbox is None


@pytest.mark.parametrize("after", range(LAYERS))
def test_a_slow_cpu_is_no_error(tmp_path, after):
    model = Model(tmp_path, wait="spin")
    patient = model.record(2)
    model.ops.spin_seconds = 0.2 if HAS_CUDA else 0.6
    replay = model.record(2)
    model.stall(after)

    model.check(replay, 2)

    assert model.ops.time_outs == 1
    model.check(patient, 2)
    assert model.ops.time_outs == 1


def test_a_slow_cpu_makes_a_whole_team_run_the_step_again(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("rank") for _ in SHARES]

    def work(ops, rank):
        model = Model(folders[rank], ops=ops, rank=rank, layers=2)
        patient = model.record(1)
        ops.spin_seconds = 0.2 if HAS_CUDA else 1.0
        replay = model.record(1)
        if rank == 0:
            model.stall(1)
        model.check(replay, 1)
        model.check(patient, 1)
        return ops.time_outs, model.y[0].tobytes()

    (time_outs, _), *others = set(run_ranks(len(SHARES), work, STEP, HIDDEN, wait="spin"))

    assert (time_outs, others) == (1, [])


def test_spinning_is_tried_ever_more_rarely_while_it_times_out(tmp_path):
    model = Model(tmp_path, wait="spin")
    model.ops.spin_seconds = 0.001
    replay, recover, spun = model.record(1), model.mailbox.recover, []
    serve = model.mailbox.host.serve
    model.mailbox.host.serve = lambda *limits: model.ops.driver.synchronize() or serve(*limits)
    model.mailbox.recover = lambda: spun.append(step) or recover()

    for step in range(8):  # noqa: B007
        model.check(replay, 1)

    assert spun == [0, 1, 3, 7]


def test_any_sequence_of_steps_and_stalls_keeps_both_sides_in_step(tmp_path):
    model = Model(tmp_path, wait="spin")
    model.ops.spin_seconds = 0.02

    @settings(max_examples=6, derandomize=True, deadline=None, database=None)
    @given(st.integers(1, 3), st.none() | st.integers(0, LAYERS - 1))
    def check(tokens, stall_after):
        replay = model.record(tokens)
        if stall_after is not None:
            model.stall(stall_after)
        model.check(replay, tokens)
        requests, replies = model.counts()
        assert requests == replies

    check()


def test_both_methods_are_timed_at_the_start_and_the_faster_is_kept(tmp_path, monkeypatch):
    monkeypatch.delenv(waits.WAIT_VARIABLE, raising=False)

    ops = Model(tmp_path).ops

    print("seconds for a round trip:", ops.hand_offs)
    assert set(ops.hand_offs) == {"spin", "host"}
    assert ops.wait_method == preferred_wait(ops.hand_offs)


def test_a_method_that_loses_data_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.delenv(waits.WAIT_VARIABLE, raising=False)
    monkeypatch.setitem(waits.METHODS, "spin", lambda trace: lambda: None)

    assert Model(tmp_path).ops.wait_method == "host"


def test_the_environment_forces_a_method(tmp_path, monkeypatch):
    monkeypatch.setenv(waits.WAIT_VARIABLE, "spin")
    assert Model(tmp_path).ops.wait_method == "spin"

    monkeypatch.setenv(waits.WAIT_VARIABLE, "poll")
    with pytest.raises(EngineError, match="WINDLASS_WAIT must be spin or host"):
        Model(tmp_path)


@needs_double
@pytest.mark.parametrize("wait", ["spin", "host"])
def test_a_fault_ends_the_wait_for_requests(tmp_path, wait):
    model = Model(tmp_path, wait=wait)
    replay = model.record(1)
    model.ops.driver.pinned.pop()  # the inputs, whose alias now leads nowhere

    with pytest.raises(EngineError, match="illegal memory access"):
        replay()


@needs_double
@pytest.mark.parametrize(("wait", "resident"), [("spin", 0), ("host", 0), ("host", EXPERTS)])
def test_a_hung_gpu_ends_the_wait(tmp_path, wait, resident):
    model, released = Model(tmp_path, resident, layers=1, wait=wait), threading.Event()
    replay = model.record(1)
    model.ops.stream.hang_seconds = 0.15
    model.ops.driver.occupy(lambda: released.wait(30) and 1 / 0)

    with pytest.raises(EngineError, match=r"GPU has hung: it made no progress for 0\.15 s"):
        replay()

    released.set()


@needs_double
def test_a_gpu_that_waits_for_a_slow_cpu_has_not_hung(tmp_path):
    model = Model(tmp_path, layers=1, wait="host")
    replay, serve = model.record(1), model.mailbox.host.serve
    model.ops.stream.hang_seconds = 0.9
    model.mailbox.host.serve = lambda *limits: serve(*limits) and (time.sleep(1) or 1)

    model.check(replay, 1)


@needs_double
def test_the_double_faults_on_a_host_address(tmp_path, monkeypatch):
    model = Model(tmp_path, wait="host")
    monkeypatch.setattr(model.ops.pinned, "alias", lambda x, dtype: Alias(x.ctypes.data, dtype))

    with pytest.raises(EngineError, match="illegal memory access"):
        model.record(1)


@needs_cuda
@pytest.mark.parametrize("wait", ["spin", "host"])
@pytest.mark.parametrize("tokens", [1, 8])
def test_thousands_of_round_trips_lose_nothing(tmp_path, wait, tokens):
    model = Model(tmp_path, 1, wait=wait)
    replay = model.record(tokens)

    for _ in range(1000):
        model.check(replay, tokens)

"""The expert cache gives the reference's results, whatever it holds and however work is divided."""

import ctypes

import numpy as np
import pytest
import torch

from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.kernels.gpu.order import Aside
from engine.kernels.ops import Deferral, ExpertShare, ExpertWeights, Gating, Heads, Routing
from tests.gpu.backend import HAS_CUDA, make_gpu_ops

pytestmark = pytest.mark.triton
HIDDEN, INNER, EXPERTS, TOP_K, STEP = 96, 64, 7, 2, 24
ALL = range(EXPERTS)


class Model:
    """Routed layers alone. Float weights make the CPU and the GPU agree closely."""

    def __init__(
        self, folder, share, *, layers=2, deferred=0, transient=1 << 20, paged=None, **options
    ):
        cpu = CpuOps(2, step_tokens=STEP, paged_share=paged)
        self.ops = ops = make_gpu_ops(cpu, STEP, transient=transient, **{"wait": "spin", **options})
        self.rng, self.deferred, self.layers = np.random.default_rng(0), deferred, []
        self.x, self.y = ops.host_array((2, STEP, HIDDEN), "float32")
        self.ones = ops.allocate((HIDDEN,), "float32").fill_(1)
        for _ in range(layers):
            shapes = (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
            stored, values = zip(
                *(self._tensor(folder, EXPERTS, *shape) for shape in shapes), strict=True
            )
            bank = ops.expert_bank(ExpertWeights(*(s.unstack() for s in stored)), TOP_K, share)
            router, router_values = self._tensor(folder, EXPERTS, HIDDEN)
            self.layers.append(
                (bank, ops.router(router, Gating(True), bank), values, router_values)
            )
        self.cache, self._recorded = ops.mixtures.cache, {}

    def _tensor(self, folder, *shape):
        return reference.random_tensor(folder, FORMATS["F32"], shape, self.rng)

    def _left(self, index):
        return self.deferred if 0 <= index < len(self.layers) - 1 else 0

    def _step(self, tokens):
        ops = self.ops
        hidden = ops.buffer("hidden", tokens, HIDDEN)
        ops.upload(self.x[:tokens], hidden)
        for index, (bank, route, _, _) in enumerate(self.layers):
            with ops.layer(tokens):
                x = ops.operand("x", tokens, HIDDEN)
                chosen = ops.buffer("e", tokens, TOP_K, "int32")
                routing = Routing(chosen, ops.buffer("w", tokens, TOP_K))
                ops.rms_norm(hidden, self.ones, 1e-5, x)
                route(x, routing)
                deferral = Deferral(self._left(index), self._left(index - 1) > 0)
                ops.mix_experts(x, bank, routing, 0.5, hidden, deferral=deferral)
        ops.download(hidden, self.y[:tokens])

    def check(self, tokens, x=None, records=True):
        self.x[:] = self.rng.standard_normal(self.x.shape) if x is None else x
        self.y[:] = np.nan
        if tokens in self._recorded:
            self._recorded[tokens]()
        elif tokens <= 8 and records:
            self._recorded[tokens] = self.ops.record(lambda: self._step(tokens))
        else:
            self.ops.run(lambda: self._step(tokens))
        expected, late, clear = self.x[:tokens], 0, np.ones(tokens, bool)
        for index, (_, _, values, router) in enumerate(self.layers):
            normed, cut = (
                reference.rms_norm(expected, np.ones(HIDDEN), 1e-5),
                TOP_K - self._left(index),
            )
            chosen, weights = reference.route(normed @ router.T, TOP_K, Gating(True))
            # Large steps route from float16, so a near tie may go either way.
            clear &= np.diff(np.sort(normed @ router.T)[:, -TOP_K - 1 :]).min(1) > 4e-3
            now, later = (
                0.5
                * reference.mix_experts(normed, values, chosen[:, part], weights[:, part], False)
                for part in (slice(cut), slice(cut, None))
            )
            expected, late = expected + now + late, later
        if clear.any():
            error = reference.relative_error(self.y[:tokens][clear], expected[clear])
            assert error < (1e-5 if tokens <= 8 else 2e-3)

    def give_the_link(self, share):
        self.ops.stream.drain()
        for layer in self.cache.layers:
            layer.shares.fill_(share)

    def books(self):
        self.ops.stream.drain()
        self.cache._ledger.borrow()
        return [layer.page for layer in self.cache.layers]

    def check_books(self):
        """No slot has two owners, and whole experts are in theirs."""
        pages = self.books()
        addresses = np.concatenate([page.host.address for page in pages])
        assert len(set(addresses[addresses != 0])) == np.count_nonzero(addresses)
        for page, (_, _, values, _) in zip(pages, self.layers, strict=True):
            assert not page.host.loaded[page.host.address == 0].any()
            for expert in np.flatnonzero(page.whole):
                expected = b"".join(np.float32(each[expert]).tobytes() for each in values)
                assert self._read(int(page.host.address[expert]), len(expected)) == expected

    def _read(self, address, size):
        if not HAS_CUDA:
            return ctypes.string_at(address, size)
        pieces = self.ops.driver._vram
        piece = next(each for each in pieces if 0 <= address - each.data_ptr() < len(each))
        return piece[address - piece.data_ptr() :][:size].cpu().numpy().tobytes()


SHARES = {
    "no slots": ExpertShare(range(0), ALL, 0, EXPERTS),
    "thrashing": ExpertShare(range(0), ALL, 1, EXPERTS),
    "half pinned": ExpertShare(range(1), range(1, EXPERTS), 3, 3),
    "none pinned": ExpertShare(range(0), ALL, 3, 0),
}


@pytest.mark.parametrize("name", SHARES)
def test_any_order_of_steps_and_any_division_gives_the_reference(tmp_path, name):
    model = Model(tmp_path, SHARES[name], wait="host" if name == "half pinned" else "spin")
    steps = [(1, 0.3), (1, 0.8), (STEP, 0.5), (3, 0.6), (1, 1.0), (1, 0.0)]
    if HAS_CUDA:
        steps += [
            (int(model.rng.choice([1, 1, 1, 2, 8, 9, 20])), model.rng.random()) for _ in range(300)
        ]

    for tokens, share in steps:
        model.give_the_link(share)
        model.check(tokens)

    model.check_books()
    counts = model.ops.expert_counts()
    assert counts.computed > 0
    assert (counts.fetched > 0) == (name != "none pinned")


def test_experts_from_disk_reach_the_cache_the_stream_and_the_cpu(tmp_path):
    model = Model(tmp_path, ExpertShare(range(0), ALL, 1, 1), layers=3, paged=0.0, wait="host")
    pager = model.ops.kit.cpu.pager
    assert all(layer.route for layer in pager.layers.values())
    model.check(1)
    before = pager.cache.bytes_read

    model.check(STEP)

    # Its last layer is never guessed at, so no read outlasts the step.
    assert pager.cache.bytes_read - before <= 3 * EXPERTS * 3 * 4 * HIDDEN * INNER
    model.check(2)
    model.check_books()
    assert model.ops.expert_counts().computed > 0


def test_an_expert_is_split_between_the_link_and_the_cpu(tmp_path):
    model = Model(tmp_path, SHARES["no slots"], layers=1)
    model.give_the_link(0.83)  # of two experts: one whole, and four parts of the other's six

    model.check(1)

    counts, part = model.ops.expert_counts(), 4 * 32 * HIDDEN
    assert (counts.fetched, counts.computed) == (10 * part, 2 * part)


def test_a_repeated_token_comes_to_hit_and_the_next_layer_is_foreseen(tmp_path):
    model = Model(tmp_path, ExpertShare(range(0), ALL, 3, EXPERTS))
    x = model.rng.standard_normal(HIDDEN)
    for _ in range(3):
        model.give_the_link(1)
        model.check(1, x)
    before = model.ops.expert_counts()

    model.check(1, x)

    after = model.ops.expert_counts()
    assert after.hits - before.hits == after.uses - before.uses == 2 * TOP_K
    assert (after.fetched, after.computed) == (before.fetched, 0)
    assert after.foreseen > 0


@pytest.mark.skipif(HAS_CUDA, reason="a real GPU cuts errands short by itself")
def test_an_errand_that_never_started_leaves_its_expert_missing(tmp_path, monkeypatch):
    model = Model(tmp_path, ExpertShare(range(0), ALL, 2, EXPERTS))
    launch = model.ops.driver.launch

    def without_errands(launches):
        launch([each._replace(grid=(0,)) if isinstance(each, Aside) else each for each in launches])

    monkeypatch.setattr(model.ops.driver, "launch", without_errands)

    for _ in range(2):
        model.check(1)

    assert model.ops.expert_counts().foreseen == 0
    model.check_books()


def test_a_prompt_warms_the_cache(tmp_path):
    model = Model(tmp_path, ExpertShare(range(0), ALL, 2, EXPERTS), layers=1)
    model.cache._large_steps.streamer.cpu.capacity = 0
    x = model.layers[0][3][:2].sum(0)  # it goes to the two experts that start furthest from VRAM
    model.check(STEP, x)

    model.check(1, x)

    assert model.ops.expert_counts().hits == TOP_K


def test_experts_that_are_not_pinned_reach_the_cache_between_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.kernels.gpu.cache.cache._RESTOCK_STEPS", 3)
    monkeypatch.setattr("engine.kernels.gpu.cache.cache._RESTOCK_MARGIN", 0.001)
    model = Model(tmp_path, ExpertShare(range(0), ALL, 2, 0), layers=1)
    x = model.layers[0][3][:2].sum(0)

    for _ in range(3):
        model.check(1, x)

    assert model.ops.expert_counts()[:2] == (3 * TOP_K, TOP_K)


def test_a_small_step_with_an_image_keeps_the_experts_that_it_is_using(tmp_path, monkeypatch):
    """Such a step is not recorded."""
    monkeypatch.setattr("engine.kernels.gpu.cache.cache._RESTOCK_STEPS", 1)
    monkeypatch.setattr("engine.kernels.gpu.cache.cache._RESTOCK_MARGIN", 0.001)
    model = Model(tmp_path, ExpertShare(range(0), ALL, 1, 0))
    model.check(9)
    page, router = model.books()[0], model.layers[0][3]
    page.host.slow[:], (held,) = 0, np.flatnonzero(page.whole)

    model.check(1, 2 * router[held - 1] + router[held], records=False)

    assert model.ops.expert_counts().hits > 0


@pytest.mark.parametrize("slow_side", ["cpu", "link"])
def test_a_large_step_is_right_whichever_side_takes_its_misses(tmp_path, slow_side):
    model = Model(tmp_path, SHARES["half pinned"])
    model.cache.settle([])
    model.cache._large_steps.streamer.link_speed = 1e3 if slow_side == "link" else 1e15

    model.check(STEP)

    model.check_books()


@pytest.mark.parametrize("deferred", [1, 2])
def test_deferred_experts_join_the_next_layer_wherever_they_run(tmp_path, deferred):
    model = Model(tmp_path, SHARES["half pinned"], layers=3, deferred=deferred)

    for tokens in 1, 2, 1, 10:
        model.check(tokens)


def test_idle_kv_pages_and_working_memory_are_lent_and_taken_back(tmp_path):
    model = Model(
        tmp_path, ExpertShare(range(0), ALL, 0, EXPERTS, borrows=True), transient=1_000_000
    )
    ops = model.ops
    kv = ops.kv_pages(16, Heads(2, 2, 64, 1.0, False))
    model.give_the_link(1)

    def slots_within(array):
        addresses = np.concatenate([page.host.address for page in model.books()])
        return np.count_nonzero((addresses - array.data_ptr()).view(np.uint64) < array.nbytes)

    ops.claim_kv(4)
    kv[:4] = 7
    model.check(4)
    lent = slots_within(kv), slots_within(ops.kit.workspace.region)
    assert min(lent) > 0
    assert (kv[:4] == 7).all()

    model.check(STEP)
    assert slots_within(ops.kit.workspace.region) < lent[1]
    ops.claim_kv(16)
    model.check(4)
    assert (slots_within(kv), slots_within(ops.kit.workspace.region)) == (0, lent[1])
    assert not torch.count_nonzero(kv[4:])
    model.check_books()


@pytest.mark.skipif(HAS_CUDA, reason="needs a driver that refuses")
def test_experts_that_the_driver_will_not_pin_are_used_all_the_same(tmp_path):
    model = Model(tmp_path, SHARES["thrashing"])
    driver = model.ops.driver
    driver.pinning_cap = sum(each.nbytes for each in driver.pinned) + 700_000

    model.check(1)
    model.check(STEP)

    assert [len(layer.store.pinned) for layer in model.cache.layers] == [EXPERTS, 0]

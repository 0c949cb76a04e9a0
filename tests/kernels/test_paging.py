"""Experts read on demand give the same bits as experts in RAM, and are read no more than needed."""

import gc
import os
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.kernels.ops import ExpertShare, ExpertVectors, ExpertWeights, Gating, Routing
from engine.kernels.paging import LEAST_SLOTS
from engine.native import native

EXPERTS, TOP_K, STEP = 16, 3, 64


def write_experts(folder, down="Q8_0", size=256, count=EXPERTS, inner=None):
    """Each matrix starts somewhere inside a block of the disk, and the last ends with its file."""
    rng, projections = np.random.default_rng(sum(1 for _ in folder.iterdir())), []
    wide = (inner or size, size)
    for name, shape in (("Q8_0", wide), ("Q8_0", wide), (down, wide[::-1])):
        stored, _ = reference.random_tensor(folder, FORMATS[name], (count, *shape), rng)
        stored.path.write_bytes(bytes(4064) + stored.path.read_bytes())
        projections.append(replace(stored, offset=4064).unstack())
    return ExpertWeights(*projections)


class Layers:
    def __init__(self, layers, share):
        self.ops = ops = CpuOps(2, step_tokens=STEP, paged_share=share)
        self.banks = [ops.expert_bank(w, TOP_K, ExpertShare(range(w.count))) for w in layers]
        self.width, self.each = layers[0].gate[0].shape[1], layers[0].bytes_each
        self.cache = ops.pager and ops.pager.cache

    def mix(self, chosen, layer=0):
        rng, chosen = np.random.default_rng(0), np.array(chosen, np.int32)
        x, out = rng.standard_normal((2, len(chosen), self.width), np.float32)
        routing = Routing(chosen, rng.random(chosen.shape, np.float32))
        self.ops.run(lambda: self.ops.mix_experts(x, self.banks[layer], routing, 0.7, out))
        return out

    def reads(self, chosen, layer=0):
        """How many experts the step read."""
        before = self.cache.bytes_read
        self.mix(chosen, layer)
        return (self.cache.bytes_read - before) / self.each


def routing(tokens, seed, experts=EXPERTS):
    return np.random.default_rng(seed).random((tokens, experts)).argsort()[:, :TOP_K]


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    plain, other, scaled = (write_experts(folder, down) for down in ("Q8_0", "Q6_K", "Q8_0"))
    scale, _ = reference.random_tensor(folder, FORMATS["F32"], (EXPERTS,), np.random.default_rng(0))
    return plain, other, replace(scaled, vectors=ExpertVectors(scale=scale))


@pytest.fixture(scope="module")
def whole(layers):
    return Layers(layers, None)


STEPS = st.tuples(st.integers(0, 2), st.sampled_from([1, 1, 2, 8, 20, STEP]), st.integers(0, 99))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    share=st.sampled_from([0.0, 0.5, 1.0]),
    events=st.lists(st.tuples(STEPS, st.sampled_from(["", "guess", "shrink", "grow"]))),
)
def test_any_steps_give_the_same_bits_whatever_else_the_pager_does(layers, whole, share, events):
    paged = Layers(layers, share)
    for (layer, tokens, seed), event in events:
        if event == "guess":
            paged.ops.paged(paged.banks[seed % 3]).guess(np.unique(routing(seed % 9, seed + 1)))
        elif event:
            paged.cache.limit(0 if event == "shrink" else 1 << 40)
        chosen = routing(tokens, seed)
        np.testing.assert_array_equal(paged.mix(chosen, layer), whole.mix(chosen, layer))


def test_an_expert_that_a_small_step_crowds_rounds_the_same_when_it_comes_first(tmp_path):
    """Only rows this long round otherwise in a large step."""
    long = [write_experts(tmp_path, size=5120, inner=32)]
    paged, whole = Layers(long, 0.0), Layers(long, None)
    for tokens in (4, 5, 8):
        paged.mix([[15] * TOP_K])
        chosen = [[token, token + 6, 15] for token in range(tokens)]
        np.testing.assert_array_equal(paged.mix(chosen), whole.mix(chosen))


def test_a_large_matrix_is_read_in_parts(tmp_path):
    large = [write_experts(tmp_path, size=1440, count=TOP_K)]
    chosen = routing(2, 0, TOP_K)
    np.testing.assert_array_equal(Layers(large, 0.5).mix(chosen), Layers(large, None).mix(chosen))


@pytest.mark.parametrize(("share", "slots"), [(0.0, LEAST_SLOTS), (0.6, 9)])
def test_a_large_step_reads_each_expert_at_most_once(layers, share, slots):
    paged = Layers(layers[:1], share)
    assert paged.cache.bytes_read == slots * paged.each
    for seed in range(3):
        assert EXPERTS - slots <= paged.reads(routing(STEP, seed)) <= EXPERTS


def test_a_prompt_spares_what_its_later_layers_need(layers):
    """By worth alone, each layer would evict the next ones' experts, which nothing has used yet."""
    paged = Layers([layers[0]] * 8, 0.53)
    reads = [paged.reads(routing(STEP, 0), layer) for layer in range(8)]
    assert reads[4:] == [EXPERTS / 2] * 4


def test_hot_experts_outlast_a_run_of_cold_ones(layers):
    """LRU would have dropped them."""
    paged, hot = Layers(layers[:1], 0.6), [[0, 1, 2]]
    for _ in range(20):
        paged.mix(hot)
    assert sum(paged.reads([range(first, first + 3)]) for first in range(3, 15, 3)) == 6
    assert paged.reads(hot) == 0


def test_experts_in_vram_go_first_however_hot(layers):
    paged = Layers(layers[:1], 0.45)  # six slots
    paged.mix([[0, 1, 2]] * 9 + [[3, 4, 5]])
    worth = np.float32([-1] * 3 + [1e-3] * 13)
    paged.ops.paged(paged.banks[0]).pages.set_worth(worth)
    assert [paged.reads([row]) for row in ([6, 7, 8], [3, 4, 5], [0, 1, 2])] == [3, 0, 3]


def test_the_next_layers_experts_are_read_before_it_routes(layers, tmp_path):
    paged = Layers([layers[0]] * 2, 0.42)
    router, weights = reference.random_tensor(
        tmp_path, FORMATS["F32"], (EXPERTS, paged.width), np.random.default_rng(0)
    )
    paged.ops.router(router, Gating(True), paged.banks[1])
    x = np.random.default_rng(0).standard_normal((1, paged.width), np.float32)
    chosen, _ = reference.route(x @ weights.T, TOP_K, Gating(True))

    starters = paged.ops.paged(paged.banks[1]).starters
    wanted = paged.cache.bytes_read + np.count_nonzero(~np.isin(chosen, starters)) * paged.each
    assert wanted > paged.cache.bytes_read

    paged.mix([[0, 1, 2]])
    deadline = time.monotonic() + 60
    while paged.cache.bytes_read < wanted and time.monotonic() < deadline:
        time.sleep(0.001)

    assert paged.reads(chosen, layer=1) == 0


def test_the_cache_gives_back_ram_and_takes_it_again(layers):
    paged = Layers(layers[:1], 0.9)
    paged.mix(routing(STEP, 0))
    full = paged.cache.bytes_in_use
    slot = 3 * native.UnbufferedFile.room_for(paged.each // 3)
    assert full - slot < 0.9 * EXPERTS * paged.each - slot < full

    paged.cache.limit(0)
    paged.mix(routing(STEP, 1))
    assert paged.cache.bytes_in_use == LEAST_SLOTS * slot

    paged.cache.limit(10 * full)
    paged.mix(routing(STEP, 2))
    assert paged.cache.bytes_in_use == full


def truncate(path):
    os.truncate(path, 5000)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"another model")
    os.utime(path, (1, 1))


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize(("damage", "cause"), [(truncate, "shrunk"), (overwrite, "changed")])
def test_a_damaged_file_is_named(tmp_path, damage, cause, converted):
    weights = write_experts(tmp_path, size=64)
    if converted:
        weights = replace(weights, up=tuple(each.recoded(each.format) for each in weights.up))
    paged, path = Layers([weights], 0.5), weights.up[0].path
    paged.mix([[0, 1, 2]])
    damage(path)
    with pytest.raises(OSError, match=rf"Cannot read .*{path.name}: it has {cause} .* start again"):
        paged.mix([[13, 14, 15]])


def test_a_file_that_vanishes_is_named_unless_it_is_open(tmp_path):
    weights = write_experts(tmp_path, size=64)
    paged, expected = Layers([weights], 0.5), Layers([weights], 1.0).mix([[13, 14, 15]])
    weights.down[0].path.unlink()
    np.testing.assert_array_equal(paged.mix([[13, 14, 15]]), expected)

    # Under Wine an open file keeps its name, so this one was never opened.
    (tmp_path / "unopened").mkdir()
    weights = write_experts(tmp_path / "unopened", size=64)
    weights.down[0].path.unlink()
    with pytest.raises(OSError, match=r"Cannot read .*2\.Q8_0: .* Check the file"):
        Layers([weights], 0.5)


def test_no_thread_outlives_its_pager(layers):
    before = set(threading.enumerate())
    pager = CpuOps(1, paged_share=0.5).pager
    started = [each for each in set(threading.enumerate()) - before if each.name == "pager"]
    del pager
    gc.collect()
    assert started and not any(thread.is_alive() for thread in started)

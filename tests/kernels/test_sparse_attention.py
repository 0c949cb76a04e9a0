"""Attention over selected rows, against dense attention over a sequence of just those."""

from dataclasses import replace

import numpy as np
import pytest

from engine.kernels import reference
from engine.kernels.cache_mode import UNQUANTISED, CacheMode
from engine.kernels.ops import Heads, LatentHeads
from tests.kernels.test_attention import EPS, Sequences


class Selecting(Sequences):
    """Each token keeps random groups. Rows that need no selection hold what would crash."""

    def __init__(self, bench, steps, kept, group):
        super().__init__(bench, steps, 16)
        self.selected = np.full((2, self.length, kept), 1 << 30, np.int32)
        self.masks = np.tile(np.tri(self.length, dtype=bool), (2, 1, 1))
        for which, index in np.ndindex(2, self.length):
            if (whole := (index + 1) // group) > kept:
                chosen = np.sort(bench.rng.permutation(whole)[:kept])
                self.selected[which, index] = chosen
                self.masks[which, index, : whole * group] = np.isin(range(whole), chosen).repeat(
                    group
                )

    def __iter__(self):
        for batch, where in super().__iter__():
            yield replace(batch, selected=self.bench.put(self.selected[where])), where

    def attend(self, which, queries, keys, values, scale):
        """Each input is [tokens, heads, size]."""
        keys, values = (x.repeat(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
        scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * scale
        shares = reference.softmax(np.where(self.masks[which], scores, -np.inf))
        return (shares @ values.swapaxes(0, 1)).swapaxes(0, 1).reshape(len(queries), -1)

    def turned(self, x):
        return reference.rotate(x, self.rotary.frequencies, True)


def sequences_for(bench, kept, group):
    if bench.interpreted and kept > 100:
        pytest.skip("too slow in the interpreter")
    if kept > 100:
        return Selecting(bench, [(270, 0), (90, 3), (1, 1), (8, 0)], kept, group)
    return Selecting(bench, [(kept * group + group + 3, 2), (1, 1), (3, 8)], kept, group)


each_selection = pytest.mark.parametrize(("kept", "group"), [(70, 1), (3, 4), (300, 1)])


@each_selection
def test_grouped_heads(bench, kept, group, cache=UNQUANTISED):
    heads = Heads(6, 2, 32, 0.3, True, selected_group=group, cache=cache)
    sequences = sequences_for(bench, kept, group)
    qkv, expected = bench.normal(2, sequences.length, 10, 32), []
    for which, rows in enumerate(qkv):
        queries, keys, values = np.split(rows, [6, 8], axis=1)
        keys = reference.cached(sequences.turned(keys), cache.keys)
        values = reference.cached(values, cache.values)
        expected.append(sequences.attend(which, sequences.turned(queries), keys, values, 0.3))

    inputs = [qkv.reshape(2, -1, 320)]
    error = sequences.worst_error(bench.ops.attention, inputs, heads, np.stack(expected))
    assert error < (2e-2 if bench.in_bfloat16 else 5e-3)


@each_selection
def test_latent_heads(bench, kept, group, cache=UNQUANTISED):
    count, ops, sequences = 2 if bench.on_gpu else 33, bench.ops, sequences_for(bench, kept, group)
    (keys, to_keys), (values, to_values) = (bench.tensor("F32", count * 32, 32) for _ in range(2))
    queries, latents = (
        bench.normal(2, sequences.length, count, 48),
        bench.normal(2, sequences.length, 48),
    )
    expected = []
    for which, (own, rows) in enumerate(zip(queries, latents, strict=True)):
        latent = reference.cached(reference.rms_norm(rows[:, None, :32], 1, EPS), cache.keys)
        absorbed = np.einsum("thp,hlp->thl", own[..., :32], to_keys.reshape(count, 32, 32))
        absorbed = np.dstack([absorbed, sequences.turned(own[..., 32:])])
        turned = reference.cached(sequences.turned(rows[:, None, 32:]), cache.rotated_bits)
        cached = np.dstack([latent, turned])
        means = sequences.attend(which, absorbed, cached, latent, 0.2).reshape(-1, count, 32)
        expected.append(np.einsum("thl,hvl->thv", means, to_values.reshape(count, 32, 32)))
    weights = bench.put(np.ones(32, np.float32)), EPS, ops.matrix(keys), ops.matrix(values)
    heads = LatentHeads(
        count, 32, 16, 32, 32, 0.2, True, *weights, selected_group=group, cache=cache
    )

    inputs, shape = [queries.reshape(2, -1, count * 48), latents], (2, -1, count * 32)
    error = sequences.worst_error(ops.latent_attention, inputs, heads, np.reshape(expected, shape))
    assert error < (3e-2 if bench.in_bfloat16 else 5e-3)


def test_quantised_rows_are_selected_too(bench):
    test_grouped_heads(bench, 2, 2, CacheMode(3, 8))
    test_latent_heads(bench, 2, 2, CacheMode(6, 6))


@pytest.mark.parametrize("chosen", [(0, 3), (-1, 0), (1, 1)])
def test_the_cpu_refuses_a_selection_that_is_not_among_a_token_s_keys(bench, chosen):
    if bench.on_gpu:
        pytest.skip("a GPU trusts its own selection")
    sequences, heads = Selecting(bench, [(3, 0)], 2, 1), Heads(1, 1, 32, 1, True, selected_group=1)
    sequences.selected[0, 2] = chosen
    with pytest.raises(ValueError, match="a selection must name keys"):
        sequences.worst_error(
            bench.ops.attention, [bench.normal(2, 3, 96)], heads, np.ones((2, 3, 32))
        )

"""Pooled keys and the choice among them, against plain numpy over whole sequences."""

from dataclasses import replace

import numpy as np
import pytest

from engine.kernels import reference
from engine.kernels.ops import IndexHeads, Pooling
from tests.kernels.test_attention import EPS, Sequences


def random_pooling(bench, size, group, layer_norm, gated, **options):
    values = size * (1 + options.get("overlaps", False))
    norm, norm_bias = 1 + bench.normal(size) / 4, bench.normal(size) / 4 if layer_norm else None
    gate_bias = bench.normal(group * values) if gated else None
    return Pooling(size, group, norm, EPS, norm_bias, gate_bias, **options), values * (1 + gated)


def placed(bench, description):
    """With its numpy arrays on the back end."""
    arrays = {name: x for name, x in vars(description).items() if isinstance(x, np.ndarray)}
    return replace(description, **{name: bench.put(x) for name, x in arrays.items()})


def turn(x, pooling, frequencies, stride=1):
    """`x` is [tokens, heads, size], and its tokens lie `stride` positions apart."""
    if not pooling.turned:
        return x
    plain, rest = np.split(x, [pooling.turned.start], axis=2)
    rest = reference.rotate(rest, np.multiply(frequencies, stride), pooling.interleaved)
    return np.dstack([plain, rest])


def pooled(rows, pooling, frequencies):
    size, group, halves = pooling.size, pooling.group, 1 + pooling.overlaps
    rows = rows[: len(rows) // group * group].reshape(-1, group, rows.shape[1]).astype(float)
    values, gates = rows[..., : halves * size], np.zeros((len(rows), group, halves * size))
    if pooling.gate_bias is not None:
        gates = rows[..., halves * size : 2 * halves * size] + pooling.gate_bias.reshape(group, -1)
    if pooling.overlaps:
        values = np.hstack([np.roll(values[..., :size], 1, axis=0), values[..., size:]])
        gates = np.hstack([np.roll(gates[..., :size], 1, axis=0), gates[..., size:]])
        gates[0, :group] = -np.inf
    if pooling.norm_bias is not None:
        centred = values - values.mean(-1, keepdims=True)
        values = reference.rms_norm(centred, pooling.norm, EPS) + pooling.norm_bias
    keys = (reference.softmax(gates.swapaxes(1, 2)) * values.swapaxes(1, 2)).sum(-1)
    if pooling.norm_bias is None:
        keys = reference.rms_norm(keys, pooling.norm, EPS)
    return turn(keys[:, None], pooling, frequencies, group)[:, 0]


def with_passes(bench, sequences):
    """Each sequence takes turns at two of six slots, and leaves a cut in the third."""
    done = [0, 0]
    for batch, (which, index) in sequences:
        table = np.zeros((2, 6), np.int32)
        for rows in batch.spans:
            own = which[rows.start]
            source = 3 * own + done[own] % 2 if done[own] else -1
            done[own] += 1
            cut = rows.start + len(rows) // 2
            table[own] = rows.start, rows.stop, source, 3 * own + done[own] % 2, cut, 3 * own + 2
        yield replace(batch, passes=bench.put(table)), (which, index)


def slots_for(bench, pooling, inputs):
    rows = pooling.group * (1 + pooling.overlaps) - 1
    return bench.poisoned(6, rows * (inputs + len(pooling.turned))) if rows else None


CASES = {
    "deepseek": (6, 24, (32, 1, True, False), {"turned": range(16)}),
    "glm": (20, 8, (64, 1, True, False), {"turned": range(16), "interleaved": True}),
    "means": (3, 3, (32, 4, False, False), {"turned": range(16)}),
    "gated": (4, 2, (96, 16, True, True), {}),
    "overlapping": (
        *(4, 5, (32, 4, False, True)),
        {"turned": range(16, 32), "interleaved": True, "overlaps": True},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_token_keeps_its_best_keys(bench, case):
    if bench.interpreted and case == "glm":
        pytest.skip("the other cases have its options, and the interpreter is slow")
    count, kept, shape, options = CASES[case]
    (pooling, inputs), ops = random_pooling(bench, *shape, **options), bench.ops
    query_norm = 1 + bench.normal(pooling.size) / 4 if case == "means" else None
    heads = IndexHeads(count, pooling, query_norm is None, query_norm)
    steps = [(max(26, 3 * pooling.group), 3), (1, 1), (2, 1), (1, 0), (3, 7)]
    steps += [] if bench.interpreted else [(250, 41), (1, 1)]
    sequences = Sequences(bench, steps, 16)
    projected = bench.normal(2, sequences.length, inputs + count)
    queries = bench.normal(2, sequences.length, count * pooling.size)
    scores, frequencies = [], sequences.rotary.frequencies
    for rows, own in zip(projected, queries.reshape(2, -1, count, pooling.size), strict=True):
        own = own if query_norm is None else reference.rms_norm(own, query_norm, EPS)
        products = turn(own, pooling, frequencies) @ pooled(rows, pooling, frequencies).T
        scores.append((products.clip(0) * (rows[:, -count:, None] if heads.weighted else 1)).sum(1))
    heads = replace(placed(bench, heads), keys=placed(bench, pooling))
    pages, states = ops.kv_pages(sequences.pages, pooling), slots_for(bench, pooling, inputs)
    tolerance, checked = np.std(scores) * (3e-2 if bench.in_bfloat16 else 4e-3), 0

    for batch, where in with_passes(bench, sequences):
        batch = replace(batch, selected=ops.allocate((len(where[0]), kept), "int32"))
        rows, own = bench.put(projected[where]), bench.put(queries[where])
        ops.run(lambda: ops.pool_keys(rows, heads.keys, pages, states, batch))  # noqa: B023
        ops.run(lambda: ops.select_keys(own, rows, heads, pages, batch))  # noqa: B023

        for chosen, which, index in zip(bench.get(batch.selected, "int32"), *where, strict=True):
            seen = scores[which][index, : (index + 1) // pooling.group]
            if len(seen) > kept:
                assert chosen[0] >= 0
                assert np.all(np.diff(chosen) > 0)
                assert seen[chosen].min() > np.delete(seen, chosen).max() - tolerance
                checked += 1
    assert checked > 7


@pytest.mark.parametrize("query", [0.0, np.nan])
def test_of_equal_scores_the_earliest_are_kept(bench, query):
    (pooling, inputs), ops = random_pooling(bench, 32, 1, True, False), bench.ops
    sequences = Sequences(bench, [(7, 0)], 16)
    pages, heads = (
        ops.kv_pages(sequences.pages, pooling),
        IndexHeads(1, placed(bench, pooling), True),
    )
    batch = replace(next(iter(sequences))[0], selected=ops.allocate((7, 4), "int32"))
    rows, queries = bench.put(bench.normal(7, inputs + 1)), bench.put(np.full((7, 32), query, "f"))

    ops.run(lambda: ops.pool_keys(rows, heads.keys, pages, None, batch))
    ops.run(lambda: ops.select_keys(queries, rows, heads, pages, batch))

    assert bench.get(batch.selected, "int32")[4:].tolist() == [[0, 1, 2, 3]] * 3

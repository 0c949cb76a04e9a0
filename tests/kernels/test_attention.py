from dataclasses import replace

import numpy as np
import pytest

from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.cache_mode import UNQUANTISED
from engine.kernels.ops import PAGE_TOKENS, Batch, Heads, LatentHeads
from engine.layers.decoder import Rotary
from engine.runtime.rotations import Rotations

EPS = 1e-6


class Sequences:
    """Two sequences on scattered pages. Each step gives the number of tokens of each."""

    def __init__(self, bench, steps, rotated, window=0, unused=0):
        self.unused = unused  # columns of Batch.rotation on either side
        self.bench, self.steps, self.window = bench, steps, window
        self.rotary = Rotary(tuple(1e4 ** -np.linspace(0, 1, rotated // 2, endpoint=False)))
        self.length = int(np.sum(steps, axis=0).max())
        self.pages = 2 * (self.length // PAGE_TOKENS + 1)
        self.page_table = np.int32(bench.rng.permutation(self.pages)).reshape(2, -1)

    def __iter__(self):
        """Each step's batch, and where its tokens lie in a [sequence, position] array."""
        put, done = self.bench.put, np.zeros(2, int)
        for counts in self.steps:
            tokens = sum(counts)
            which = np.repeat(np.int32([0, 1]), counts)
            index = np.int32([i for s in (0, 1) for i in range(done[s], done[s] + counts[s])])
            rotation = Rotations(self.rotary, 0).between(0, self.length)[index]
            rotation = np.pad(rotation, ((0, 0), (self.unused, self.unused)), constant_values=9)
            spans = [rows for rows in (range(counts[0]), range(counts[0], tokens)) if rows]
            lengths = [int(index[rows[-1]]) + 1 for rows in spans]
            table = self.page_table.copy()
            for pages, start in zip(table, done, strict=True):
                if self.window:  # to read these would crash
                    pages[: max(0, start + 1 - self.window) // PAGE_TOKENS] = 1 << 30
            batch = Batch(put(index), put(which), put(table), put(rotation), spans, lengths)
            yield batch, (which, index)
            done += counts

    def worst_error(self, op, inputs, heads, expected):
        bench, ops, width = self.bench, self.bench.ops, expected.shape[-1]
        cache = ops.kv_pages(self.pages, heads)
        readout, readout_weights = bench.tensor("F32", 32, width)
        errors = []
        for batch, where in self:
            tokens = len(where[0])
            buffers = [bench.put(each[where]) for each in inputs]
            out = ops.operand("attended", tokens, width)

            ops.run(lambda: op(*buffers, heads, cache, batch, out))  # noqa: B023

            result = bench.product(out, tokens, readout)
            errors.append(reference.relative_error(result, expected[where] @ readout_weights.T))
        print("error of each step:", errors)
        return np.max(errors)


def attend(qkv, heads, frequencies):
    row = qkv.reshape(len(qkv), -1, heads.size)
    (q, k, _), v = np.split(row, [heads.queries, heads.queries + heads.kv], 1), row[:, -heads.kv :]
    if heads.norms_values:
        v = reference.rms_norm(v, 1, EPS)
    if heads.query_norm is not None:
        q = reference.rms_norm(q, heads.query_norm, EPS)
        k = reference.rms_norm(k, heads.key_norm, EPS)
    q, k = (reference.rotate(x, frequencies, heads.interleaved) for x in (q, k))
    k = reference.cached(k, heads.cache.keys, heads.cache.anchors(0))
    v = reference.cached(v, heads.cache.values)
    return reference.attend(q, k, v, heads.scale, heads.window, heads.sinks)


def grouped_error(bench, heads, sequences, mean=0):
    """The vectors in `heads` are numpy arrays."""
    qkv = bench.normal(2, sequences.length, heads.row_width) + mean
    expected = np.stack([attend(each, heads, sequences.rotary.frequencies) for each in qkv])
    vectors = {k: bench.put(v) for k, v in vars(heads).items() if isinstance(v, np.ndarray)}
    return sequences.worst_error(bench.ops.attention, [qkv], replace(heads, **vectors), expected)


@pytest.mark.parametrize(
    ("queries", "kv", "size", "rotated", "interleaved", "normed", "steps"),
    [
        (4, 2, 64, 64, True, False, [(70, 3), (1, 0), (1, 1), (3, 2), (9, 30)]),
        (8, 1, 128, 128, False, True, [(0, 255), (0, 3), (1, 1)]),
        (6, 2, 80, 32, False, False, [(63, 0), (2, 0)]),
        (2, 2, 16, 16, True, True, [(300, 0), (300, 1), (8, 0), (1, 0)]),
    ],
)
def test_ragged_steps_match_whole_sequences(
    bench, queries, kv, size, rotated, interleaved, normed, steps
):
    norms = [1 + bench.normal(size) / 4 if normed else None for _ in range(2)]
    heads = Heads(queries, kv, size, 2 * size**-0.5, interleaved, *norms, EPS)

    error = grouped_error(bench, heads, Sequences(bench, steps, rotated))
    assert error < (2e-2 if bench.in_bfloat16 else 5e-3)


@pytest.mark.parametrize(
    ("window", "steps"),
    [(0, [(20, 1), (1, 2)]), (3, [(66, 0), (5, 2)]), (70, [(200, 0), (1, 1), (7, 0), (20, 1)])],
)
def test_sinks_and_windows(bench, window, steps):
    heads = Heads(2, 1, 32, 0.3, False, window=window, sinks=2 + bench.normal(2))

    error = grouped_error(bench, heads, Sequences(bench, steps, 32, window))
    assert error < (2e-2 if bench.in_bfloat16 else 5e-3)


def test_a_long_window_is_split_and_skips_stretches(bench):
    if bench.interpreted:
        pytest.skip("too slow in the interpreter")
    test_sinks_and_windows(bench, 300, [(320, 0), (320, 0), (1, 0), (8, 0)])


@pytest.mark.parametrize(("size", "keys_are_values"), [(512, True), (32, False)])
def test_normed_values_that_may_be_the_keys(bench, size, keys_are_values):
    norms = (1 + bench.normal(size) / 4 for _ in range(2))
    heads = Heads(2, 1, size, size**-0.5, False, *norms, EPS)
    heads = replace(
        heads, norms_values=True, keys_are_values=keys_are_values, rotary=range(16, 16 + size)
    )

    error = grouped_error(bench, heads, Sequences(bench, [(17, 1), (1, 1)], size, unused=16))
    assert error < (2e-2 if bench.in_bfloat16 else 5e-3)


def latent_error(bench, sizes, before, formats, interleaved, steps, cache=UNQUANTISED):
    count, plain, rotated, value, latent = sizes
    keys, key_weights = bench.tensor(formats[0], count * latent, plain)
    values, value_weights = bench.tensor(formats[1], count * value, latent)
    norm, scale = 1 + bench.normal(latent) / 4, 1.5 * (latent + rotated) ** -0.5
    heads = LatentHeads(
        *sizes, scale, interleaved, norm, EPS, key_weights, value_weights, cache=cache
    )
    sequences = Sequences(bench, steps, rotated or 16)
    queries = bench.normal(2, sequences.length, count * (plain + rotated))
    latents = bench.normal(2, sequences.length, before + latent + rotated)
    latents[..., : before + latent] *= 3
    expected = np.stack(
        [
            reference.latent_attention(*each, heads, sequences.rotary.frequencies[: rotated // 2])
            for each in zip(queries, latents, strict=True)
        ]
    )
    ops = bench.ops
    heads = replace(
        heads, latent_norm=bench.put(norm), keys=ops.matrix(keys), values=ops.matrix(values)
    )

    return sequences.worst_error(ops.latent_attention, [queries, latents], heads, expected)


# Sizes are those of LatentHeads: queries, plain, rotated, value, latent. `before` is the number of
# columns of `latents` that belong to something else.
@pytest.mark.parametrize(
    ("sizes", "before", "formats", "interleaved", "steps"),
    [
        ((4, 32, 16, 32, 64), 0, ("F32", "F32"), True, [(1, 0), (1, 1), (3, 5), (70, 1), (9, 30)]),
        ((3, 64, 32, 32, 96), 32, ("BF16", "F16"), False, [(0, 63), (0, 2), (1, 1), (40, 0)]),
        ((1, 32, 16, 64, 32), 0, ("F16", "F16"), True, [(300, 0), (300, 1), (8, 0), (1, 1)]),
        ((21, 32, 16, 32, 32), 64, ("Q8_0", "Q4_0"), True, [(2, 20), (1, 1)]),
        ((2, 128, 64, 128, 512), 96, ("Q5_0", "Q4_K"), True, [(66, 0), (1, 0), (2, 2)]),
        ((2, 32, 0, 32, 64), 0, ("F16", "F16"), True, [(20, 1), (1, 1)]),
    ],
    ids=["ragged", "odd", "long", "many-heads", "full-size-heads", "unrotated"],
)
def test_latent_attention(bench, sizes, before, formats, interleaved, steps):
    error = latent_error(bench, sizes, before, formats, interleaved, steps)

    # What is rounded to int8 depends on whether the back end absorbs or expands.
    assert error < (3e-2 if FORMATS[formats[0]].quantised or bench.in_bfloat16 else 5e-3)


def test_long_latent_spans_expand_in_several_stretches(bench):
    if bench.interpreted:
        pytest.skip("too slow in the interpreter")
    steps = [(300, 0)] * 3 + [(230, 2), (20, 0)]
    test_latent_attention(bench, (2, 32, 32, 32, 96), 0, ("F16", "F16"), True, steps)


def test_a_norm_of_leading_columns(bench):
    for tokens in (2, 11):
        x, weight = bench.normal(tokens, 176), 1 + bench.normal(96) / 4
        x[:, 96:] = np.nan
        buffers = bench.put(x), bench.put(weight)
        out = bench.ops.operand("normed", tokens, 96)
        readout, readout_weights = bench.tensor("F32", 32, 96)

        bench.ops.run(lambda: bench.ops.rms_norm(*buffers, EPS, out))  # noqa: B023

        expected = reference.rms_norm(x[:, :96], weight, EPS) @ readout_weights.T
        error = reference.relative_error(bench.product(out, tokens, readout), expected)
        assert error < bench.tolerance("F32", tokens)

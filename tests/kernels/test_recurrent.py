"""The ops of gated and recurrent layers, against plain numpy."""

import numpy as np
import pytest

from engine.kernels import reference
from engine.kernels.ops import LEAST_DECAY, Batch, DeltaHeads, StatePass

TAPS, SLOTS, EPS = 4, 6, 1e-4


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def delta_rule(rows, sizes, tiled, least, convolution, rates, bias, norm):
    """A whole sequence, in float64."""
    keys, values, size = sizes
    cuts = np.cumsum([(2 * keys + values) * size, values * size, values])
    x, gates, writes, times = np.split(rows.astype(np.float64), cuts, axis=1)
    padded = np.pad(x, ((TAPS - 1, 0), (0, 0)))
    x = sum(padded[tap : tap + len(x)] * w for tap, w in enumerate(convolution.reshape(TAPS, -1)))
    x = (x * sigmoid(x)).reshape(len(x), -1, size)
    unit = x / np.sqrt((x * x).sum(2, keepdims=True) + 1e-6)
    used = np.arange(values) % keys if tiled else np.arange(values) // (values // keys)
    state, reads = np.zeros((values, size, size)), []
    for token in range(len(x)):
        query, key, value = unit[token, used], unit[token, keys + used], x[token, 2 * keys :]
        time, rate = (times[token] + bias).reshape(values, 1, -1), rates[:, None, None]
        state *= np.exp(least * sigmoid(-rate * time) if least else rate * np.logaddexp(0, time))
        error = value - np.einsum("hvk,hk->hv", state, key)
        state += np.einsum("h,hv,hk->hvk", sigmoid(writes[token]), error, key)
        reads.append(np.einsum("hvk,hk->hv", state, query) / np.sqrt(size))
    normed = np.array(reads) / np.sqrt(np.mean(np.square(reads), 2, keepdims=True) + EPS) * norm
    return normed.reshape(gates.shape) * (1 if least else gates) * sigmoid(gates)


def floats_of(bench, operand):
    if not bench.on_gpu:
        return operand.copy()
    rows = operand.floats if operand.halves is None else operand.halves
    return bench.get(rows, str(rows.dtype).removeprefix("torch.")).astype(np.float32)


def narrow(bench, rows):
    halves = bench.on_gpu and len(rows) > 8
    return bench.put(rows.astype(np.float16 if halves else np.float32))


def steps_of(bench, *steps):
    """A span is a text, its tokens, the slots from and to, and the length kept in slot 5.

    Yield each step's batch, and what takes its rows from some texts.
    """
    for spans in steps:
        passes, rows = np.zeros((len(spans) + 1, 6), np.int32), []
        for number, (_, start, stop, source, target, kept) in enumerate(spans):
            first = rows[-1].stop if rows else 0
            rows.append(range(first, first + stop - start))
            cut = first + max(kept - start, 0)
            passes[number] = StatePass(first, rows[-1].stop, source, target, cut, 5)
        sequence = np.repeat(np.arange(len(rows), dtype=np.int32), list(map(len, rows)))
        batch = Batch(None, bench.put(sequence), None, None, rows, passes=bench.put(passes))
        yield batch, lambda texts, own=spans: np.vstack([texts[t][a:b] for t, a, b, *_ in own])


@pytest.mark.parametrize(
    ("sizes", "tiled", "least"),
    [((2, 4, 32), True, 0), ((2, 6, 128), False, 0), ((2, 2, 32), False, LEAST_DECAY)],
)
def test_the_delta_rule_goes_on_from_any_slot(bench, sizes, tiled, least):
    if bench.interpreted and sizes[2] > 32:
        pytest.skip("too slow in the interpreter")
    ops, (keys, values, size) = bench.ops, sizes
    channels = (2 * keys + values) * size
    rates, times = -np.geomspace(1e-3, 40, values, dtype=np.float32), values
    if least:  # some columns forget all that they can, and others nothing
        rates, times = -np.ones(values, np.float32), values * size
    bias = bench.normal(times) * (8 if least else 1)
    vectors = bench.normal(TAPS * channels) / 2, rates, bias, bench.normal(size)
    heads = DeltaHeads(*sizes, tiled, *map(bench.put, vectors), EPS, bool(least), least)
    texts = bench.normal(2, 60, channels + values * (size + 1) + times)
    # Keys that repeat, and are written in full, are the hard case for a chunk.
    texts[0, 8:40, :channels], texts[0, 8:40, -values - times : -times] = texts[0, 8, :channels], 6
    expected = [delta_rule(text, sizes, tiled, least, *vectors) for text in texts]
    states = bench.poisoned(SLOTS, (TAPS - 1) * channels + values * size * size)

    for batch, rows_of in steps_of(
        bench,
        [(0, 0, 45, -1, 0, 38), (1, 0, 2, -1, 1, 0)],
        [(1, 2, 3, 1, 2, 0), (0, 38, 41, 5, 3, 0)],
        [(0, 45, 49, 0, 4, 46)],
        [(1, 3, 4, 2, 1, 0), (0, 46, 60, 5, 0, 0)],
    ):
        rows, apart = rows_of(texts), []
        if least:
            x, gates, writes, time = np.split(rows, np.cumsum([channels, times, values]), axis=1)
            rows, apart = np.hstack([x, writes, x]), [narrow(bench, gates), narrow(bench, time)]
        out, wanted = ops.operand("attended", len(rows), values * size), rows_of(expected)
        arguments = narrow(bench, rows), heads, states, batch, out, apart
        for _ in range(1 if bench.interpreted else 2):  # a second run does no harm
            ops.run(lambda given=arguments: ops.delta_rule(*given))
        error = reference.relative_error(floats_of(bench, out), wanted)
        # A GPU solves chunks in float16, which costs 1.3% on those keys and under 0.1% on others.
        on_gpu = 0.02 if len(rows) > 40 else 5e-3
        assert error < (on_gpu if bench.on_gpu else 1e-4)


@pytest.mark.parametrize(("tokens", "columns"), [(2, 1), (2, 544), (9, 544)])
def test_sigmoid_gate(bench, tokens, columns):
    (operand, x), gates = bench.operand(tokens, 544), 4 * bench.normal(tokens, columns)
    buffer, (stored, weights) = narrow(bench, gates), bench.tensor("Q8_0", 32, 544)
    bench.ops.run(lambda: bench.ops.sigmoid_gate(buffer, operand))
    wanted = x * sigmoid(gates) @ weights.T
    assert reference.relative_error(bench.product(operand, tokens, stored), wanted) < 0.02


def test_norms_of_parts_of_a_row(bench):
    x, weights = bench.normal(3, 160), (bench.normal(96), bench.normal(48))
    buffer, vectors = bench.put(x), [bench.put(each) for each in weights]
    bench.ops.run(lambda: bench.ops.norm_parts(buffer, vectors, EPS))
    x[:, :96] = reference.rms_norm(x[:, :96], weights[0], EPS)
    x[:, 96:144] = reference.rms_norm(x[:, 96:144], weights[1], EPS)
    assert reference.relative_error(bench.get(buffer), x) < 1e-5

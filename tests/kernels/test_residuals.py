"""The ops of a residual of several streams, against plain numpy."""

import numpy as np
import pytest

from engine.formats import FORMATS, RAW_TYPES
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.kernels.residual_ops import HyperMix, LayerStart, NgramWeights
from engine.weights import StoredTensor
from tests.kernels.test_recurrent import SLOTS, floats_of, narrow, sigmoid, steps_of

# More columns than a program or a piece takes.
STREAMS, HIDDEN, EPS = 4, 544, 1e-4
WIDTH = STREAMS * HIDDEN


def by_stream(rows):
    return rows.reshape(len(rows), STREAMS, -1)


def normed(rows, weight):
    return by_stream(rows) / np.sqrt(np.mean(by_stream(rows) ** 2, 2)[..., None] + EPS) * weight


def assert_near(bench, found, wanted):
    wanted = wanted.reshape(found.shape)
    assert reference.relative_error(found, wanted) < (2e-3 if bench.on_gpu else 1e-5)


def layer_start(bench, tokens, shares, echo):
    kept = bench.poisoned(tokens, shares) if shares else None
    operand = bench.ops.operand("normed", tokens, HIDDEN)
    return LayerStart(operand, bench.poisoned(tokens, HIDDEN), kept, echo)


def check_start(bench, start, wanted):
    assert_near(bench, floats_of(bench, start.input), wanted)
    if start.echo:
        assert_near(bench, bench.get(start.result), wanted)
    else:
        assert not bench.get(start.result).any()


@pytest.mark.parametrize(("tokens", "echo"), [(2, True), (9, False)])
def test_gated_streams(bench, tokens, echo):
    ops, residuals = bench.ops, bench.ops.residuals
    streams, gates = bench.normal(2, tokens, WIDTH)
    weight, logits, result = bench.normal(WIDTH), 8 * bench.normal(tokens, 68), gates[:, :HIDDEN]
    held, on_device = bench.put(streams), (narrow(bench, gates), narrow(bench, logits))
    operand, inner = ops.operand("all", tokens, WIDTH), ops.operand("inner", tokens, 32)
    start, vector, added = (
        layer_start(bench, tokens, STREAMS, echo),
        *map(bench.put, (weight, result)),
    )

    def step():
        residuals.norm_runs(held, STREAMS, vector, EPS, operand)
        residuals.take_columns(on_device[1], 32, inner, silu_scale=0.25)
        residuals.blend(operand, *on_device, start)
        residuals.spread(added, start.shares, held)

    ops.run(step)
    low = logits[:, 32:64] / 4
    assert_near(bench, floats_of(bench, inner), low * sigmoid(low))
    mean = (normed(streams, weight.reshape(STREAMS, -1)) * sigmoid(by_stream(gates))).mean(1)
    check_start(bench, start, mean)
    shares = 2 * sigmoid(logits[:, 64:, None] / STREAMS)
    assert_near(bench, bench.get(held), by_stream(streams) + shares * result[:, None])


@pytest.mark.parametrize("count", [0, STREAMS, STREAMS * (2 + STREAMS)])
def test_hyper_connections(bench, count):
    residuals, tokens, rounds = bench.ops.residuals, 2, 3
    streams, result, norm = bench.normal(tokens, WIDTH), *np.split(bench.normal(3, HIDDEN), [2])
    raw, bias, scales = bench.normal(tokens, count), bench.normal(count), np.float32([0.5, 1, 3])
    logits, *vectors = (bench.put(each) if count else None for each in (raw, scales, bias))
    mix = HyperMix(STREAMS, rounds, 0.01, *vectors, bench.put(norm[0]), EPS)
    held, start = bench.put(streams), layer_start(bench, tokens, max(count - STREAMS, 0), False)
    bench.ops.run(lambda: residuals.collapse(held, logits, mix, start))
    reads, writes, moves = np.split(raw * scales.repeat([4, 4, 16])[:count] + bias, [4, 8], axis=1)
    weights = sigmoid(reads[..., None]) + mix.eps if count else 1 / STREAMS
    check_start(bench, start, reference.rms_norm((by_stream(streams) * weights).sum(1), norm, EPS))
    if start.shares is None:
        return
    moves = np.exp(by_stream(moves))
    moves = moves / moves.sum(2, keepdims=True) + mix.eps
    for axis in [1] + [2, 1] * (rounds - 1):
        moves /= moves.sum(axis, keepdims=True) + mix.eps
    added = bench.put(result)
    bench.ops.run(lambda: residuals.spread(added, start.shares, held))
    wanted = moves.swapaxes(1, 2) @ by_stream(streams)
    assert_near(bench, bench.get(held), wanted + 2 * sigmoid(writes[..., None]) * result[:, None])


def test_ngrams_go_on_from_any_slot(bench):
    hidden, taps, dilation = 32 if bench.interpreted else 160, 3, 2
    width, history = STREAMS * hidden, (taps - 1) * dilation
    norms, weights = bench.normal(3, STREAMS, hidden), bench.normal(taps, width)
    texts, expected = bench.normal(2, 12, 2 * width + hidden), []
    for streams, keys, value in (np.split(text, [width, 2 * width], axis=1) for text in texts):
        scores = (normed(keys, norms[0]) * normed(streams, norms[1])).sum(2) / np.sqrt(hidden)
        gated = sigmoid(np.sign(scores) * np.sqrt(np.abs(scores)))[..., None] * value[:, None]
        padded = np.pad(normed(gated, norms[2]).reshape(-1, width), ((history, 0), (0, 0)))
        sums = sum(padded[tap * dilation :][: len(gated)] * weights[tap] for tap in range(taps))
        expected.append(streams + gated.reshape(-1, width) + sums * sigmoid(sums))
    vectors = (bench.put(each.ravel()) for each in (*norms, weights))
    layer, states = NgramWeights(*vectors, dilation, EPS), bench.poisoned(SLOTS, history * width)
    steps = [(0, 0, 8, -1, 0, 6), (1, 0, 1, -1, 1, 0)], [(1, 1, 3, 1, 2, 0), (0, 6, 7, 5, 3, 0)]
    for batch, rows_of in steps_of(bench, *steps, [(1, 3, 4, 2, 1, 0), (0, 8, 10, 0, 4, 0)]):
        streams, projected = np.split(rows_of(texts), [width], axis=1)
        arguments = narrow(bench, projected), layer, states, batch, bench.put(streams)
        bench.ops.run(lambda given=arguments: bench.ops.residuals.add_ngrams(*given))
        assert_near(bench, bench.get(arguments[-1]), rows_of(expected))


def test_a_table_is_read_from_parts_in_several_files(tmp_path):
    rng, residuals = np.random.default_rng(0), CpuOps(2).residuals
    (first, top), (second, bottom) = (
        reference.random_tensor(tmp_path, FORMATS["Q5_0"], (rows, 160), rng) for rows in (90, 7)
    )
    rows, out = rng.integers(97, size=(40, 4)), np.empty((40, 640), np.float32)
    residuals.table_reader([first.rows(50, 90), second, first.rows(0, 50)], 0.5)(rows, out)
    wanted = np.vstack([top[50:], bottom, top[:50]])[rows].reshape(out.shape)
    np.testing.assert_allclose(out, wanted / 2, atol=1e-6)


def test_a_table_of_e4m3_has_one_scale(tmp_path):
    (tmp_path / "table").write_bytes(bytes([0, 0x38, 0xC4, 0x01, 0x7E]))
    table = StoredTensor("table", tmp_path / "table", 1, (1, 4), RAW_TYPES["F8_E4M3"])
    out = np.empty((1, 4), np.float32)
    CpuOps(1).residuals.table_reader([table], 2.0)(np.array([[0]]), out)
    assert out.tolist() == [[2, -6, 2**-8, 896]]

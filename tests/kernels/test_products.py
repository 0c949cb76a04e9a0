import numpy as np
import pytest

from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.reference import relative_error


@pytest.mark.parametrize("tokens", [1, 3, 13])
@pytest.mark.parametrize("format", FORMATS)
def test_a_product_matches_the_gguf_package(bench, format, tokens):
    # Both widths end inside a chunk of the widest instruction set, and span two tiles.
    columns = 1120 if FORMATS[format].block_weights <= 32 else 1280
    stored, weights = bench.tensor(format, 37, columns)
    x, values = bench.operand(tokens, columns)
    expected = reference.product(values, weights, bench.rounds(format, tokens))
    result = bench.product(x, tokens, stored)
    assert relative_error(result, expected) < bench.tolerance(format, tokens)


@pytest.mark.parametrize("tokens", [1, 7, 301])
def test_stacked_formats_with_bias_and_scale_add_to_the_output(bench, tokens):
    parts = [("Q4_K", 96), ("Q6_K", 32), ("F16", 48)]
    tensors = [bench.tensor(format, rows, 256) for format, rows in parts]
    matrices = [bench.ops.matrix(stored) for stored, _ in tensors]
    x, values = bench.operand(tokens, 256)
    bias, before = bench.normal(176), bench.normal(tokens, 176)
    bias_buffer, out = bench.put(bias), bench.put(before)

    bench.ops.run(
        lambda: bench.ops.linear(x, matrices, out, bias=bias_buffer, scale=0.5, accumulate=True)
    )

    products = [
        reference.product(values, weights, bench.rounds(stored.format.name, tokens))
        for stored, weights in tensors
    ]
    expected = before + 0.5 * (np.hstack(products) + bias)
    assert relative_error(bench.get(out), expected) < bench.tolerance("Q4_K", tokens)


@pytest.mark.parametrize(("format", "tokens"), [("Q4_0", 1), ("BF16", 2), ("Q8_0", 70)])
def test_a_gated_mlp(bench, format, tokens):
    (gate, gate_weights), (up, up_weights) = (bench.tensor(format, 160, 96) for _ in range(2))
    down, down_weights = bench.tensor(format, 96, 160)
    x, values = bench.operand(tokens, 96)
    inner = bench.ops.operand("inner", tokens, 160)
    matrices = bench.ops.matrix(gate), bench.ops.matrix(up)

    bench.ops.run(lambda: bench.ops.gated(x, *matrices, inner))

    rounds = bench.rounds(format, tokens)
    expected = reference.gated(values, gate_weights, up_weights, rounds)
    expected = reference.product(expected, down_weights, rounds)
    result = bench.product(inner, tokens, down)
    assert relative_error(result, expected) < 2 * bench.tolerance(format, tokens)


def test_add_rows(bench):
    x, source = bench.normal(20, 96), bench.ops.host_array((20, 96), "float32")
    source[:], out = bench.normal(20, 96), bench.put(x)
    bench.ops.run(lambda: bench.ops.add_rows(source[3:17], out[3:17]))
    wanted = np.vstack((x[:3], (x + source)[3:17], x[17:]))
    np.testing.assert_array_equal(bench.get(out), wanted)


def test_take_rows(bench):
    x, rows = bench.normal(20, 96), np.int32([19, 0, 7])
    buffers = bench.put(x), bench.put(rows), bench.poisoned(3, 96)
    bench.ops.run(lambda: bench.ops.take_rows(*buffers))
    np.testing.assert_array_equal(bench.get(buffers[2]), x[rows])

"""The sets that round large steps, where the CPU has them, and AMX's twin in software everywhere.

Rounding weights and activations to bfloat16 costs about 0.25% in a product.
"""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.kernels.ops import ExpertShare, ExpertWeights, Gating, Routing
from engine.kernels.reference import relative_error
from engine.native import native

AMX = "amx", "plain_amx"
on_amx = pytest.mark.parametrize("ops", AMX, indirect=True)
on_vectors = pytest.mark.parametrize("ops", ["avx512_bf16"], indirect=True)
in_blocks_of_256 = pytest.mark.parametrize(
    "format", [name for name, format in FORMATS.items() if format.block_weights == 256]
)


@pytest.fixture(scope="module")
def ops(request):
    if request.param not in (*native.instruction_sets(), "plain_amx"):
        pytest.skip(f"this CPU has no {request.param}")
    return CpuOps(2, instruction_set=request.param)


def linear(ops, x, matrix, rows):
    out = np.zeros((len(x), rows), np.float32)
    ops.run(lambda: ops.linear(x, [matrix], out))
    return out


def product_error(ops, folder, format, rows, columns, tokens):
    rng = np.random.default_rng(rows)
    stored, weights = reference.random_tensor(folder, FORMATS[format], (rows, columns), rng)
    x = rng.standard_normal((tokens, columns), np.float32)
    out = linear(ops, x, ops.matrix(stored), rows)
    return np.linalg.norm(out - x @ weights.T) / np.linalg.norm(x @ weights.T)


@pytest.mark.parametrize(
    ("ops", "format"),
    [
        *product(AMX, sorted(FORMATS.keys() - {"F32"})),
        *product(["avx512_bf16"], ["F16", "BF16", "F8_128"]),
    ],
    indirect=["ops"],
)
@settings(max_examples=4, derandomize=True, deadline=None)
@given(rows=st.integers(8, 70), units=st.integers(1, 19), tokens=st.integers(9, 40))
def test_any_shape_is_nearer_than_with_int8(ops, tmp_path_factory, format, rows, units, tokens):
    block = FORMATS[format].block_weights
    rows += 0 if FORMATS[format].quantised else 512
    columns = -(-units * 32 // block) * block
    error = product_error(ops, tmp_path_factory.mktemp("w"), format, rows, columns, tokens)
    assert 1e-4 < error < 3.5e-3


@on_vectors
@in_blocks_of_256
@settings(max_examples=4, derandomize=True, deadline=None)
@given(rows=st.integers(1, 70), blocks=st.integers(1, 3), tokens=st.integers(9, 40))
def test_a_block_of_256_becomes_the_nearest_bytes(ops, format, rows, blocks, tokens):
    rng, columns, format = np.random.default_rng(rows), 256 * blocks, FORMATS[format]
    data = reference.random_blocks(format, (rows, columns), rng)
    matrix = ops.matrix_from(data.ravel(), format, (rows, columns))
    exact = reference.decode(data, format).reshape(-1, 256)

    rounded = linear(ops, np.eye(columns, dtype=np.float32), matrix, rows).T

    # A step covers the levels that the block's scales allow, whether they occur or not.
    errors = (rounded.reshape(-1, 256) - exact) / np.abs(exact).max(1, keepdims=True) * 127
    assert np.abs(errors).max() < 1.1
    assert 0.1 < errors.std() < 0.36
    assert abs(errors.mean()) < 0.1

    # Whole numbers, with 127 in each 64, lose nothing to rounding.
    x = rng.integers(-127, 128, (tokens, columns)).astype(np.float32)
    x[:, ::64] = 127
    x *= np.repeat(rng.uniform(0.1, 9, (tokens, columns // 64)), 64, axis=1)
    np.testing.assert_allclose(linear(ops, x, matrix, rows), x @ rounded.T, atol=0.02)


@on_vectors
@in_blocks_of_256
@pytest.mark.parametrize("fill", [0x00, 0x77, 0x80, 0xFF])
def test_the_largest_levels_do_not_wrap_round(ops, format, fill):
    format = FORMATS[format]
    block = np.full((1, format.block_bytes), fill, np.uint8)
    for scale in 0.01, -0.01, 0:
        reference.set_scales(block, format, np.full((1, 1), scale))
        matrix, exact = ops.matrix_from(block[0], format, (1, 256)), reference.decode(block, format)
        rounded = linear(ops, np.eye(256, dtype=np.float32), matrix, 1).T
        np.testing.assert_allclose(rounded, exact, rtol=0.1, atol=abs(scale) * 8)


@on_vectors
def test_bytes_hide_no_nan(ops):
    rng, format = np.random.default_rng(0), FORMATS["Q4_K"]
    data = reference.random_blocks(format, (3, 256), rng)
    reference.set_scales(data[2:], format, np.full((1, 1), np.nan))
    x = np.zeros((9, 256), np.float32)
    x[1, 77] = np.nan

    out = linear(ops, x, ops.matrix_from(data.ravel(), format, (3, 256)), 3)

    expected = np.zeros((9, 3), np.float32)
    expected[1] = expected[:, 2] = np.nan
    np.testing.assert_array_equal(out, expected)


@on_amx
@pytest.mark.parametrize(
    ("rows", "columns", "tokens"), [(37, 128, 9), (32, 1408, 33), (70, 4608, 300)]
)
def test_weights_that_share_scales_stay_integers(ops, rows, columns, tokens):
    rng = np.random.default_rng(0)
    format = replace(FORMATS["Q4_128"], shares_scales=True)
    blocks = reference.random_blocks(format, (rows, columns), rng).reshape(rows, -1, 66)
    blocks[..., :2] = blocks[:, np.arange(columns // 128) // 4 * 4, :2]
    matrix = ops.matrix_from(blocks.ravel(), format, (rows, columns))
    # Whole numbers, with 127 in each group, lose nothing to rounding.
    x = rng.integers(-127, 128, (tokens, columns)).astype(np.float32)
    x[:, ::32] = 127
    x *= np.repeat(rng.uniform(0.1, 9, (tokens, 9)), 512, axis=1)[:, :columns]
    x[1, 5], out = np.nan, np.empty((tokens, rows), np.float32)

    ops.run(lambda: ops.linear(x, [matrix], out))

    expected = x @ reference.decode(blocks.reshape(rows, -1), format).T
    assert np.isnan(out[1]).all()
    assert relative_error(np.delete(out, 1, 0), np.delete(expected, 1, 0)) < 1e-5


@on_amx
def test_long_rows_go_through_several_panels(ops, tmp_path):
    assert product_error(ops, tmp_path, "Q4_K", 70, 2304, 300) < 3.5e-3


@pytest.mark.parametrize("ops", [*AMX, "avx512_bf16"], indirect=True)
def test_routers_are_not_rounded(ops, tmp_path):
    rng = np.random.default_rng(0)
    stored, weights = reference.random_tensor(tmp_path, FORMATS["BF16"], (512, 64), rng)
    route = ops.router(stored, Gating(False), None)
    x = rng.standard_normal((20, 64), np.float32)
    out = Routing(np.empty((20, 8), np.int32), np.empty((20, 8), np.float32))

    ops.run(lambda: route(x, out))

    chosen, shares = reference.route(x @ weights.T, 8, Gating(False))
    np.testing.assert_array_equal(out.experts, chosen)
    np.testing.assert_allclose(out.weights, shares, rtol=2e-5)


@on_amx
def test_busy_and_quiet_experts_mix_in_one_step(ops, tmp_path):
    rng = np.random.default_rng(0)
    tensors = [reference.random_tensor(tmp_path, FORMATS["Q4_0"], (6, 96, 96), rng) for _ in "gud"]
    bank = ops.expert_bank(
        ExpertWeights(*(stored.unstack() for stored, _ in tensors)), 2, ExpertShare(range(6))
    )
    x, logits = rng.standard_normal((60, 96), np.float32), rng.standard_normal((60, 6))
    chosen, weights = reference.route(logits - 0.7 * np.arange(6), 2, Gating(True))
    counts = np.bincount(chosen.ravel())
    assert counts.min() <= 4 < 32 < counts.max()
    out = np.zeros_like(x)

    ops.run(lambda: ops.mix_experts(x, bank, Routing(chosen, weights), 1.0, out))

    floats = tuple(values for _, values in tensors)
    assert relative_error(out, reference.mix_experts(x, floats, chosen, weights, False)) < 2e-2

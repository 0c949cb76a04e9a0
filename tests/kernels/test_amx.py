"""AMX, where the CPU has it, and everywhere on its twin in software.

Weights and activations are rounded to bfloat16, which costs about 0.25% in a product.
"""

from dataclasses import replace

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


@pytest.fixture(scope="module", params=["amx", "plain_amx"])
def ops(request):
    if request.param == "amx" and "amx" not in native.instruction_sets():
        pytest.skip("this CPU has no AMX")
    return CpuOps(2, instruction_set=request.param)


def product_error(ops, folder, format, rows, columns, tokens):
    rng = np.random.default_rng(rows)
    stored, weights = reference.random_tensor(folder, FORMATS[format], (rows, columns), rng)
    x, out = rng.standard_normal((tokens, columns), np.float32), np.zeros((tokens, rows), "f")
    matrix = ops.matrix(stored)
    ops.run(lambda: ops.linear(x, [matrix], out))
    return np.linalg.norm(out - x @ weights.T) / np.linalg.norm(x @ weights.T)


@pytest.mark.parametrize("format", sorted(FORMATS.keys() - {"F32"}))
@settings(max_examples=4, derandomize=True, deadline=None)
@given(rows=st.integers(8, 70), units=st.integers(1, 19), tokens=st.integers(9, 40))
def test_any_shape_is_nearer_than_with_int8(ops, tmp_path_factory, format, rows, units, tokens):
    block = FORMATS[format].block_weights
    rows += 0 if FORMATS[format].quantised else 512
    columns = -(-units * 32 // block) * block
    error = product_error(ops, tmp_path_factory.mktemp("w"), format, rows, columns, tokens)
    assert 1e-4 < error < 3.5e-3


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


def test_long_rows_go_through_several_panels(ops, tmp_path):
    assert product_error(ops, tmp_path, "Q4_K", 70, 2304, 300) < 3.5e-3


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

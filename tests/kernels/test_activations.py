"""Activations other than SwiGLU, biased and scaled experts, and Gemma's ops on rows."""

import numpy as np
import pytest

from engine.kernels import reference
from engine.kernels.ops import (
    GEGLU,
    Activation,
    ExpertShare,
    ExpertVectors,
    ExpertWeights,
    Gating,
    Routing,
)

CLAMPED = Activation(gain=1.702, limit=0.8, shift=1.0)


def clamped(gate, up):
    gate, up = np.minimum(gate, 0.8), np.clip(up, -0.8, 0.8)
    return gate / (1 + np.exp(-1.702 * gate)) * (up + 1)


def geglu(gate, up):
    return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up


@pytest.mark.parametrize(("activation", "formula"), [(CLAMPED, clamped), (GEGLU, geglu)])
def test_a_gated_product(bench, activation, formula):
    gate, up, down = (bench.tensor("F32", 32, 32) for _ in range(3))
    (x, values), inner = bench.operand(2, 32), bench.ops.operand("inner", 2, 32)
    matrices = bench.ops.matrix(gate[0]), bench.ops.matrix(up[0])

    bench.ops.run(lambda: bench.ops.gated(x, *matrices, inner, activation))

    expected = formula(values @ gate[1].T, values @ up[1].T) @ down[1].T
    assert reference.relative_error(bench.product(inner, 2, down[0]), expected) < 1e-5


@pytest.mark.parametrize(("tokens", "resident"), [(1, 1), (2, 3), (9, 2)])
def test_biases_and_scales_of_experts_and_their_router(bench, tokens, resident):
    ops, hidden, inner = bench.ops, 32, 64
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    stored, (gate, up, down) = zip(*(bench.tensor("F32", 3, *each) for each in shapes), strict=True)
    sizes = (3, inner), (3, inner), (3, hidden), (3,)
    vectors, values = zip(*(bench.tensor("F32", *each) for each in sizes), strict=True)
    weights = ExpertWeights(*(each.unstack() for each in stored), CLAMPED, ExpertVectors(*vectors))
    bank = ops.expert_bank(weights, 2, ExpertShare.first(resident, 3))
    (router, router_values), bias = bench.tensor("F32", 3, hidden), bench.normal(3)
    route = ops.router(router, Gating(True), bank, bench.put(bias))
    routing = Routing(bench.put(np.zeros((tokens, 2), np.int32)), bench.poisoned(tokens, 2))
    rows, norms = bench.normal(tokens, hidden), bench.normal(2, hidden)
    out, source, buffers = bench.put(0 * rows), bench.put(rows), [bench.put(each) for each in norms]

    def step():
        x, routed_by = (ops.operand(name, tokens, hidden) for name in ("x", "routed_by"))
        ops.rms_norm(source, buffers[0], 1e-5, x)
        ops.rms_norm(source, buffers[1], 1e-5, routed_by)
        route(routed_by, routing)
        ops.mix_experts(x, bank, routing, 1.0, out)

    ops.run(step)

    x, routed_by = (reference.rms_norm(rows, each, 1e-5) for each in norms)
    chosen, shares = reference.route(routed_by @ router_values.T + bias, 2, Gating(True))
    gate_bias, up_bias, down_bias, scale = values
    expected = np.zeros_like(x)
    for (token, choice), e in np.ndenumerate(chosen):
        gated = clamped(gate[e] @ x[token] + gate_bias[e], up[e] @ x[token] + up_bias[e])
        expected[token] += shares[token, choice] * scale[e] * (down[e] @ gated + down_bias[e])
    assert reference.relative_error(bench.get(out), expected) < 2 * bench.tolerance("F32", tokens)


def test_adding_a_normed_row(bench):
    x, weight, before = bench.normal(3, 96), bench.normal(96), bench.normal(3, 96)
    source, weights, out = map(bench.put, (x, weight, before))
    bench.ops.run(lambda: bench.ops.add_normed(source, weights, 1e-5, 0.7, out))
    expected = 0.7 * (before + reference.rms_norm(x, weight, 1e-5))
    assert reference.relative_error(bench.get(out), expected) < 1e-6


def test_the_soft_cap(bench):
    x = 40 * bench.normal(2, 203 if bench.interpreted else 9003)
    x[0, :3] = np.nan, 1e30, -1e30
    buffer = bench.put(x)
    bench.ops.run(lambda: bench.ops.soft_cap(buffer, 30.0))
    np.testing.assert_allclose(bench.get(buffer), 30 * np.tanh(x / 30), atol=3e-5)

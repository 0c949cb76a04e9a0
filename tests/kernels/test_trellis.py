"""Products with EXL3 weights, against the plain reference of tests/formats/exl3.py."""

import numpy as np
import pytest

from engine.kernels import reference
from engine.kernels.ops import Deferral, ExpertShare, ExpertWeights, Gating, Routing
from engine.kernels.reference import relative_error
from tests.formats import exl3

# The GPU rounds transformed inputs to float16, and the CPU leaves levels unrounded.
TOLERANCE = 2e-3


def matrix(bench, rows, columns, bits=4, codebook="mcg", packed=""):
    return exl3.random_matrix(bench.folder, (rows, columns), bits, codebook, bench.rng, packed)


def stacked_product(bench, tokens, parts, bias=None, **options):
    """What the op gives, what was there before, and the plain product."""
    weights = np.vstack([values for _, values in parts])
    matrices = [bench.ops.matrix(stored) for stored, _ in parts]
    x, values = bench.operand(tokens, weights.shape[1])
    before = bench.normal(tokens, len(weights))
    out, bias = bench.put(before), None if bias is None else bench.put(bias)
    bench.ops.run(lambda: bench.ops.linear(x, matrices, out, bias=bias, **options))
    return bench.get(out), before, values @ weights.T


@pytest.mark.parametrize("tokens", [1, 3])
def test_every_width_and_codebook(bench, tokens):
    formats = [(bits, codebook) for bits in range(1, 9) for codebook in exl3.CODEBOOKS]
    if bench.interpreted:  # Half of the widths for each loop, with the codebooks in turn.
        formats = [(bits, exl3.CODEBOOKS[bits % 3]) for bits in range(1 + tokens // 2, 9, 2)]
    parts = [matrix(bench, 128, 128, *format) for format in formats]
    result, _, expected = stacked_product(bench, tokens, parts)
    assert relative_error(result.reshape(-1, 128), expected.reshape(-1, 128)) < TOLERANCE


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_stack_of_padded_cut_and_float_matrices_adds_to_the_output(bench, tokens):
    whole, weights = matrix(bench, 300, 288, 3, "mul1", packed="u")
    cut = whole.rows(144, 272).columns(128, 288), weights[144:272, 128:]
    parts = [cut, bench.tensor("F32", 16, 160), matrix(bench, 48, 160, 6, "", packed="v")]
    bias = bench.normal(192)
    result, before, product = stacked_product(
        bench, tokens, parts, bias, scale=0.5, accumulate=True
    )
    assert relative_error(result, before + 0.5 * (product + bias)) < TOLERANCE


@pytest.mark.parametrize("tokens", [1, 301])
def test_a_matrix_of_many_bands_and_blocks(bench, tokens):
    if bench.interpreted:
        pytest.skip("too slow in the interpreter")
    whole, weights = matrix(bench, 1408, 384, 2, "mul1")
    result, _, expected = stacked_product(bench, tokens, [(whole.rows(32, 1400), weights[32:1400])])
    assert relative_error(result, expected) < TOLERANCE


def test_a_gated_pair_feeds_any_format(bench):
    tokens = 2
    (gate, gate_weights), (up, up_weights) = (matrix(bench, 160, 96, bits) for bits in (4, 5))
    down, down_weights = bench.tensor("F32", 32, 160)
    x, values = bench.operand(tokens, 96)
    inner, pair = bench.ops.operand("inner", tokens, 160), [bench.ops.matrix(m) for m in (gate, up)]

    bench.ops.run(lambda: bench.ops.gated(x, *pair, inner))

    expected = reference.gated(values, gate_weights, up_weights, False) @ down_weights.T
    assert relative_error(bench.product(inner, tokens, down), expected) < 2 * TOLERANCE


@pytest.mark.parametrize(("tokens", "resident"), [(1, 3), (2, 1), (10, 1)])
def test_a_mixture_of_experts(bench, tokens, resident):
    ops, shapes = bench.ops, ((64, 96), (64, 96), (96, 64))
    made = [[matrix(bench, *shape, 3) for _ in range(3)] for shape in shapes]
    stored, weights = (tuple(tuple(each[i] for each in role) for role in made) for i in range(2))
    bank = ops.expert_bank(ExpertWeights(*stored), 2, ExpertShare.first(resident, 3))
    chosen, shares = reference.route(bench.normal(tokens, 3), 2, Gating(True))
    routing = Routing(bench.put(chosen), bench.put(shares))
    x, values = bench.operand(tokens, 96)
    before = bench.normal(tokens, 96) / 8
    out = bench.put(before)

    ops.run(lambda: ops.mix_experts(x, bank, routing, 0.7, out, deferral=Deferral(tokens % 2)))

    now = slice(2 - tokens % 2)
    mixed = reference.mix_experts(
        values, [*map(np.stack, weights)], chosen[:, now], shares[:, now], False
    )
    assert relative_error(bench.get(out), before + 0.7 * mixed) < 2 * TOLERANCE

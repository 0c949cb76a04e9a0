from dataclasses import replace

import numpy as np
import pytest

from engine.kernels import reference
from engine.kernels.ops import Deferral, ExpertShare, ExpertWeights, Gating, Routing


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "gating", "biased"),
    [
        (1, 128, 8, Gating(True), False),
        (11, 40, 6, Gating(False), False),
        (9, 160, 6, Gating(False, groups=8, kept_groups=3), False),
        (9, 256, 8, Gating(True, sigmoid=True, groups=8, kept_groups=4, group_leaders=2), True),
        (9, 15, 5, Gating(False, sigmoid=True, groups=5, kept_groups=2, group_leaders=2), True),
        (2, 384, 8, Gating(True, sigmoid=True, group_leaders=2), True),
        (3, 24, 4, Gating(True), True),
        (3, 256, 6, Gating(True, sigmoid=True, root_softplus=True), True),
    ],
    ids=["qwen", "plain", "v2", "v3", "odd-groups", "kimi", "biased-softmax", "v4"],
)
def test_routing(bench, tokens, experts, top_k, gating, biased):
    # Few distinct logits and biases make ties, of experts and of groups. Positive logits keep
    # sums of different sigmoids apart, and negative ranks show up a mask of zeros.
    logits = np.abs(np.round(bench.normal(tokens, experts) * 3) / 2)
    bias = bench.rng.choice(np.float32([-1, -1.25]), experts) if biased else None
    if gating.group_leaders == 2 and gating.groups > 1:
        # Sums of equal pairs in another order may round apart, so keep one bias in each group.
        bias = np.repeat(bias[: gating.groups] / 8 - 1, experts // gating.groups)
    buffer, loaded = bench.put(logits), replace(gating, bias=bench.put(bias) if biased else None)
    out = Routing(bench.put(np.full((tokens, top_k), -1, np.int32)), bench.poisoned(tokens, top_k))

    bench.ops.run(lambda: bench.ops.route(buffer, loaded, out))

    chosen, weights = reference.route(logits, top_k, replace(gating, bias=bias))
    np.testing.assert_array_equal(bench.get(out.experts, "int32"), chosen)
    np.testing.assert_allclose(bench.get(out.weights), weights, rtol=1e-5)


class Mixture:
    """Five experts, of which each token chooses three."""

    def __init__(self, bench, formats, tokens, resident, size=256):
        tensors = [bench.tensor(format, 5, size, size) for format in formats]
        stored = ExpertWeights(*(tensor.unstack() for tensor, _ in tensors))
        self.bank = bench.ops.expert_bank(stored, 3, ExpertShare.first(resident, 5))
        self.matrices = [weights for _, weights in tensors]
        # Expert 0 gets every token, and expert 4 few.
        logits = bench.normal(tokens, 5) + np.array([9, 0, 0, 0, -2])
        self.chosen, weights = reference.route(logits, 3, Gating(True))
        self.weights = np.float32(weights + 0.3)
        self.routing = Routing(bench.put(self.chosen), bench.put(self.weights))
        self.rounds = bench.rounds(formats[0], tokens)
        self.tolerance = 2 * max(bench.tolerance(format, tokens) for format in formats)
        if not self.rounds and formats[0] != "BF16":
            self.tolerance = 0.02  # the CPU's experts round, and the GPU's do not

    def expected(self, x, choices=slice(None)):
        chosen, weights = self.chosen[:, choices], self.weights[:, choices]
        return reference.mix_experts(x, self.matrices, chosen, weights, self.rounds)


@pytest.mark.parametrize(
    ("formats", "tokens", "resident"),
    [
        (("Q4_K", "Q4_K", "Q6_K"), 1, 5),
        (("IQ1_S", "Q5_K", "Q8_0"), 4, 2),
        (("Q4_K", "Q4_K", "Q6_K"), 2, 0),
        (("BF16", "BF16", "BF16"), 20, 3),
        (("Q4_0", "Q4_0", "Q4_K"), 300, 4),
    ],
)
def test_a_mixture_of_experts(bench, formats, tokens, resident):
    if bench.interpreted:
        tokens = min(tokens, 40)
    mixture = Mixture(bench, formats, tokens, resident)
    x, values = bench.operand(tokens, 256)
    before = bench.normal(tokens, 256) / 8
    out = bench.put(before)

    bench.ops.run(lambda: bench.ops.mix_experts(x, mixture.bank, mixture.routing, 0.7, out))

    expected = before + 0.7 * mixture.expected(values)
    assert reference.relative_error(bench.get(out), expected) < mixture.tolerance


@pytest.mark.parametrize(("tokens", "resident"), [(1, 0), (2, 5), (10, 2)])
def test_ops_meanwhile_add_to_the_same_output(bench, tokens, resident):
    ops, mixture = bench.ops, Mixture(bench, ["Q8_0"] * 3, tokens, resident, size=64)
    shared = [bench.tensor("Q8_0", 64, 64) for _ in range(3)]
    gate, up, down = (ops.matrix(stored) for stored, _ in shared)
    x, values = bench.operand(tokens, 64)
    out = bench.put(np.zeros((tokens, 64), np.float32))

    def meanwhile():
        inner = ops.operand("inner", tokens, 64)
        ops.gated(x, gate, up, inner)
        ops.linear(inner, [down], out, accumulate=True)

    ops.run(lambda: ops.mix_experts(x, mixture.bank, mixture.routing, 2, out, meanwhile=meanwhile))

    inner = reference.gated(values, shared[0][1], shared[1][1], mixture.rounds)
    expected = 2 * mixture.expected(values) + reference.product(inner, shared[2][1], mixture.rounds)
    assert reference.relative_error(bench.get(out), expected) < mixture.tolerance


@pytest.mark.parametrize(("tokens", "left"), [(1, (1, 2)), (3, (3, 3)), (20, (2, 1))])
def test_deferred_experts_join_the_next_mixture(bench, tokens, left):
    if bench.interpreted and tokens > 1:
        pytest.skip("slow in the interpreter, and tests/gpu/test_cache.py has it too")
    ops, scales, left = bench.ops, (0.5, 2.0, 1.5), (*left, 0)
    layers = [Mixture(bench, ["Q8_0"] * 3, tokens, 5, size=64) for _ in scales]
    inputs, norm = bench.normal(3, tokens, 64), bench.put(np.ones(64, np.float32))
    buffers = [bench.put(x) for x in inputs]
    outs = [bench.poisoned(tokens, 64) for _ in layers]
    # As in a model, every layer overwrites the operand and the routing of the one before.
    routing = Routing(bench.put(layers[0].chosen), bench.put(layers[0].weights))
    sources = [
        [bench.host(array) for array in (layer.chosen, layer.weights, x)]
        for layer, x in zip(layers, inputs, strict=True)
    ]

    def step():
        for i, layer in enumerate(layers):
            x = ops.operand("normed", tokens, 64)
            ops.rms_norm(buffers[i], norm, 1e-5, x)
            for source, target in zip(
                sources[i], (routing.experts, routing.weights, outs[i]), strict=True
            ):
                ops.upload(source, target)
            deferral = Deferral(left[i], collects=i > 0)
            ops.mix_experts(x, layer.bank, routing, scales[i], outs[i], deferral=deferral)

    recorded = ops.record(step)
    recorded()
    recorded()

    late = 0
    for i, layer in enumerate(layers):
        x = reference.rms_norm(inputs[i], np.ones(64), 1e-5)
        expected = inputs[i] + scales[i] * layer.expected(x, slice(3 - left[i])) + late
        assert reference.relative_error(bench.get(outs[i]), expected) < layer.tolerance
        late = scales[i] * layer.expected(x, slice(3 - left[i], 3))

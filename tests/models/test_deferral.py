"""Expert deferral, against transformers with hooks that hold back the same experts."""

import pytest

from engine.checkpoint import open_checkpoint
from engine.kernels.ops import Deferral
from engine.layers.deferral import defer_experts, self_contained
from engine.models import build_decoder
from engine.runtime.step import Span
from tests.models import oracle
from tests.tiny_models import tiny_model


def defer_in_transformers(model, deferred):
    """Layer 0 is dense, and the last takes no part."""
    mixtures, late = [layer.mlp for layer in model.model.layers[1:-1]], []

    def hook(mixture, inputs, whole):
        x = inputs[0][0]
        logits, weights, chosen = mixture.gate.forward(x)
        ranks = (logits.sigmoid() + mixture.gate.e_score_correction_bias).gather(1, chosen)
        held_back = ranks.argsort().argsort() < deferred
        whole = whole + (late.pop() if late else 0)
        if mixture is mixtures[-1]:
            return whole
        late.append(mixture.experts(x, chosen, weights * held_back))
        return whole - late[-1]

    for mixture in mixtures:
        mixture.register_forward_hook(hook)
    return model


@pytest.fixture(scope="module", params=[1, 4])
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deferral")
    tiny_model("deepseek_v3", num_hidden_layers=5).write_safetensors(folder)
    model = defer_in_transformers(oracle.load_reference(folder), request.param)
    return folder, request.param, oracle.run_reference(folder, model, request.param)


@pytest.mark.parametrize("placement", oracle.PLACEMENTS)
def test_deferred_experts_join_one_layer_later(case, placement):
    folder, deferred, expected = case
    oracle.assert_matches(folder, expected, placement, deferred)
    with pytest.raises(AssertionError):
        oracle.assert_matches(folder, expected, placement)


def test_steps_and_their_outputs_make_no_difference(case):
    folder, deferred, (tokens, wanted) = case
    runner = oracle.load_runner(folder, deferred=deferred)
    runner.step([Span(tokens[:7], 0, oracle.PAGES, 0)])
    runner.step([Span([9] * 5, 0, [1], 1), Span(tokens[7:60], 7, oracle.PAGES, 0)])
    oracle.assert_close(runner.step([Span(tokens[60:], 60, oracle.PAGES, 3)]), wanted[-3:])
    # A later request reuses a prefix, and shares a step with another.
    spans = [Span(tokens[40:45], 40, oracle.PAGES, 2), Span([9], 5, [1], 0)]
    oracle.assert_close(runner.step(spans), wanted[43:45])


def test_a_chain_skips_dense_layers_and_ends_with_its_device(tmp_path):
    model = tiny_model("qwen3_moe", num_hidden_layers=6, mlp_only_layers=[1])
    plain = build_decoder(open_checkpoint(str(model.write_safetensors(tmp_path))))
    blocks = defer_experts(plain, 9).blocks

    def deferrals(blocks):
        return [block.feed_forward.deferral for block in blocks if block.experts]

    starts, goes_on, ends = Deferral(3), Deferral(3, True), Deferral(0, True)
    assert deferrals(blocks) == [starts, goes_on, goes_on, ends, Deferral()]
    assert deferrals(self_contained(blocks[:3])) == [starts, ends]
    assert deferrals(self_contained(blocks[3:])) == [starts, ends, Deferral()]
    assert defer_experts(plain, 0) == plain

"""What DeepSeek V4 has beyond the shared tests: its layouts, its tables and its refusals."""

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.models import build_decoder
from engine.runtime.step import Span, StateSlots
from tests import tiny_v4
from tests.models import oracle
from tests.tiny_models import tiny_model

TABLE = "layers.0.ffn.gate.tid2eid"


@pytest.fixture
def model():
    return tiny_model("deepseek_v4")


def logits(path):
    return oracle.load_runner(path).step([Span(range(60), 0, [0], 60)]).copy()


def test_the_published_layout_has_experts_of_four_bits_and_scaled_fp8(tmp_path, model):
    from safetensors.torch import save_file

    torch, name = oracle.torch, "layers.1.attn.wq_a.weight"
    small = (64 * torch.tensor(model.weights[name])).to(torch.float8_e4m3fn)
    model.weights[name] = small.float().numpy() / 64
    expected = logits(model.write_safetensors(tmp_path))
    tensors = {key: torch.tensor(x) for key, x in tiny_v4.as_published(model.weights).items()}
    tensors |= {name: small, name.replace("weight", "scale"): torch.tensor([[121]]).byte()}
    tensors |= {key: x.view(torch.float8_e8m0fnu) for key, x in tensors.items() if ".scale" in key}
    save_file(tensors | {"mtp.0.norm.weight": torch.ones(64)}, tmp_path / "model.safetensors")

    experts = build_decoder(open_checkpoint(str(tmp_path))).blocks[0].experts
    assert experts.down[0].format.name == "MXFP4"
    # Products with such experts round their inputs, which tips a few near-ties.
    assert np.median(np.abs(logits(tmp_path) - expected)) < 0.02 * expected.std()


def test_the_vision_variant_runs_its_text_part(tmp_path, model):
    expected, noise = logits(model.write_safetensors(tmp_path / "text")), np.float32(range(8))
    tensors = model.gguf_tensors() | {f"blk.{n}.exp_probs_b_vl.bias": noise for n in range(4)}
    converted = model.write_gguf(tmp_path / "m.gguf", tensors=tensors)
    names = "vision.norm.weight", "aligner.w1.bias", "image_start", "layers.0.ffn.gate.bias"
    model.weights |= dict.fromkeys(
        (*names, *(f"layers.{n}.ffn.gate.bias_vl" for n in range(4))), noise
    )
    for path in converted, model.write_safetensors(tmp_path / "vision"):
        oracle.assert_close(logits(path), expected)


def test_a_step_can_resume_from_a_cut_in_any_place_of_a_group(tmp_path, model):
    runner = oracle.load_runner(model.write_gguf(tmp_path / "m.gguf"))
    expected = runner.step([Span(range(60), 0, [0], 60)]).copy()
    for cut in 1, 15, 16, 45, 46:
        runner.step([Span([*range(cut), *[9] * 7], 0, [1], 0, StateSlots(0, 1, cut, 2))])
        resumed = runner.step([Span(range(cut, 60), cut, [1], 60 - cut, StateSlots(2, 0))])
        oracle.assert_close(resumed, expected[cut:])


@pytest.mark.parametrize("row", [(0, 1, 8), (-1, 0, 1), (2, 5, 2)])
def test_a_table_must_name_different_experts(tmp_path, model, row):
    model.weights[TABLE][7] = row
    with pytest.raises(EngineError, match="tid2eid should name different experts"):
        build_decoder(open_checkpoint(str(model.write_safetensors(tmp_path))))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hash_layers": 4}, "the last by 'moe'"),
        ({"num_hash_layers": 0}, r"lacks the tensor \S*gate.bias"),
        ({"layer_types": ["full_attention"] * 4}, "one of V4's kinds of attention"),
        ({"layer_types": None, "compress_ratios": [0, 4]}, "each of 4 layers"),
        ({"compress_rates": {"compressed_sparse_attention": 8}}, "attention = 8 is not supported"),
        ({"scoring_func": "sigmoid"}, "scoring_func = 'sigmoid' is not supported"),
        ({"o_groups": 3}, "needs equal groups of heads"),
        ({"sliding_window": 1}, "sliding_window = 1 should be"),
        ({"qk_rope_head_dim": 64}, "should rotate pairs of a head"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, model, settings, message):
    model.config |= settings
    with pytest.raises(EngineError, match=message):
        build_decoder(open_checkpoint(str(model.write_safetensors(tmp_path))))

"""What only the families with gated delta nets have: their refusals, formats and cuts."""

from dataclasses import replace

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.layers.sharding import Share
from engine.models import build_decoder
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots
from tests.tiny_models import tiny_model

PLAN = Plan(64, ThreadPlan(1), step_sequences=2)


def build(path):
    return build_decoder(open_checkpoint(str(path)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "kimi_linear"}, "'kimi_linear', which is not supported.*qwen3_next"),
        ({"linear_key_head_dim": 96}, "linear_key_head_dim = 96 is not supported"),
        ({"linear_value_head_dim": 64}, "linear_value_head_dim = 64 is not supported"),
        ({"linear_num_key_heads": 3}, "should divide the 4 value heads"),
        ({"linear_conv_kernel_dim": 9}, "the most is 8"),
        ({"layer_types": ["sliding_attention"] * 3}, "should give each layer"),
        ({"layer_types": ["linear_attention"]}, "should give each layer"),
        ({"partial_rotary_factor": 1.5}, "should rotate whole pairs"),
        ({"attn_output_gate": False}, "attn_output_gate = False is not supported"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, settings, message):
    model = tiny_model("qwen3_next")
    model.config |= settings
    with pytest.raises(EngineError, match=message):
        build(model.write_safetensors(tmp_path))


def test_layers_alternate_by_an_interval_and_survive_rounding_at_load(tmp_path):
    model = tiny_model("qwen3_next", num_experts_per_tok=8)
    exact = build(model.write_safetensors(tmp_path / "exact"))
    model.config |= {"layer_types": None, "full_attention_interval": 2}
    checkpoint = open_checkpoint(str(model.write_safetensors(tmp_path / "rounded", "BF16")))
    rounded = build_decoder(replace(checkpoint, quantize=FORMATS["Q8_0"]))
    span = Span(range(20), 0, [0], 20)
    logits = (ModelRunner(each, PLAN).step([span]) for each in (rounded, exact))
    assert np.median(list(map(reference.relative_error, *logits))) < 0.12


def test_ranks_cut_reordered_heads_between_blocks(tmp_path):
    heads = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 128}
    model = tiny_model("qwen3_5_text", linear_value_head_dim=128, **heads)
    layer = build(model.write_gguf(tmp_path / "m.gguf")).blocks[0].attention
    rng = np.random.default_rng(0)
    stored, weights = reference.random_tensor(tmp_path, FORMATS["Q4_K"], layer.output.shape, rng)
    parts = [replace(layer, output=stored).shard(Share((1, 1, 1), rank)) for rank in range(3)]
    assert [part.heads for part in parts] == [4, 0, 4]
    wanted = np.hstack([weights[:, 256:512], weights[:, 768:]])
    np.testing.assert_allclose(CpuOps(1).dequantise(parts[2].output), wanted, atol=1e-6)


@pytest.mark.parametrize("slots", [None, StateSlots(1, 1), StateSlots(0, 5)])
def test_a_span_with_no_sound_slots_is_not_run(tmp_path, slots):
    runner = ModelRunner(build(tiny_model("qwen3_next").write_gguf(tmp_path / "m.gguf")), PLAN)
    with pytest.raises(ValueError, match="slots"):
        runner.step([Span([1], 1, [0], 1, slots)])

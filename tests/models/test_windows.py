"""What the shared family test leaves out of gpt-oss and Gemma 4."""

import json

import pytest

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.layers.deferral import defer_experts
from engine.models import build_decoder
from tests.models import oracle
from tests.tiny_models import tiny_model


def build(model, folder):
    return build_decoder(open_checkpoint(str(model.write_safetensors(folder))))


def test_gemma_as_it_is_published_with_a_vision_tower(tmp_path):
    text = oracle.load_reference(tiny_model("gemma4_text").write_safetensors(tmp_path / "text"))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "position_embedding_size": 4}
    tower = sizes | {"num_hidden_layers": 1, "head_dim": 8}
    config = oracle.transformers.Gemma4Config(text_config=text.config, vision_config=tower)
    whole = oracle.transformers.Gemma4ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")

    assert json.loads((tmp_path / "whole" / "config.json").read_text())["model_type"] == "gemma4"
    oracle.assert_matches(tmp_path / "whole", oracle.run_reference(tmp_path / "text", text))


def test_gpt_oss_s_other_settings(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    model = tiny_model("gpt_oss", layer_types=kinds, swiglu_limit=2.0, swiglu_alpha=1.3)
    del model.config["rope_scaling"]
    model.config["max_position_embeddings"] = 131072
    folder = model.write_safetensors(tmp_path)
    oracle.assert_matches(folder, oracle.run_reference(folder))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gemma4_text", {"hidden_size_per_layer_input": 32}, "hidden_size_per_layer_input = 32"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers = 1"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"attention_k_eq_v": False}, "lacks the tensor .*v_proj"),
        ("gpt_oss", {"num_hidden_layers": 2**31}, "more than the model has tensors"),
        ("gpt_oss", {"layer_types": ["linear_attention"] * 2}, "should give each layer"),
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, family, settings, message):
    model = tiny_model(family)
    model.config |= settings
    with pytest.raises(EngineError, match=message):
        build(model, tmp_path)


def test_gemma_s_experts_cannot_be_deferred(tmp_path):
    with pytest.raises(EngineError, match="--deferred-experts"):
        defer_experts(build(tiny_model("gemma4_text"), tmp_path), 1)

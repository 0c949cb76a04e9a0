"""The layouts and settings in which DeepSeek and Kimi reach their users."""

from dataclasses import replace

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.kernels import reference
from engine.models import build_decoder, deepseek
from engine.runtime.step import Span
from tests.models import oracle
from tests.tiny_models import tiny_model


def build(path):
    return build_decoder(open_checkpoint(str(path)))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v3")
    return oracle.run_reference(tiny_model("deepseek_v3").write_safetensors(folder))


@pytest.fixture
def model():
    return tiny_model("deepseek_v3")


@pytest.mark.parametrize("layout", [("kv_b",), ("kv_b", "k_b", "v_b")])
def test_gguf_with_the_combined_matrix(tmp_path, model, expected, layout):
    path = replace(model, latent_layout=layout).write_gguf(tmp_path / "m.gguf")
    oracle.assert_matches(path, expected)
    assert ("attn_k_b" in build(path).blocks[0].attention.keys.name) == ("k_b" in layout)


def test_gguf_with_heads_end_to_end(tmp_path, model, expected):
    tensors = model.gguf_tensors()
    for name in [name for name in tensors if name.endswith(("attn_k_b.weight", "attn_v_b.weight"))]:
        tensors[name] = np.concatenate(tensors[name])
    oracle.assert_matches(model.write_gguf(tmp_path / "m.gguf", tensors=tensors), expected)


@pytest.mark.parametrize("layout", [("kv_b",), ("k_b", "v_b")])
def test_quantised_gguf(tmp_path, model, expected, layout):
    path = replace(model, latent_layout=layout).write_gguf(tmp_path / "m.gguf", "Q8_0")
    runner, (tokens, wanted) = oracle.load_runner(path), expected
    spans = [Span(tokens[:60], 0, oracle.PAGES, 60)]
    spans += [Span([tokens[i]], i, oracle.PAGES, 1) for i in range(60, len(tokens))]
    logits = np.vstack([runner.step([span]).copy() for span in spans])
    errors = [reference.relative_error(*rows) for rows in zip(logits, wanted, strict=True)]
    # At eight bits, some tokens go to another expert.
    assert np.median(errors[:60]) < 0.1
    assert np.median(errors[60:]) < 0.1


def test_the_prediction_layer_is_left_out(tmp_path, model, expected):
    last = {name: values for name, values in model.weights.items() if ".layers.2." in name}
    model.weights |= {name.replace("layers.2", "layers.3"): values for name, values in last.items()}
    metadata = {"deepseek2.block_count": 4, "deepseek2.nextn_predict_layers": 1}
    oracle.assert_matches(model.write_gguf(tmp_path / "m.gguf", metadata=metadata), expected)
    model.weights["model.layers.3.eh_proj.weight"] = np.ones((64, 128), np.float32)
    with pytest.raises(EngineError, match=r"no place: 'model\.layers\.3\."):
        build(model.write_safetensors(tmp_path / "unannounced"))
    model.config["num_nextn_predict_layers"] = 1
    oracle.assert_matches(model.write_safetensors(tmp_path / "announced"), expected)


def test_the_language_model_of_a_newer_kimi(tmp_path, model, expected):
    text = model.config | {"model_type": "kimi_k2"}
    model.config = {"model_type": "kimi_k25", "text_config": text, "vision_config": {}}
    model.weights = {f"language_model.{name}": values for name, values in model.weights.items()}
    for name in ("vision_tower.encoder.final_layernorm.weight", "mm_projector.pre_norm.weight"):
        model.weights[name] = np.ones(32, np.float32)
    oracle.assert_matches(model.write_safetensors(tmp_path), expected)


def test_a_bias_stands_for_sigmoid_where_gguf_is_silent(tmp_path, model, expected):
    metadata = {"deepseek2.expert_gating_func": None}
    oracle.assert_matches(model.write_gguf(tmp_path / "m.gguf", metadata=metadata), expected)


def test_early_gguf_files_get_their_models_groups(tmp_path, model, expected, monkeypatch):
    silent = {"deepseek2.expert_group_count": None, "deepseek2.expert_group_used_count": None}
    early = model.write_gguf(tmp_path / "early.gguf", metadata=silent)
    assert build(early).blocks[1].feed_forward.gating.groups == 1
    known = {"expert_group_count": 4, "expert_group_used_count": 2}
    monkeypatch.setitem(deepseek._LOST_IN_CONVERSION, (3, 64, 16), known)
    oracle.assert_matches(early, expected)
    stated = model.write_gguf(tmp_path / "m.gguf", metadata={"deepseek2.expert_group_count": 1})
    assert build(stated).blocks[1].feed_forward.gating.groups == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "deepseek_v32"}, r"lacks the tensor \S*indexer"),
        ({"index_topk": 2048}, "index_topk = 2048 calls for an indexer under V3's name"),
        ({"llama_4_scaling": {"beta": 0.1}}, "attention scaled by position"),
        ({"scoring_func": "sqrtsoftplus"}, "scoring_func = 'sqrtsoftplus' is not supported"),
        ({"topk_method": "gready"}, "topk_method = 'gready' is not supported"),
        ({"moe_layer_freq": 2}, "moe_layer_freq = 2 is not supported"),
        ({"attention_bias": True}, "attention_bias = True is not supported"),
        ({"n_group": 3}, "should divide the 16 experts"),
        ({"n_group": 16, "topk_group": 8}, "should divide the 16 experts"),
        ({"n_group": 8, "topk_group": 1}, "should keep 4 experts"),
        ({"topk_group": 5}, "should keep 4 experts or more in 4 groups"),
        ({"qk_rope_head_dim": 8}, "size 8 is not supported"),
        ({"qk_nope_head_dim": 48}, "size 48 is not supported"),
        ({"kv_lora_rank": 128}, r"kv_b_proj.weight has the shape \[256, 64\]"),
        ({"q_lora_rank": None}, r"lacks the tensor \S*q_proj"),
        ({"n_shared_experts": 0}, r"no place: '\S*shared_experts"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, model, settings, message):
    model.config |= settings
    with pytest.raises(EngineError, match=message):
        build(model.write_safetensors(tmp_path))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.indexer.top_k", 2048),
        ("attention.temperature_scale", 0.5),
        ("expert_gating_func", 4),
    ],
)
def test_gguf_variants_are_refused_by_name(tmp_path, model, key, value):
    path = model.write_gguf(tmp_path / "m.gguf", metadata={f"deepseek2.{key}": value})
    with pytest.raises(EngineError, match=f"{key} = .* is not supported"):
        build(path)

"""Whatever the kernels cannot run, or would run wrongly, is refused by name from the headers."""

import json

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.models import build_decoder
from tests.tiny_models import tiny_model


def build(path):
    return build_decoder(open_checkpoint(str(path)))


@pytest.fixture(params=["gguf", "safetensors"])
def write(request, tmp_path):
    return lambda model: getattr(model, f"write_{request.param}")(tmp_path / "tiny")


def test_unknown_architecture_lists_the_known(tmp_path):
    path = tiny_model().write_gguf(tmp_path / "m.gguf", metadata={"general.architecture": "mamba"})
    with pytest.raises(EngineError, match=r"'mamba'.*granitemoe, .*llama.*qwen3"):
        build(path)


def test_unsupported_types_are_named_with_a_tensor(tmp_path):
    model = tiny_model(hidden_size=256)
    tensors = model.gguf_tensors()
    for name, kind in [("blk.0.attn_q.weight", "TQ1_0"), ("blk.1.ffn_up_exps.weight", "TQ2_0")]:
        tensors[name] = tensors[name], kind
    with pytest.raises(EngineError, match=r"TQ1_0 .*blk.0.attn_q.*TQ2_0 .*blk.1.ffn_up_exps.*Q4_K"):
        build(model.write_gguf(tmp_path / "m-IQ1_S.gguf", tensors=tensors))


def test_unsupported_safetensors_type(tmp_path):
    path = tiny_model().write_safetensors(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"', 1))
    with pytest.raises(EngineError, match=r"I32 \(tensor 'model.embed_tokens.weight'\)"):
        build(path)


def test_missing_tensor(write):
    model = tiny_model()
    del model.weights["model.layers.1.self_attn.v_proj.weight"]
    with pytest.raises(EngineError, match=r"lacks the tensor \S*1\.(attn_v|self_attn.v_proj)\."):
        build(write(model))


def test_missing_head_of_an_untied_model(tmp_path):
    model = tiny_model("llama")
    del model.weights["lm_head.weight"]
    with pytest.raises(EngineError, match="lacks the tensor lm_head"):
        build(model.write_safetensors(tmp_path))


def test_some_biases_without_the_others(write):
    model = tiny_model("llama", attention_bias=True)
    del model.weights["model.layers.0.self_attn.k_proj.bias"]
    with pytest.raises(EngineError, match=r"lacks the tensor \S*k\S*\.bias"):
        build(write(model))


def test_tensor_that_nothing_uses(write):
    model = tiny_model("llama")
    model.weights["model.layers.0.mlp.up_proj.bias"] = np.ones(96, np.float32)
    with pytest.raises(EngineError, match=r"no place: '\S*up\S*\.bias'"):
        build(write(model))


def test_saved_rotary_frequencies_are_harmless(tmp_path):
    model = tiny_model("llama")
    model.weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    assert len(build(model.write_safetensors(tmp_path)).blocks) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 128}, r"shape \[8, \d+, 64\], but .* \[8, \d+, 64\]"),
        ({"num_hidden_layers": 1}, "no place"),
        ({"num_hidden_layers": 2**31}, r"lacks the tensor \S*\.2\."),
        ({"num_local_experts": 2**31}, r"calls for \[2147483648, 64\]"),
        ({"num_experts_per_tok": 9}, "more than the 8 experts"),
        ({"num_key_value_heads": 3}, "should divide the 4 query heads"),
        ({"num_attention_heads": 0}, "at least 1"),
        ({"hidden_size": None}, "lacks the setting hidden_size or embedding_length"),
        ({"rms_norm_eps": float("nan")}, "nan should be a number"),
        ({"logits_scaling": 0.0}, "above 0"),
    ],
)
def test_settings_that_contradict_the_weights(tmp_path, changes, message):
    model = tiny_model()
    tensors = model.gguf_tensors()
    model.config |= changes
    gguf_path = model.write_gguf(tmp_path / "m.gguf", tensors=tensors)
    for path in (gguf_path, model.write_safetensors(tmp_path / "folder")):
        with pytest.raises(EngineError, match=message):
            build(path)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"hidden_size": 48, "head_dim": 16}, "rows of 48 weights"),
        ("llama", {"intermediate_size": 80}, "rows of 80 weights"),
        ("qwen3_moe", {"moe_intermediate_size": 16}, "rows of 16 weights"),
        (
            "llama",
            {"head_dim": 16, "num_attention_heads": 3, "num_key_value_heads": 1},
            "rows of 48",
        ),
        ("llama", {"head_dim": 24}, "heads of size 24"),
        ("llama", {"head_dim": 528}, "heads of size 528"),
    ],
)
def test_shapes_that_the_kernels_cannot_take(write, family, settings, message):
    with pytest.raises(EngineError, match=message):
        build(write(tiny_model(family, **settings)))


def test_experts_of_mixed_types(tmp_path):
    model = tiny_model("mixtral")
    tensors = model.gguf_tensors()
    for expert, values in enumerate(tensors.pop("blk.0.ffn_up_exps.weight")):
        tensors[f"blk.0.ffn_up.{expert}.weight"] = values, "Q8_0" if expert == 5 else "F16"
    with pytest.raises(EngineError, match=r"ffn_up\.5\.weight is Q8_0, but .* is F16"):
        build(model.write_gguf(tmp_path / "m.gguf", tensors=tensors))


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_act": "gelu"},
        {"mlp_bias": True},
        {"is_causal": False},
        {"partial_rotary_factor": 0.5},
        {"rope_scaling": {"type": "longrope"}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 2, "extrapolation_factor": 0.5}},
    ],
    ids=json.dumps,
)
def test_config_settings_that_would_change_results(tmp_path, settings):
    with pytest.raises(EngineError, match=r"config\.json: \w+ = .* is not supported"):
        build(tiny_model("llama", **settings).write_safetensors(tmp_path))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.causal", False),
        ("rope.dimension_count", 8),
        ("rope.scaling.type", "longrope"),
        ("expert_gating_func", 2),
        ("expert_weights_scale", 2.5),
    ],
)
def test_gguf_settings_that_would_change_results(tmp_path, key, value):
    path = tiny_model("mixtral").write_gguf(tmp_path / "m.gguf", metadata={f"llama.{key}": value})
    with pytest.raises(EngineError, match=f"{key} = .* is not supported"):
        build(path)


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("mistral", {}, 2048),
        ("mistral", {"sliding_window": 100}, 100),
        ("qwen3", {"sliding_window": 100}, 2048),
        ("qwen3", {"sliding_window": 100, "use_sliding_window": True}, 100),
        (
            "qwen3",
            {
                "rope_scaling": {
                    "type": "yarn",
                    "factor": 4,
                    "original_max_position_embeddings": 1024,
                }
            },
            4096,
        ),
    ],
)
def test_longest_context(tmp_path, family, settings, expected):
    assert build(tiny_model(family, **settings).write_safetensors(tmp_path)).max_context == expected

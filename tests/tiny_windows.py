"""What tiny_models.py needs for the families with sliding windows."""

import re

import numpy as np

_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 32}
_GPT_OSS = {
    "head_dim": 32,
    "attention_bias": True,
    "sliding_window": 20,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "rope_scaling": _YARN | {"truncate": False},
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA = {
    "hidden_activation": "gelu_pytorch_tanh",
    "head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "sliding_window": 20,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 500.0},
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
    },
}
# GGUF's architecture, transformers' class, and what the family adds to config.json.
FAMILIES = {"gpt_oss": ("gpt-oss", "GptOss", _GPT_OSS), "gemma4_text": ("gemma4", "Gemma4", _GEMMA)}
GGUF_KEYS = {
    "sliding_window": "attention.sliding_window",
    "top_k_experts": "expert_used_count",
    "final_logit_softcapping": "final_logit_softcapping",
}
_GEMMA_NAMES = {
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    "pre_feedforward_layernorm_2.weight": "pre_ffw_norm_2.weight",
    **{
        f"post_feedforward_layernorm{n}.weight": f"post_ffw_norm{n}.weight"
        for n in ("", "_1", "_2")
    },
    "router.proj.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "layer_scalar": "layer_output_scale.weight",
}


def _is_gemma(config):
    return config["model_type"] == "gemma4_text"


def complete(config):
    """Add the settings that follow from the others."""
    if _is_gemma(config):
        layers = range(config["num_hidden_layers"], 0, -1)
        config.setdefault("layer_types", [_FULL if left % 2 else _SLIDING for left in layers])
        del config["rope_theta"], config["hidden_act"]


def block_shapes(config, layer, plain):
    """A block's tensors, from its `plain` norms and attention."""
    if _is_gemma(config):
        return _gemma_shapes(config, layer, plain)
    count, hidden = config["num_local_experts"], config["hidden_size"]
    width = config["intermediate_size"]
    return plain | {
        "self_attn.sinks": (config["num_attention_heads"],),
        "mlp.router.weight": (count, hidden),
        "mlp.router.bias": (count,),
        "mlp.experts.gate_up_proj": (count, hidden, 2 * width),
        "mlp.experts.gate_up_proj_bias": (count, 2 * width),
        "mlp.experts.down_proj": (count, width, hidden),
        "mlp.experts.down_proj_bias": (count, hidden),
    }


def _gemma_heads(config, kind):
    if kind == _SLIDING:
        return config["head_dim"], config["num_key_value_heads"]
    own = config["attention_k_eq_v"]
    return config["global_head_dim"], config[
        "num_global_key_value_heads" if own else "num_key_value_heads"
    ]


def _gemma_shapes(config, layer, plain):
    hidden, width, kind = (
        config["hidden_size"],
        config["intermediate_size"],
        config["layer_types"][layer],
    )
    size, kv_heads = _gemma_heads(config, kind)
    queries = config["num_attention_heads"] * size
    shapes = plain | {
        "self_attn.q_proj.weight": (queries, hidden),
        **{f"self_attn.{role}_proj.weight": (kv_heads * size, hidden) for role in "kv"},
        "self_attn.o_proj.weight": (hidden, queries),
        **{f"self_attn.{role}_norm.weight": (size,) for role in "qk"},
        **{f"mlp.{role}_proj.weight": (width, hidden) for role in ("gate", "up")},
        "mlp.down_proj.weight": (hidden, width),
        **{f"{side}_feedforward_layernorm.weight": (hidden,) for side in ("pre", "post")},
        "layer_scalar": (1,),
    }
    if kind == _FULL and config["attention_k_eq_v"]:
        del shapes["self_attn.v_proj.weight"]
    if not config["enable_moe_block"]:
        return shapes
    count, width = config["num_experts"], config["moe_intermediate_size"]
    return shapes | {
        **{name: (hidden,) for name in _GEMMA_NAMES if re.search(r"_\d", name)},
        "router.proj.weight": (count, hidden),
        "router.scale": (hidden,),
        "router.per_expert_scale": (count,),
        "experts.gate_up_proj": (count, 2 * width, hidden),
        "experts.down_proj": (count, hidden, width),
    }


def adjust(config, weights):
    """Make the family's own features matter to the logits, and keep scores moderate."""
    gains = {}
    if config["model_type"] == "gpt_oss":
        # With these, some gated values are clamped.
        gains = {"sinks": 4, "gate_up_proj": 7, "down_proj": 0.1, "q_proj.weight": 0.5}
    elif _is_gemma(config):
        gains = {"q_norm.weight": 0.15, "router.proj.weight": 8, "embed_tokens.weight": 0.5}
    for name, values in weights.items():
        values *= next((gain for ending, gain in gains.items() if name.endswith(ending)), 1)
        if _is_gemma(config) and name.endswith(("scale", "scalar")):
            values[:] = 1 + np.tanh(values * len(values) ** 0.5) / 2


def gguf_settings(config):
    if not _is_gemma(config):
        return {}
    own = {
        "attention.sliding_window_pattern": [kind == _SLIDING for kind in config["layer_types"]],
        "attention.head_count_kv": [
            _gemma_heads(config, kind)[1] for kind in config["layer_types"]
        ],
    }
    for ending, kind in ("", _FULL), ("_swa", _SLIDING):
        own[f"rope.freq_base{ending}"] = config["rope_parameters"][kind]["rope_theta"]
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            own[key + ending] = _gemma_heads(config, kind)[0]
    return own


def gguf_tensors(config, name, values):
    """A tensor that these families name or arrange in their own way, as GGUF has it. Else None."""
    name = re.sub(r"model\.layers\.\d+\.", "", name)
    if _is_gemma(config) and name == "model.norm.weight":
        pairs = config["global_head_dim"] // 2
        divisors = np.float32([1] * (pairs // 4) + [1e30] * (pairs - pairs // 4))
        return {"output_norm.weight": values, "rope_freqs.weight": divisors}
    if _is_gemma(config):
        return {_GEMMA_NAMES[name]: values} if name in _GEMMA_NAMES else None
    if config["model_type"] != "gpt_oss":
        return None
    if name == "self_attn.sinks":
        return {"attn_sinks.weight": values}
    if name.startswith("mlp.router"):
        return {name.replace("mlp.router", "ffn_gate_inp"): values}
    if not name.startswith("mlp.experts"):
        return None
    kind, rows = ("bias", values) if name.endswith("bias") else ("weight", values.swapaxes(1, 2))
    parts = {"down": rows} if "down" in name else {"gate": rows[:, ::2], "up": rows[:, 1::2]}
    return {f"ffn_{role}_exps.{kind}": np.ascontiguousarray(part) for role, part in parts.items()}

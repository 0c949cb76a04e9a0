"""What tiny_models.py needs for the families with gated delta nets."""

import numpy as np

SETTINGS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
GGUF_KEYS = {
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}


def is_hybrid(config):
    return "linear_key_head_dim" in config


def is_recurrent(config, layer):
    kinds = config.get("layer_types", ())
    return bool(kinds) and kinds[layer % len(kinds)] == "linear_attention"


def is_centred(config, name):
    """Whether the model adds 1 to this norm's weights."""
    return is_hybrid(config) and "norm" in name and "linear_attn" not in name


def _sizes(config):
    return (config[f"linear_{n}"] for n in ("num_key_heads", "num_value_heads", "key_head_dim"))


def delta_shapes(config):
    if not is_hybrid(config):  # Kimi's kind is in tiny_streams.py
        return
    (keys, values, size), hidden = _sizes(config), config["hidden_size"]
    channels = (2 * keys + values) * size
    outputs = {"qkv": channels, "z": values * size, "b": values, "a": values}
    if config["model_type"] == "qwen3_next":
        outputs = {"qkvz": channels + values * size, "ba": 2 * values}
    yield from ((f"in_proj_{name}.weight", (rows, hidden)) for name, rows in outputs.items())
    yield "conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"])
    yield "A_log", (values,)
    yield "dt_bias", (values,)
    yield "norm.weight", (size,)
    yield "out_proj.weight", (hidden, values * size)


def delta_tensors(config, name, weights):
    """A tensor of `linear_attn`, as GGUF names and arranges it."""
    (keys, values, size), name = _sizes(config), name.removesuffix(".weight")

    def tiled(rows, skipped=0):
        if config["model_type"] == "qwen3_next":
            return rows
        by_head = rows[skipped:].reshape(keys, values // keys, -1, *rows.shape[1:])
        return np.concatenate(
            [rows[:skipped], by_head.swapaxes(0, 1).reshape(rows[skipped:].shape)]
        )

    if name == "in_proj_qkvz":
        cuts = np.cumsum([size, size, values // keys * size])
        parts = np.split(weights.reshape(keys, -1, weights.shape[1]), cuts, axis=1)
        *convolved, gate = (part.reshape(-1, weights.shape[1]) for part in parts)
        return {"attn_qkv.weight": np.concatenate(convolved), "attn_gate.weight": gate}
    role, arrange = {
        "in_proj_qkv": ("attn_qkv.weight", lambda w: tiled(w, 2 * keys * size)),
        "in_proj_z": ("attn_gate.weight", tiled),
        "in_proj_ba": ("ssm_ba.weight", tiled),
        "in_proj_b": ("ssm_beta.weight", tiled),
        "in_proj_a": ("ssm_alpha.weight", tiled),
        "conv1d": ("ssm_conv1d.weight", lambda w: tiled(w[:, 0], 2 * keys * size)),
        "A_log": ("ssm_a", lambda w: tiled(-np.exp(w))),
        "dt_bias": ("ssm_dt.bias", tiled),
        "norm": ("ssm_norm.weight", lambda w: w),
        "out_proj": ("ssm_out.weight", lambda w: tiled(w.T).T),
    }[name]
    return {role: np.ascontiguousarray(arrange(weights))}

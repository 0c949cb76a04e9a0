"""What tiny_models.py needs for the families with sliding windows."""

import re

import numpy as np

# GGUF's architecture, transformers' class, and what the family adds to config.json.
FAMILIES = {
    "gpt_oss": (
        "gpt-oss",
        "GptOss",
        {
            "head_dim": 32,
            "attention_bias": True,
            "sliding_window": 20,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 64.0,
                "original_max_position_embeddings": 32,
                "truncate": False,
            },
        },
    ),
}
GGUF_KEYS = {"sliding_window": "attention.sliding_window"}


def block_shapes(config, layer):
    """A block's tensors, besides those of plain attention."""
    count, hidden, width = (
        config[key] for key in ("num_local_experts", "hidden_size", "intermediate_size")
    )
    return {
        "self_attn.sinks": (config["num_attention_heads"],),
        "mlp.router.weight": (count, hidden),
        "mlp.router.bias": (count,),
        "mlp.experts.gate_up_proj": (count, hidden, 2 * width),
        "mlp.experts.gate_up_proj_bias": (count, 2 * width),
        "mlp.experts.down_proj": (count, width, hidden),
        "mlp.experts.down_proj_bias": (count, hidden),
    }


def adjust(config, weights):
    """Make the family's own features matter to the logits."""
    for name, values in weights.items():
        if name.endswith("sinks"):
            values *= 4
        elif config["model_type"] == "gpt_oss" and name.endswith("gate_up_proj"):
            values *= 7  # so that some values are clamped
        elif config["model_type"] == "gpt_oss" and name.endswith(("down_proj", "q_proj.weight")):
            values *= 0.1 if "down" in name else 0.5


def gguf_tensors(config, name, values):
    """A tensor that only these families have, as GGUF names and arranges it. Else None."""
    name = re.sub(r"model\.layers\.\d+\.", "", name)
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

"""Qwen3 and Qwen3-MoE: Llama with a norm on each query and key head."""

from engine.checkpoint import Checkpoint
from engine.layers.decoder import Block, Decoder
from engine.models.parts import Parts

_DEFAULTS = {"use_sliding_window": False, "sliding_window": 4096, "norm_topk_prob": False}


def build(checkpoint: Checkpoint) -> Decoder:
    head_default = {"head_dim": 128} if checkpoint.architecture == "qwen3" else {}
    parts = Parts(checkpoint, _DEFAULTS | head_default)
    normalise = parts.config.flag(("norm_topk_prob", "expert_weights_norm"), True)
    return parts.decoder(
        Block(
            parts.attention(layer, interleaved=False, head_norms=True),
            parts.mixture(layer, normalise=normalise)
            if parts.is_sparse(layer)
            else parts.mlp(layer),
        )
        for layer in parts.layers
    )

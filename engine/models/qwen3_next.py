"""Qwen3-Next and Qwen3.5: three gated delta nets to each attention, and a gated shared expert."""

from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.layers.decoder import Block, Decoder
from engine.models.hybrid import HybridParts, is_recurrent
from engine.models.parts import text_part
from engine.models.qwen_tower import SAVED_PREFIXES, read_tower

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}
_AXIS_SHARES = 11, 11, 10
# For these, GGUF's converter reorders the value heads.
_TILED = ("qwen35", "qwen35moe")


def build(checkpoint: Checkpoint) -> Decoder:
    parts, tiled = HybridParts(checkpoint, _DEFAULTS), checkpoint.architecture in _TILED
    parts.tensors.ignore("mtp.", "model.mtp.")
    return parts.decoder(
        Block(
            parts.delta_net(layer, tiled=tiled)
            if is_recurrent(parts, layer)
            else parts.gated_attention(layer),
            parts.gated_mixture(layer) if parts.is_sparse(layer) else parts.mlp(layer),
        )
        for layer in parts.layers
    )


def build_with_tower(checkpoint: Checkpoint) -> Decoder:
    """Qwen3.5, which sees through Qwen3-VL's tower."""
    text = checkpoint if checkpoint.is_gguf else text_part(checkpoint, *SAVED_PREFIXES)
    decoder = build(text)
    return replace(decoder, vision=read_tower(checkpoint, text.config, decoder, _AXIS_SHARES))

"""Qwen3-Next and Qwen3.5: three gated delta nets to each attention, and a gated shared expert."""

from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.layers.decoder import Block, Decoder
from engine.models.hybrid import HybridParts, is_recurrent
from engine.models.parts import text_part
from engine.models.prediction_heads import read_head, with_head_as_layer
from engine.models.qwen_tower import SAVED_PREFIXES, read_tower

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}
_AXIS_SHARES = 11, 11, 10
# For these, GGUF's converter reorders the value heads.
_TILED = ("qwen35", "qwen35moe")


def build(checkpoint: Checkpoint) -> Decoder:
    parts = HybridParts(with_head_as_layer(checkpoint), _DEFAULTS)
    parts.tensors.ignore("mtp.", "model.mtp.", f"model.layers.{parts.layers.stop}.")

    def block(layer: int) -> Block:
        return Block(
            parts.delta_net(layer, tiled=checkpoint.architecture in _TILED)
            if layer in parts.layers and is_recurrent(parts, layer)
            else parts.gated_attention(layer),
            parts.gated_mixture(layer) if parts.is_sparse(layer) else parts.mlp(layer),
        )

    decoder = parts.decoder(map(block, parts.layers))
    return replace(decoder, prediction_head=read_head(parts, block))


def build_with_tower(checkpoint: Checkpoint) -> Decoder:
    """Qwen3.5, which sees through Qwen3-VL's tower."""
    text = checkpoint if checkpoint.is_gguf else text_part(checkpoint, *SAVED_PREFIXES)
    decoder = build(text)
    return replace(decoder, vision=read_tower(checkpoint, text.config, decoder, _AXIS_SHARES))

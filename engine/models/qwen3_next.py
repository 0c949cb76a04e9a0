"""Qwen3-Next and Qwen3.5: three gated delta nets to each attention, and a gated shared expert."""

from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.layers.decoder import Block, Decoder
from engine.layers.feed_forward import MixtureOfExperts
from engine.models.hybrid import HybridParts
from engine.models.parts import Parts, text_part
from engine.models.qwen_tower import SAVED_PREFIXES, read_tower

_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25}
_SHARED_WIDTH = ("shared_expert_intermediate_size", "expert_shared_feed_forward_length")
_AXIS_SHARES = 11, 11, 10
# For these, GGUF's converter reorders the value heads.
_TILED = ("qwen35", "qwen35moe")


def build(checkpoint: Checkpoint) -> Decoder:
    parts, tiled = HybridParts(checkpoint, _DEFAULTS), checkpoint.architecture in _TILED
    parts.tensors.ignore("mtp.", "model.mtp.")
    return parts.decoder(
        Block(
            parts.delta_net(layer, tiled=tiled)
            if parts.is_recurrent(layer)
            else parts.gated_attention(layer),
            _mixture(parts, layer) if parts.is_sparse(layer) else parts.mlp(layer),
        )
        for layer in parts.layers
    )


def build_with_tower(checkpoint: Checkpoint) -> Decoder:
    """Qwen3.5, which sees through Qwen3-VL's tower."""
    text = checkpoint if checkpoint.is_gguf else text_part(checkpoint, *SAVED_PREFIXES)
    decoder = build(text)
    return replace(decoder, vision=read_tower(checkpoint, text.config, decoder, _AXIS_SHARES))


def _mixture(parts: Parts, layer: int) -> MixtureOfExperts:
    normalise = parts.config.flag(("norm_topk_prob", "expert_weights_norm"), True)
    shared = parts.mlp(layer, width=parts.config.integer(_SHARED_WIDTH), suffix="_shexp")
    gate = parts.tensors.take_row("ffn_gate_inp_shexp.weight", layer, parts.hidden)
    routed = parts.mixture(layer, normalise=normalise)
    return replace(routed, shared=replace(shared, output_gate=gate))

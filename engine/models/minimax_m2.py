"""MiniMax-M2: experts in every layer, and norms that span all of the query or key heads."""

from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.layers.attention import Attention, JointNorms
from engine.layers.decoder import Block, Decoder
from engine.models.grouped_experts import mixture_or_mlp
from engine.models.parts import Parts

_DEFAULTS = {"head_dim": 128, "rope_theta": 5e6, "scoring_func": "sigmoid"}
_GOLDEN_RATIO = 0.618  # its multiples spread evenly


class _MiniMaxParts(Parts):
    rotates_in_part = True


def build(checkpoint: Checkpoint) -> Decoder:
    config = checkpoint.config.with_defaults({"norm_topk_prob": True})
    parts = _MiniMaxParts(replace(checkpoint, config=config), _DEFAULTS)
    parts.config.require("qk_norm_type", "per_layer")
    return parts.decoder(
        Block(_attention(parts, layer), mixture_or_mlp(parts, layer)) for layer in parts.layers
    )


def _attention(parts: Parts, layer: int) -> Attention:
    query = parts.norm("attn_q_norm", layer, parts.heads * parts.head_size)
    key = parts.norm("attn_k_norm", layer, parts.kv_heads * parts.head_size)
    norms = JointNorms(query, key, place=layer * _GOLDEN_RATIO % 1)
    return replace(parts.attention(layer, interleaved=False), joint_norms=norms)

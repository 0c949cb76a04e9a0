"""Qwen3.5's successor: a residual of gated streams, n-gram embeddings and sparse attention."""

from dataclasses import replace
from functools import partial

from engine.checkpoint import Checkpoint
from engine.layers.attention import Attention
from engine.layers.base import Norm
from engine.layers.decoder import Block, Decoder
from engine.layers.indexer import Indexer
from engine.layers.pooled_keys import PooledKeys
from engine.models.hybrid import HybridParts, is_recurrent
from engine.models.indexers import indexer_sizes, kept_groups
from engine.models.ngram_embeddings import ngram_layers, read_ngrams
from engine.models.parts import text_part
from engine.models.prediction_heads import read_head, with_head_as_layer
from engine.models.qwen_tower import SAVED_PREFIXES
from engine.models.streams import BLOCK_ROLES, HEAD_ROLE, gated_streams, stream_count, with_streams

_DEFAULTS = {
    "head_dim": 256,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "split_ngram_parts": 512,
}
_DRAFT_ROLE = "nextn.hc_head"
_STREAM_NORMS = {
    "attn_norm": f"{BLOCK_ROLES[0]}_norm",
    "ffn_norm": f"{BLOCK_ROLES[1]}_norm",
    "output_norm": f"{HEAD_ROLE}_norm",
    "nextn.shared_head_norm": f"{_DRAFT_ROLE}_norm",
    "nextn.hnorm": "nextn.hnorm",
}


class _Parts(HybridParts):
    def norm(self, role: str, layer: int | None, size: int) -> Norm:
        """A layer's norm covers all the streams."""
        if role in _STREAM_NORMS:
            role, size = _STREAM_NORMS[role], stream_count(self) * size
        return super().norm(role, layer, size)


def build(checkpoint: Checkpoint) -> Decoder:
    text = checkpoint if checkpoint.is_gguf else text_part(checkpoint, *SAVED_PREFIXES)
    parts = _Parts(with_head_as_layer(text), _DEFAULTS)
    parts.tensors.ignore("mtp.", "model.mtp.", f"model.layers.{parts.layers.stop}.")
    parts.config.require("output_gate_type", "sigmoid", "silu")
    # GGUF does not say, and llama.cpp takes a sigmoid.
    gate = parts.config.text("output_gate_type", "sigmoid" if parts.is_gguf else "silu")
    with_ngrams, last = ngram_layers(parts), gated_streams(parts, HEAD_ROLE, None)

    def block(layer: int) -> Block:
        return Block(
            replace(parts.delta_net(layer, tiled=parts.is_gguf), sigmoid_gates=gate == "sigmoid")
            if layer in parts.layers and is_recurrent(parts, layer)
            else _sparse_attention(parts, layer),
            parts.gated_mixture(layer),
            tuple(gated_streams(parts, role, layer) for role in BLOCK_ROLES),
            read_ngrams(parts, layer) if layer in with_ngrams else None,
        )

    decoder = parts.decoder(map(block, parts.layers))
    drafter = read_head(parts, block, last.streams, partial(gated_streams, parts, _DRAFT_ROLE))
    return with_streams(decoder, last, drafter)


def _sparse_attention(parts: _Parts, layer: int) -> Attention:
    config, take, hidden = parts.config, parts.tensors.take, parts.hidden
    config.require("indexer_kv_heads", 1)
    heads, size = indexer_sizes(config, parts.rotated_size)
    if parts.is_gguf:
        query = take("indexer.q_proj.weight", layer, (heads * size, hidden))
        key = take("indexer.k_proj.weight", layer, (size, hidden))
    else:
        both = take("indexer.qk_proj.weight", layer, ((heads + 1) * size, hidden))
        query, key = both.rows(0, heads * size), both.rows(heads * size, (heads + 1) * size)
    kept, group = kept_groups(config, ("indexer_compress_ratio", "attention.compress_ratios"))
    key_norm, query_norm = (parts.norm(f"indexer.{role}_norm", layer, size) for role in "kq")
    keys = PooledKeys(key, key_norm, group=group, turned=range(parts.rotated_size))
    indexer = Indexer(query, keys, kept, query_norm=query_norm)
    return replace(parts.gated_attention(layer), indexer=indexer)

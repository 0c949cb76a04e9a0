"""GLM-5's successor: hyper-connections, and three of Kimi's delta nets to each sparse attention."""

from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.layers.connections import HyperConnection
from engine.layers.decoder import Block, Decoder
from engine.layers.indexer import SharedSelection
from engine.layers.latent_attention import LatentAttention
from engine.models.deepseek import V3_DEFAULTS
from engine.models.grouped_experts import clamped, mixture_or_mlp
from engine.models.hybrid import is_recurrent
from engine.models.indexers import kept_groups, read_indexer, selecting_layers
from engine.models.kimi_delta import kimi_delta_net
from engine.models.latent import LatentParts
from engine.models.parts import text_part
from engine.models.prediction_heads import read_head
from engine.models.streams import BLOCK_ROLES, hyper_connection, stream_count, with_streams

_DEFAULTS = V3_DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "n_group": 1,
    "swiglu_limit": 10.0,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "index_kpool": 16,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
}


class _Parts(LatentParts):
    rotated_size = 0  # only the delta nets know of order


def build(checkpoint: Checkpoint) -> Decoder:
    if not checkpoint.is_gguf:
        checkpoint = text_part(checkpoint, "model.visual.", "visual.")
    parts = _Parts(checkpoint, _DEFAULTS | _dense_layers(checkpoint.config))
    parts.config.require("qk_rope_head_dim", 0)
    parts.config.require(
        ("index_kpool_always_select_tail", "attention.indexer.kpool_select_tail"), True
    )
    attending = [layer for layer in parts.layers if not is_recurrent(parts, layer)]
    selecting = selecting_layers(parts.config, parts.layers, first=min(attending, default=0))
    decoder = parts.decoder(
        Block(
            _sparse_attention(parts, layer, selecting[layer])
            if layer in attending
            else kimi_delta_net(parts, layer),
            clamped(parts, layer, mixture_or_mlp(parts, layer)),
            tuple(hyper_connection(parts, role, layer) for role in BLOCK_ROLES),
        )
        for layer in parts.layers
    )

    def plain_block(layer: int) -> Block:
        mixture = clamped(parts, layer, mixture_or_mlp(parts, layer))
        return Block(_sparse_attention(parts, layer, selects=True), mixture)

    mean = HyperConnection(stream_count(parts))
    return with_streams(decoder, mean, read_head(parts, plain_block))


def _dense_layers(config: Fields) -> dict[str, object]:
    kinds = config.list_of(str, "mlp_layer_types", None)
    return {} if kinds is None else {"first_k_dense_replace": kinds.count("dense")}


def _sparse_attention(parts: _Parts, layer: int, selects: bool) -> LatentAttention:
    eps, take = parts.norm("attn_norm", layer, parts.hidden).eps, parts.tensors.take
    attention = parts.latent_attention(layer, inner_eps=eps)
    kept, group = kept_groups(parts.config, ("index_kpool", "attention.indexer.kpool"))
    if not selects:
        return replace(attention, indexer=SharedSelection(kept, group))
    indexer = read_indexer(parts, layer, attention.query.shape[1], interleaved=False)
    keys = replace(
        indexer.keys,
        group=group,
        gate=take("indexer_compressor_gate.weight", layer, indexer.keys.weight.shape),
        gate_bias=take("indexer_compressor_ape.weight", layer, (group, indexer.keys.size)),
    )
    return replace(attention, indexer=replace(indexer, keys=keys, kept=kept))

"""DeepSeek V4: windows and pooled keys, a residual of several streams, and routing by tables."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from engine.checkpoint import Checkpoint
from engine.checkpoint.files import damaged
from engine.formats import FORMATS
from engine.kernels.ops import Gating
from engine.layers.compressed_attention import CompressedAttention
from engine.layers.decoder import Block, Decoder, Rotary
from engine.layers.feed_forward import MixtureOfExperts
from engine.layers.indexer import Indexer
from engine.layers.latent_attention import QueryBottleneck
from engine.layers.pooled_keys import PooledKeys
from engine.layers.token_routing import read_table
from engine.models import deepseek_v4_files as files
from engine.models.grouped_experts import clamped
from engine.models.indexers import TOP_K, indexer_sizes
from engine.models.parts import EXPERT_WIDTH, Parts
from engine.models.prediction_heads import read_head
from engine.models.rotary import read_rotary
from engine.models.streams import BLOCK_ROLES, HEAD_ROLE, hyper_connection, with_streams
from engine.weights import StoredTensor

_DEFAULTS = {
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_topk": 512,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}
_GGUF_ROOT_SOFTPLUS = 4


class _V4Parts(Parts):
    window_period = 1  # so that the window does not limit the context
    own_names = files.NAMES

    @cached_property
    def rotated_size(self) -> int:
        config, keys = self.config, ("qk_rope_head_dim", "rope.dimension_count")
        share = config.number("partial_rotary_factor", 1 / 8)
        size = config.integer(keys, int(share * self.head_size))
        if size % 2 or not 0 < size <= self.head_size:
            raise config.error((*keys, "partial_rotary_factor"), "should rotate pairs of a head")
        return size

    def rotary(self) -> tuple[Rotary, int]:
        (plain, _), (pooled, positions) = (
            read_rotary(each, None, self.rotated_size, partial=True)
            for each in files.rotary_settings(self.config)
        )
        if pooled.magnitude != plain.magnitude:
            raise self.config.error(("rope_parameters", "rope_scaling"), "may not scale the angles")
        return plain.beside(pooled), positions


def build(checkpoint: Checkpoint) -> Decoder:
    parts = _V4Parts(files.usual_names(checkpoint), _DEFAULTS)
    count = len(parts.layers)
    groups, tables = files.key_groups(parts.config, count), files.table_layers(parts.config, count)
    last = hyper_connection(parts, HEAD_ROLE, None)
    parts.tensors.ignore(f"model.layers.{count}.")

    def block(layer: int, group: int = 0, by_table: bool = False) -> Block:
        return Block(
            _attention(parts, layer, group),
            clamped(parts, layer, _mixture(parts, layer, by_table)),
            tuple(hyper_connection(parts, role, layer) for role in BLOCK_ROLES),
        )

    decoder = parts.decoder(map(block, parts.layers, groups, tables))
    drafter = read_head(parts, block, last.streams, partial(hyper_connection, parts, HEAD_ROLE))
    return with_streams(decoder, last, drafter)


def _attention(parts: Parts, layer: int, group: int) -> CompressedAttention:
    config, take, hidden, size = parts.config, parts.tensors.take, parts.hidden, parts.head_size
    narrow = config.integer(("q_lora_rank", "attention.q_lora_rank"))
    groups = config.integer(keys := ("o_groups", "attention.output_group_count"))
    rank = config.integer(("o_lora_rank", "attention.output_lora_rank"))
    if parts.heads % groups or size % 32 or rank % 32:
        raise config.error(keys, "needs equal groups of heads, and sizes that are multiples of 32")
    first = take("attn_output_a.weight", layer, (groups * rank, parts.heads // groups * size))
    bottleneck = take("attn_q_a.weight", layer, (narrow, hidden))
    attention = CompressedAttention(
        norm=parts.norm("attn_norm", layer, hidden),
        bottleneck=QueryBottleneck(bottleneck, parts.norm("attn_q_a_norm", layer, narrow)),
        query=take("attn_q_b.weight", layer, (parts.heads * size, narrow)),
        row=take("attn_kv.weight", layer, (size, hidden)),
        row_norm=parts.norm("attn_kv_a_norm", layer, size),
        sinks=take("attn_sinks.weight", layer, (parts.heads,)),
        group_outputs=first.recoded(FORMATS["BF16"]) if first.format.band_rows > 1 else first,
        output=take("attn_output_b.weight", layer, (hidden, groups * rank)),
        window=config.integer(("sliding_window", "attention.sliding_window"), least=2),
        rotary=_angles(parts, group),
        keys=_keys(parts, layer, "attn", size, group) if group else None,
    )
    if group != files.INDEXED_GROUP:
        return attention
    heads, size = indexer_sizes(config, parts.rotated_size)
    indexer = Indexer(
        query=take("indexer.attn_q_b.weight", layer, (heads * size, narrow)),
        keys=_keys(parts, layer, "indexer", size, group),
        kept=config.integer(TOP_K),
        head_weights=take("indexer.proj.weight", layer, (heads, hidden)),
    )
    return replace(attention, indexer=indexer)


def _angles(parts: Parts, group: int) -> range:
    return range(parts.rotated_size, 2 * parts.rotated_size) if group else range(parts.rotated_size)


def _keys(parts: Parts, layer: int, owner: str, size: int, group: int) -> PooledKeys:
    role, take = f"{owner}_compressor", parts.tensors.take
    values = 2 * size if group == files.INDEXED_GROUP else size
    return PooledKeys(
        weight=take(f"{role}_kv.weight", layer, (values, parts.hidden)),
        norm=parts.norm(f"{role}_norm", layer, size),
        group=group,
        gate=take(f"{role}_gate.weight", layer, (values, parts.hidden)),
        gate_bias=take(f"{role}_ape.weight", layer, (group, values)),
        turned=range(size - parts.rotated_size, size),
        interleaved=True,
        rotary=_angles(parts, group),
    )


def _mixture(parts: Parts, layer: int, by_table: bool) -> MixtureOfExperts:
    config, tensors = parts.config, parts.tensors
    config.require(("scoring_func", "expert_gating_func"), "sqrtsoftplus", _GGUF_ROOT_SOFTPLUS)
    config.require(("norm_topk_prob", "expert_weights_norm"), True)
    config.require(("n_shared_experts", "expert_shared_count"), 1)
    routed = parts.routed_experts(layer, Gating(normalise=True, sigmoid=True, root_softplus=True))
    shared = parts.mlp(layer, width=config.integer(EXPERT_WIDTH), suffix="_shexp")
    scale = config.number(("routed_scaling_factor", "expert_weights_scale"))
    mixture = replace(routed, routed_scale=scale, shared=shared)
    if by_table:
        tensors.ignore(f"model.layers.{layer}.ffn.gate.bias")  # the vision variant has it, unused
        return replace(mixture, token_experts=_table(parts, layer, mixture))
    bias = tensors.take("exp_probs_b.bias", layer, (routed.experts.count,))
    return replace(mixture, gating_bias=bias)


def _table(parts: Parts, layer: int, mixture: MixtureOfExperts) -> StoredTensor:
    tokens = parts.tensors.take("token_embd.weight", None, (None, parts.hidden)).shape[0]
    table = parts.tensors.take_as_stored("ffn_gate_tid2eid.weight", layer)
    if table.shape == (tokens, mixture.top_k) and table.format.name in ("I32", "I64"):
        chosen = np.sort(read_table(table))
        if chosen.min() >= 0 and chosen.max() < mixture.experts.count and np.diff(chosen).all():
            return table
    raise damaged(table.path, f"{table.name} should name different experts for each token")

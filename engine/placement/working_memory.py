"""The working memory of a rank's layers: their buffers, and the scratch of the GPU's ops."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from engine.kernels.cache_mode import FLOAT16
from engine.kernels.gpu import workspace
from engine.kernels.gpu.workspace import ALIGNMENT, BRIEF_STEP, Array
from engine.kernels.ops import PAGE_TOKENS, SMALL_STEP
from engine.layers.attention import Attention
from engine.layers.compressed_attention import CompressedAttention
from engine.layers.connections import GatedStreams
from engine.layers.decoder import Block, Decoder
from engine.layers.delta_net import DeltaNet
from engine.layers.feed_forward import GatedMlp, MixtureOfExperts
from engine.layers.indexer import Indexer
from engine.layers.latent_attention import LatentAttention
from engine.layers.ngrams import NgramEmbedding
from engine.layers.sandwich import BranchedMixture
from engine.placement.plan import Plan
from engine.weights import StoredTensor, Trellis

Layer = Attention | LatentAttention | CompressedAttention | DeltaNet | GatedMlp | MixtureOfExperts

# Bytes for a value in a large step, and in a small one.
_FLOAT, _HALF, _NARROW, _OPERAND = (4, 4), (2, 2), (2, 4), (2, 5.125)
# Codebooks, tables, the cache's books, alignment, and the rounding of the whole.
_SMALL_ITEMS = workspace.LEDGER_BYTES + (3 << 20)


class WorkingMemory(NamedTuple):
    permanent: int
    transient: int  # what only large steps use, and products in EXL3


class _Buffer(NamedTuple):
    name: str
    width: int
    size: tuple[float, float]


def working_memory(
    part: Decoder, blocks: Sequence[Block], plan: Plan, summing: int = 1, caches: bool = False
) -> WorkingMemory:
    """`summing` ranks add up their results. The CPU's is estimated as the GPU's."""
    tokens, hidden = plan.step_tokens, part.hidden_size
    layers = [layer for block in blocks for layer in (block.attention, block.feed_forward)]
    routed = [layer for layer in layers if isinstance(layer, MixtureOfExperts)]
    normed = _Buffer("normed", hidden, _OPERAND)
    fetched = _Buffer("fetched", hidden * (summing - 1), (4, 0))
    joining = {buffer for block in blocks for buffer in _connection_buffers(block, part)}
    kinds = {(normed, fetched, *joining, *_buffers(layer, hidden)): layer for layer in layers}
    kinds |= {tuple(_ngram_buffers(b.ngrams)): b.feed_forward for b in blocks if b.ngrams}
    lasting = [
        _Buffer("hidden", part.residual_size, _FLOAT),
        _Buffer("embedded", hidden * (part.streams > 1), _FLOAT),
        _Buffer("rotation", 2 * len(part.rotary.frequencies), _FLOAT),
        _Buffer("selected", part.selected_groups, _FLOAT),
    ]
    if any(layer.deferral.choices for layer in routed):
        # It comes in the middle of a layer, and so keeps that layer's first buffers too.
        lasting += [_Buffer("deferred", hidden, _FLOAT), normed, *_routing(routed[0]), *joining]

    def large(buffers: Iterable[_Buffer], rows: int = tokens) -> int:
        return sum(math.ceil(rows * each.width * each.size[0]) + ALIGNMENT for each in buffers)

    peaks = (large(each) + _bytes(_scratch(layer, plan, False)) for each, layer in kinds.items())
    # The rows that give logits, and their norm.
    head = [_Buffer("chosen", part.residual_size, _FLOAT), normed, *joining]
    transient = large(lasting) + max(peaks) + large(head, plan.step_outputs)
    transient += max(_trellis_bytes(block, tokens) for block in blocks)
    transient += _product_bytes(part.head.weight, plan.step_outputs)
    if caches and routed:
        slot = max(layer.experts.bytes_each for layer in routed) + ALIGNMENT
        transient += workspace.ring_bytes(tokens, hidden, slot, routed[0].experts.count)
        transient += workspace.SPARE_SLOTS * slot

    buffers = {*lasting, *head}.union(*kinds)
    small = sum(math.ceil(SMALL_STEP * each.width * each.size[1]) for each in buffers)
    small += _bytes({array for layer in kinds.values() for array in _scratch(layer, plan, True)})
    logits = plan.step_outputs * part.vocabulary_size
    tables = (3 + part.streams * (part.streams > 1)) * tokens + plan.step_sequences * plan.kv_pages
    return WorkingMemory(small + 4 * (logits + tables) + _SMALL_ITEMS, transient)


def _indexer(layer: Layer) -> Indexer | None:
    indexer = (
        layer.indexer
        if isinstance(layer, Attention | LatentAttention | CompressedAttention)
        else None
    )
    return indexer if isinstance(indexer, Indexer) else None


def _buffers(layer: Layer, hidden: int) -> Iterator[_Buffer]:
    if indexer := _indexer(layer):
        yield _Buffer("unpooled", indexer.keys.projected_size + indexer.heads, _FLOAT)
        yield _Buffer("index_queries", indexer.query.shape[0], _NARROW)
    if isinstance(layer, Attention):
        attended = layer.heads * layer.head_size
        yield _Buffer("qkv", attended + 2 * layer.kv_heads * layer.head_size, _NARROW)
        yield _Buffer("queries", attended, _HALF)
        yield _Buffer("attended", attended, _OPERAND)
        if layer.gate:
            yield _Buffer("gates", attended, _NARROW)
    elif isinstance(layer, DeltaNet):
        attended = layer.heads * layer.head_size
        yield _Buffer("projected", layer.projected_size, _NARROW)
        yield _Buffer("mixed", layer.projected_size - attended * (not layer.by_column), _NARROW)
        yield _Buffer("reads", attended, _NARROW)
        if layer.by_column:
            yield _Buffer("compressed", layer.by_column.wide[0].shape[1], _OPERAND)
            yield from (_Buffer(name, attended, _NARROW) for name in ("gates", "times"))
        yield _Buffer("attended", attended, _OPERAND)
    elif isinstance(layer, LatentAttention):
        narrow = layer.bottleneck_size
        yield _Buffer("latents", narrow + layer.latent_size + layer.rotated_size, _NARROW)
        yield _Buffer("compressed", narrow, _OPERAND)
        yield _Buffer("queries", layer.heads * (layer.plain_size + layer.rotated_size), _NARROW)
        yield _Buffer("attended", layer.heads * layer.value_size, _OPERAND)
    elif isinstance(layer, CompressedAttention):
        attended, narrow = layer.query.shape
        yield _Buffer("latents", narrow + layer.head_size, _NARROW)
        yield _Buffer("compressed", narrow, _OPERAND)
        yield _Buffer("queries", attended, _NARROW)
        yield _Buffer("attended", attended, _OPERAND)
        yield _Buffer("narrowed", layer.output.shape[1], _OPERAND)
        yield _Buffer("recent_rows", layer.head_size, _HALF)
        yield _Buffer("unpooled", layer.keys.projected_size if layer.keys else 0, _FLOAT)
    elif isinstance(layer, GatedMlp):
        yield _Buffer("inner", layer.width, _OPERAND)
        if layer.output_gate:
            yield _Buffer("gates", 1, _FLOAT)
    else:
        yield from _routing(layer)
        yield _Buffer("foreseen", layer.experts.count + 2 * layer.top_k, _FLOAT)
        yield _Buffer("pairs", layer.top_k, (4, 0))
        yield _Buffer("expert_inner", layer.top_k * layer.experts.gate[0].shape[0], _OPERAND)
        yield _Buffer("results", layer.top_k * hidden, (2, 0))
        if isinstance(layer, BranchedMixture):
            yield from (
                _Buffer(name, hidden, _OPERAND) for name in ("shared_input", "router_input")
            )
            yield _Buffer("shared_result", hidden, _FLOAT)
        if layer.shared:
            yield from _buffers(layer.shared, hidden)


def _connection_buffers(block: Block, part: Decoder) -> Iterator[_Buffer]:
    if block.connections:
        yield _Buffer("result", part.hidden_size, _FLOAT)
    if part.streams > 1:
        yield _Buffer("streams.normed", part.residual_size, _OPERAND)
        yield _Buffer("streams.shares", 2 * (part.streams + 1) ** 2, _FLOAT)  # and their logits
    for each in block.connections:
        if isinstance(each, GatedStreams):
            yield _Buffer("streams.logits", each.up.shape[1], _NARROW)
            yield _Buffer("streams.inner", each.up.shape[1], _OPERAND)
            yield _Buffer("streams.gates", part.residual_size, _NARROW)


def _ngram_buffers(layer: NgramEmbedding) -> Iterator[_Buffer]:
    yield _Buffer("ngrams.rows", layer.embedded_size, _FLOAT)
    yield _Buffer("ngrams.embedded", layer.embedded_size, _OPERAND)
    yield _Buffer("ngrams.projected", layer.keys.shape[0] + layer.value.shape[0], _NARROW)
    yield _Buffer("ngrams.mixed", layer.keys.shape[0], _NARROW)


def _routing(layer: MixtureOfExperts) -> Iterator[_Buffer]:
    yield _Buffer("routing", layer.experts.count + 2 * layer.top_k, _FLOAT)


def _scratch(layer: Layer, plan: Plan, small: bool) -> Iterator[Array]:
    if indexer := _indexer(layer):
        yield workspace.ranks_array(plan.kv_pages * PAGE_TOKENS // indexer.group, small)
    yield from _attention_scratch(layer, small)


def _attention_scratch(layer: Layer, small: bool) -> list[Array]:
    if isinstance(layer, Attention):
        return workspace.split_arrays(layer.heads, layer.head_size, small)
    if isinstance(layer, CompressedAttention) and small:
        return workspace.compressed_arrays(layer.heads, layer.head_size)
    if not isinstance(layer, LatentAttention):
        return []
    heads, rotated = layer.heads, layer.rotated_size
    arrays = workspace.absorbed_arrays(heads, layer.latent_size, rotated, small)
    expanded = workspace.expanded_arrays(heads, layer.plain_size, rotated, layer.value_size)
    if layer.cache.keys != FLOAT16:
        expanded.append(workspace.decoded_array(layer.latent_size + rotated))
    return arrays if small else arrays + expanded


def _trellis_bytes(block: Block, tokens: int) -> int:
    """Its two layers take turns."""
    every, attention, feed_forward = (
        sum(_product_bytes(each, tokens) for each in part.dense_tensors())
        for part in (block, block.attention, block.feed_forward)
    )
    routed = 0
    if isinstance(layer := block.feed_forward, MixtureOfExperts):
        matrices = layer.experts.gate, layer.experts.up, layer.experts.down
        routed = sum(_product_bytes(each[0], tokens, layer.top_k) for each in matrices)
    return every + routed - min(attention, feed_forward + routed)


def _product_bytes(matrix: StoredTensor, tokens: int, top_k: int = 0) -> int:
    """What a product in EXL3 takes in any step. A stack takes no more than its matrices would."""
    if not isinstance(matrix.recipe, Trellis) or not matrix.nbytes:
        return 0
    sizes = top_k, matrix.shape[1], 1, len(matrix.bands)
    steps = {min(tokens, most) for most in (1, SMALL_STEP, BRIEF_STEP, tokens)}
    return max(_bytes(workspace.trellis_arrays(step, *sizes)) for step in steps)


def _bytes(arrays: Iterable[Array]) -> int:
    return sum(
        math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT for _, shape, dtype in arrays
    )

"""DeepSeek V3.2 and GLM-5: V3, in which a token attends only to what an indexer selects."""

from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.layers.decoder import Block, Decoder
from engine.layers.indexer import Indexer, SharedSelection
from engine.models.deepseek import V3_DEFAULTS, read_parts
from engine.models.grouped_experts import mixture_or_mlp
from engine.models.indexers import TOP_K, read_indexer, selecting_layers
from engine.models.latent import LatentParts
from engine.models.prediction_heads import read_head

_V32 = V3_DEFAULTS | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_GLM = _V32 | {
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 2048,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
}
# Early GGUF files of GLM-5.2 do not say which layers select. Its context tells it from GLM-5.
_GLM_5_2 = {"index_topk_freq": 4, "index_skip_topk_offset": 3}
_GLM_5_2_CONTEXT = 1 << 20


def build(checkpoint: Checkpoint) -> Decoder:
    parts = read_parts(checkpoint, _V32)
    return _decoder(parts, [True] * len(parts.layers), interleaved=False)


def build_glm(checkpoint: Checkpoint) -> Decoder:
    parts = read_parts(checkpoint, _GLM)
    config = parts.config
    if config.integer("context_length", 0) >= _GLM_5_2_CONTEXT:
        config = config.with_defaults(_GLM_5_2)
    interleaved = config.flag("indexer_rope_interleave", True)
    return _decoder(parts, selecting_layers(config, parts.layers), interleaved)


def _decoder(parts: LatentParts, selecting: list[bool], interleaved: bool) -> Decoder:
    def block(layer: int) -> Block:
        attention = parts.latent_attention(layer)
        indexer: Indexer | SharedSelection = SharedSelection(parts.config.integer(TOP_K))
        if layer not in parts.layers or selecting[layer]:  # a prediction head has its own
            indexer = read_indexer(parts, layer, attention.query.shape[1], interleaved)
        else:
            parts.tensors.ignore(f"blk.{layer}.indexer.")  # copies, in those early files
        return Block(replace(attention, indexer=indexer), mixture_or_mlp(parts, layer))

    decoder = parts.decoder(map(block, parts.layers))
    return replace(decoder, prediction_head=read_head(parts, block))

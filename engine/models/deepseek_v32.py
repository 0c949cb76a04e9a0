"""DeepSeek V3.2 and GLM-5: V3, in which a token attends only to what an indexer selects."""

from collections.abc import Sequence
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
    return _decoder(read_parts(checkpoint, _V32), interleaved=False)


def build_glm(checkpoint: Checkpoint) -> Decoder:
    parts = read_parts(checkpoint, _GLM)
    config = parts.config
    if config.integer("context_length", 0) >= _GLM_5_2_CONTEXT:
        config = config.with_defaults(_GLM_5_2)
    parts.norm("attn_norm", parts.layers[-1], parts.hidden)  # so that the layers can be listed
    interleaved = config.flag("indexer_rope_interleave", True)
    return _decoder(parts, interleaved, selecting_layers(config, parts.layers))


def _decoder(parts: LatentParts, interleaved: bool, selecting: Sequence[bool] = ()) -> Decoder:
    """Layers past the end of `selecting`, such as a prediction head, select for themselves."""

    def block(layer: int) -> Block:
        attention = parts.latent_attention(layer)
        indexer: Indexer | SharedSelection = SharedSelection(parts.config.integer(TOP_K))
        if layer >= len(selecting) or selecting[layer]:
            indexer = read_indexer(parts, layer, attention.query.shape[1], interleaved)
        else:
            parts.tensors.ignore(f"blk.{layer}.indexer.")  # copies, in those early files
        return Block(replace(attention, indexer=indexer), mixture_or_mlp(parts, layer))

    decoder = parts.decoder(map(block, parts.layers))
    return replace(decoder, prediction_head=read_head(parts, block))

"""DeepSeek V2, V3 and R1, and Kimi K2. GGUF calls them all `deepseek2`."""

from collections.abc import Mapping
from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.layers.decoder import Block, Decoder
from engine.models.grouped_experts import mixture_or_mlp
from engine.models.latent import LatentParts
from engine.models.parts import EXPERT_COUNT, layer_count, text_part
from engine.models.prediction_heads import read_head

_V2 = {"q_lora_rank": 1536, "n_shared_experts": 2, "topk_method": "greedy"}
V3_DEFAULTS = {
    "q_lora_rank": 1536,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
}
# Settings of the published models that early GGUF files lack, by layers, hidden size and experts.
_LOST_IN_CONVERSION: dict[tuple[int, int, int], dict[str, object]] = {
    (60, 5120, 160): {"expert_group_count": 8, "expert_group_used_count": 3},  # V2
    (61, 7168, 256): {"expert_group_count": 8, "expert_group_used_count": 4},  # V3 and R1
    (61, 7168, 384): {"rope.scaling.yarn_beta_fast": 1.0},  # K2
}
_VARIANTS = {
    ("index_topk", "attention.indexer.top_k"): "an indexer under V3's name",
    ("llama_4_scaling", "attention.temperature_scale"): "attention scaled by position",
}


def build(checkpoint: Checkpoint) -> Decoder:
    for keys, feature in _VARIANTS.items():
        if checkpoint.config.get(keys):
            complaint = f"calls for {feature}, which is not supported. Use DeepSeek V3 or R1"
            raise checkpoint.config.error(keys, complaint)
    parts = read_parts(checkpoint, _V2 if checkpoint.architecture == "deepseek_v2" else V3_DEFAULTS)

    def block(layer: int) -> Block:
        return Block(parts.latent_attention(layer), mixture_or_mlp(parts, layer))

    decoder = parts.decoder(map(block, parts.layers))
    return replace(decoder, prediction_head=read_head(parts, block))


def read_parts(checkpoint: Checkpoint, defaults: Mapping[str, object]) -> LatentParts:
    if checkpoint.is_gguf:
        checkpoint = replace(checkpoint, config=_completed(checkpoint.config))
    checkpoint.config.require("moe_layer_freq", 1)
    return LatentParts(checkpoint, defaults)


def build_language_model(checkpoint: Checkpoint) -> Decoder:
    """The text part of Kimi K2.5, which is a K2 beside a vision tower."""
    checkpoint.config.section("text_config").require("model_type", "kimi_k2", "deepseek_v3")
    return build(text_part(checkpoint, "vision_tower.", "mm_projector."))


def _completed(gguf: Fields) -> Fields:
    """GGUF's settings, with what its converter drops or spells in a way of its own."""
    values = dict(gguf.values)
    layers = layer_count(gguf)
    # A tenth of mscale_all_dim. The converter drops mscale, which all published models set equal.
    if tenth := gguf.number("rope.scaling.yarn_log_multiplier", 0.0, positive=False):
        values["mscale"] = values["mscale_all_dim"] = 10 * tenth
        del values["rope.scaling.yarn_log_multiplier"]
    shape = layers, gguf.integer("embedding_length"), gguf.integer(EXPERT_COUNT, 0, least=0)
    return Fields(values, gguf.source).with_defaults(_LOST_IN_CONVERSION.get(shape, {}))

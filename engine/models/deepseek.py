"""DeepSeek V2, V3 and R1, and Kimi K2. GGUF calls them all `deepseek2`."""

from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.kernels.ops import Gating
from engine.layers.decoder import Block, Decoder
from engine.layers.feed_forward import MixtureOfExperts
from engine.models.latent import LatentParts
from engine.models.parts import EXPERT_COUNT, EXPERT_WIDTH, LAYER_COUNT, Parts

_SCORING = ("scoring_func", "expert_gating_func")
_GROUPS = ("n_group", "expert_group_count")
_KEPT_GROUPS = ("topk_group", "expert_group_used_count")
_GGUF_SOFTMAX, _GGUF_SIGMOID = 1, 2

_V2 = {"q_lora_rank": 1536, "n_shared_experts": 2, "topk_method": "greedy"}
_V3 = {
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
    ("index_topk", "attention.indexer.top_k"): "V3.2's sparse attention indexer",
    ("llama_4_scaling", "attention.temperature_scale"): "attention scaled by position",
}


def build(checkpoint: Checkpoint) -> Decoder:
    for keys, feature in _VARIANTS.items():
        if checkpoint.config.get(keys):
            complaint = f"calls for {feature}, which is not supported. Use DeepSeek V3 or R1"
            raise checkpoint.config.error(keys, complaint)
    if checkpoint.is_gguf:
        checkpoint = replace(checkpoint, config=_completed(checkpoint.config))
    parts = LatentParts(checkpoint, _V2 if checkpoint.architecture == "deepseek_v2" else _V3)
    config = parts.config
    config.require("moe_layer_freq", 1)
    dense = config.integer(("first_k_dense_replace", "leading_dense_block_count"), 0, least=0)
    _ignore_prediction_layers(parts)
    blocks = (
        Block(
            parts.latent_attention(layer),
            parts.mlp(layer) if layer < dense else _mixture(parts, layer),
        )
        for layer in parts.layers
    )
    return parts.decoder(blocks)


def build_language_model(checkpoint: Checkpoint) -> Decoder:
    """The text part of Kimi K2.5, which is a K2 beside a vision tower."""
    text = checkpoint.config.section("text_config")
    text.require("model_type", "kimi_k2", "deepseek_v3")
    tensors = {
        (short := name.removeprefix("language_model.")): replace(tensor, name=short)
        for name, tensor in checkpoint.tensors.items()
        if not name.startswith(("vision_tower.", "mm_projector."))
    }
    config = text.with_defaults(checkpoint.config.values)
    return build(replace(checkpoint, config=config, tensors=tensors))


def _completed(gguf: Fields) -> Fields:
    """GGUF's settings, with what its converter drops or spells in a way of its own."""
    values = dict(gguf.values)
    layers = gguf.integer(LAYER_COUNT) - gguf.integer("nextn_predict_layers", 0, least=0)
    values["block_count"] = layers
    # A tenth of mscale_all_dim. The converter drops mscale, which all published models set equal.
    if tenth := gguf.number("rope.scaling.yarn_log_multiplier", 0.0, positive=False):
        values["mscale"] = values["mscale_all_dim"] = 10 * tenth
        del values["rope.scaling.yarn_log_multiplier"]
    shape = layers, gguf.integer("embedding_length"), gguf.integer(EXPERT_COUNT, 0, least=0)
    return Fields(values, gguf.source).with_defaults(_LOST_IN_CONVERSION.get(shape, {}))


def _ignore_prediction_layers(parts: Parts) -> None:
    """Layers past the last draft further tokens, and take no part in predicting the next."""
    keys = ("num_nextn_predict_layers", "num_mtp_layers", "nextn_predict_layers")
    first = parts.layers.stop
    for layer in range(first, first + min(parts.config.integer(keys, 0, least=0), 16)):
        parts.tensors.ignore(f"model.layers.{layer}.", f"blk.{layer}.")


def _mixture(parts: Parts, layer: int) -> MixtureOfExperts:
    config, tensors = parts.config, parts.tensors
    routed = parts.routed_experts(layer, Gating(normalise=False))
    bias = "exp_probs_b.bias" if parts.is_gguf else "ffn_gate_inp.e_score_correction_bias"
    # transformers writes no scoring_func for V3, so a GGUF made from its files shows only a bias.
    config.require(_SCORING, "softmax", "sigmoid", _GGUF_SOFTMAX, _GGUF_SIGMOID)
    scoring = config.get(_SCORING) or ("sigmoid" if tensors.has(bias, layer) else "softmax")
    sigmoid = scoring in ("sigmoid", _GGUF_SIGMOID)
    shared = config.integer(("n_shared_experts", "expert_shared_count"), 0, least=0)
    width = shared * config.integer(EXPERT_WIDTH)
    scale = config.number(("routed_scaling_factor", "expert_weights_scale"), 1.0, positive=False)
    return replace(
        routed,
        gating=_gating(config, sigmoid, routed.experts.count, routed.top_k),
        gating_bias=tensors.take(bias, layer, (routed.experts.count,)) if sigmoid else None,
        routed_scale=scale or 1.0,  # 0 is GGUF's way to say that there is none
        shared=parts.mlp(layer, width=width, suffix="_shexp") if shared else None,
    )


def _gating(config: Fields, sigmoid: bool, experts: int, top_k: int) -> Gating:
    gating = Gating(config.flag(("norm_topk_prob", "expert_weights_norm"), False), sigmoid)
    config.require("topk_method", "greedy", "group_limited_greedy", "noaux_tc")
    groups = config.integer(_GROUPS, 1, least=0)
    if groups <= 1 or config.get("topk_method") == "greedy":
        return gating
    kept, leaders = config.integer(_KEPT_GROUPS), 2 if sigmoid else 1
    if experts % groups or experts // groups < leaders:
        raise config.error(_GROUPS, f"should divide the {experts} experts into equal groups")
    if kept > groups or kept * (experts // groups) < top_k:
        raise config.error(_KEPT_GROUPS, f"should keep {top_k} experts or more in {groups} groups")
    return replace(gating, groups=groups, kept_groups=kept, group_leaders=leaders)

"""DeepSeek's mixture of experts, which others have taken up: biased scores, groups, shared ones."""

from dataclasses import replace

from engine.checkpoint.fields import Fields
from engine.kernels.ops import Activation, Gating
from engine.layers.feed_forward import GatedMlp, MixtureOfExperts
from engine.models.parts import EXPERT_WIDTH, Parts

_SCORING = ("scoring_func", "expert_gating_func")
_GROUPS = ("n_group", "expert_group_count")
_KEPT_GROUPS = ("topk_group", "expert_group_used_count")
_GGUF_SOFTMAX, _GGUF_SIGMOID = 1, 2


def mixture_or_mlp(parts: Parts, layer: int) -> MixtureOfExperts | GatedMlp:
    dense = parts.config.integer(("first_k_dense_replace", "leading_dense_block_count"), 0, least=0)
    return parts.mlp(layer) if layer < dense else _mixture(parts, layer)


def clamped(
    parts: Parts, layer: int, plain: MixtureOfExperts | GatedMlp
) -> MixtureOfExperts | GatedMlp:
    """With a limit on the inputs of its activations."""

    def activation(gguf_key: str) -> Activation:
        config, keys = parts.config, ("swiglu_limit", gguf_key, "swiglu_clamp_exp")
        if isinstance(listed := config.get(keys), list) and layer < len(listed):
            config = Fields({gguf_key: listed[layer]}, config.source)
        limit = config.number(keys, 0.0, positive=False)
        return Activation(limit=limit) if limit > 0 else Activation()

    dense = activation("swiglu_clamp_shexp")
    if isinstance(plain, GatedMlp):
        return replace(plain, activation=dense)
    experts = replace(plain.experts, activation=activation("swiglu_clamp_exp"))
    shared = plain.shared and replace(plain.shared, activation=dense)
    return replace(plain, experts=experts, shared=shared)


def _mixture(parts: Parts, layer: int) -> MixtureOfExperts:
    config, tensors = parts.config, parts.tensors
    routed = parts.routed_experts(layer, Gating(normalise=False))
    bias = "exp_probs_b.bias" if parts.is_gguf else "router.e_score_correction_bias"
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

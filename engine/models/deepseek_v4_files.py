"""What DeepSeek V4's files call its tensors and settings, which is like no other family's."""

import re
from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.models.parts import layer_count

_ATTENTION = {
    "attn_q_a": ("wq_a", "q_a_proj"),
    "attn_q_a_norm": ("q_norm", "q_a_norm"),
    "attn_q_b": ("wq_b", "q_b_proj"),
    "attn_kv": ("wkv", "kv_proj"),
    "attn_sinks": ("attn_sink", "sinks"),
    "attn_output_a": ("wo_a", "o_a_proj"),
    "attn_output_b": ("wo_b", "o_b_proj"),
    "indexer.attn_q_b": ("indexer.wq_b", "compressor.indexer.q_b_proj"),
    "indexer.proj": ("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"),
} | {
    f"{owner}_compressor_{role}": (f"{published}.{own}", f"{saved}.{other}")
    for owner, published, saved in (
        ("attn", "compressor", "compressor"),
        ("indexer", "indexer.compressor", "compressor.indexer"),
    )
    for role, own, other in (
        ("kv", "wkv", "kv_proj"),
        ("gate", "wgate", "gate_proj"),
        ("ape", "ape", "position_bias"),
        ("norm", "norm", "kv_norm"),
    )
}
# As in SAVED_AS: DeepSeek's name, and then transformers'.
NAMES: dict[str, tuple[str, ...]] = {
    "token_embd": ("embed", "model.embed_tokens"),
    "output_norm": ("norm", "model.norm"),
    "nextn.shared_head_norm": ("norm",),
    "output": ("head", "lm_head"),
    "attn_norm": ("attn_norm", "input_layernorm"),
    "ffn_norm": ("ffn_norm", "post_attention_layernorm"),
    # The last is what transformers makes of it when it saves under DeepSeek's names.
    "attn_kv_a_norm": ("attn.kv_norm", "self_attn.kv_norm", "attn.norm"),
    "ffn_gate_inp": ("ffn.gate", "mlp.gate"),
    "ffn_gate_tid2eid": ("ffn.gate.tid2eid", "mlp.gate.tid2eid"),
    "exp_probs_b": ("ffn.gate", "mlp.gate.e_score_correction_bias"),
    **{role: (f"attn.{own}", f"self_attn.{other}") for role, (own, other) in _ATTENTION.items()},
}
for _role, _name in ("gate", "w1"), ("up", "w3"), ("down", "w2"):
    NAMES[f"ffn_{_role}.{{e}}"] = (f"ffn.experts.{{e}}.{_name}",)
    NAMES[f"ffn_{_role}_shexp"] = f"ffn.shared_experts.{_name}", f"mlp.shared_experts.{_role}_proj"
for _part in "fn", "base", "scale":
    NAMES[f"output_hc_{_part}"] = f"hc_head_{_part}", f"model.hc_head.hc_{_part}"
    for _layer in "attn", "ffn":
        NAMES[f"hc_{_layer}_{_part}"] = f"hc_{_layer}_{_part}", f"{_layer}_hc.{_part}"

INDEXED_GROUP = 4
_RATIOS = ("compress_ratios", "attention.compress_ratios")
_SLIDING, _INDEXED, _WHOLE = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
_LARGEST_GROUP = 1024
# The vision variant's tower, and the biases by which it routes the tokens of images.
_FOR_IMAGES = re.compile(r"^(vision\.|aligner\.|image_)|\.(bias_vl|exp_probs_b_vl\.bias)$")


def usual_names(checkpoint: Checkpoint) -> Checkpoint:
    """Its text part, with the layers' prefix and the scales' ending that other families have."""
    # Later releases keep another kind of drafter under the same prefix.
    head = "mtp.0." if "mtp.0.e_proj.weight" in checkpoint.tensors else None

    def renamed(name: str) -> str:
        if name.endswith(".scale") and name.removesuffix("scale") + "weight" in checkpoint.tensors:
            name = name.removesuffix("scale") + "weight_scale"
        if head and name.startswith(head):
            name = f"layers.{layer_count(checkpoint.config)}.{name.removeprefix(head)}"
        return f"model.{name}" if name.startswith("layers.") else name

    tensors = {
        new: replace(tensor, name=new)
        for name, tensor in checkpoint.tensors.items()
        if not (new := renamed(name)).startswith("mtp.") and not _FOR_IMAGES.search(name)
    }
    return replace(checkpoint, tensors=tensors)


def key_groups(config: Fields, layers: int) -> list[int]:
    """How many tokens each layer pools into a key, or 0. Groups of four have an indexer."""
    if "layer_types" in config:
        rates = config.section("compress_rates")
        rates.require(_INDEXED, INDEXED_GROUP)
        whole = rates.integer(_WHOLE, 128, least=INDEXED_GROUP + 1)
        known = {_SLIDING: 0, _INDEXED: INDEXED_GROUP, _WHOLE: whole}
        groups = [known.get(kind, -1) for kind in config.list_of(str, "layer_types")]
    else:
        groups = config.list_of(int, _RATIOS)
    if len(groups) < layers or not all(0 <= group <= _LARGEST_GROUP for group in groups):
        complaint = f"should give each of {layers} layers one of V4's kinds of attention"
        raise config.error(("layer_types", *_RATIOS), complaint)
    return groups[:layers]


def table_layers(config: Fields, layers: int) -> list[bool]:
    """Whether each layer's experts are named by a table. The last must have a router's choice."""
    keys = "mlp_layer_types", "num_hash_layers", "hash_layer_count"
    if keys[0] in config:
        kinds = config.list_of(str, keys[0])[:layers]
    else:
        leading = config.integer(keys[1:], 3, least=0)
        kinds = ["hash_moe" if layer < leading else "moe" for layer in range(layers)]
    if len(kinds) < layers or kinds[-1] != "moe" or not {"hash_moe", "moe"}.issuperset(kinds):
        raise config.error(
            keys, "should route each layer by 'hash_moe' or 'moe', the last by 'moe'"
        )
    return [kind == "hash_moe" for kind in kinds]


def rotary_settings(config: Fields) -> tuple[Fields, Fields]:
    """Those of layers with a window alone, which are never scaled, and those of the others."""
    nested, values = config.section("rope_parameters"), {**config.values, "rope_scaling": None}
    if "compress" in nested:
        plain, pooled = (dict(nested.section(name).values) for name in ("main", "compress"))
    else:
        base = config.number(("rope_theta", "rope.freq_base"), 10000.0)
        plain = {"rope_type": "default", "rope_theta": base}
        base = config.number(("compress_rope_theta", "attention.compress_rope_freq_base"), 160000.0)
        pooled = {**nested.values, **config.section("rope_scaling").values, "rope_theta": base}
    return (
        Fields(values | {"rope_parameters": plain}, config.source),
        Fields(values | {"rope_parameters": {"attention_factor": 1.0, **pooled}}, config.source),
    )

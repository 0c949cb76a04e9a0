"""GLM-4.5 to 4.7: DeepSeek V3's experts, with plain attention that rotates half of each head."""

from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.layers.decoder import Block, Decoder
from engine.models.grouped_experts import mixture_or_mlp
from engine.models.parts import Parts
from engine.models.prediction_heads import read_head

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
}


class _GlmParts(Parts):
    rotates_in_part = True
    unbiased = ("attn_output",)


def build(checkpoint: Checkpoint) -> Decoder:
    parts = _GlmParts(checkpoint, _DEFAULTS)
    in_file = parts.is_gguf and parts.tensors.has("attn_q_norm.weight", 0)
    head_norms = parts.config.flag("use_qk_norm", in_file)

    def block(layer: int) -> Block:
        attention = parts.attention(layer, interleaved=False, head_norms=head_norms)
        return Block(attention, mixture_or_mlp(parts, layer))

    decoder = parts.decoder(map(block, parts.layers))
    return replace(decoder, prediction_head=read_head(parts, block))

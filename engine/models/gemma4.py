"""Gemma 4's text: two kinds of attention, and an MLP with or without experts beside it."""

import math
from dataclasses import replace
from functools import cached_property

from engine.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.kernels.conversion import read_floats
from engine.kernels.ops import GEGLU, ExpertVectors
from engine.layers.attention import Attention
from engine.layers.base import Norm
from engine.layers.decoder import Block, Decoder, Rotary
from engine.layers.sandwich import BranchedMixture, Branches, Sandwich
from engine.models.parts import LAYER_KINDS, Parts, text_part
from engine.models.rotary import read_rotary

_DEFAULTS = {
    "hidden_size_per_layer_input": 256,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
_ROTATIONS = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_OTHER_SENSES = [f"model.{part}" for part in ("vision_", "audio_", "embed_vision", "embed_audio")]


class _GemmaParts(Parts):
    window_period = 6
    activations = ("gelu_pytorch_tanh",)

    def size_of_heads(self, sliding: bool) -> int:
        """The tensors say it more plainly than the settings."""
        layer = self.sliding.index(sliding)
        return self.checked_head_size(
            self.tensors.take("attn_q_norm.weight", layer, (None,)).shape[0]
        )

    @cached_property
    def rotations(self) -> tuple[Rotary, int]:
        """The table of sliding layers, and beside it that of the others."""
        config = self.config
        if self.is_gguf:
            names = "rope.freq_base", "rope.dimension_count"
            own = Fields({name: config.get(f"{name}_swa") for name in names}, config.source)
            settings = [own.with_defaults(config.values), config]
        else:
            kinds = config.section("rope_parameters").with_defaults(_ROTATIONS)
            sections = ({"rope_parameters": kinds.get(kind)} for kind in _ROTATIONS)
            settings = [Fields({**config.values, **each}, config.source) for each in sections]
        if all(self.sliding):
            raise config.error(LAYER_KINDS, "leaves no layer with full attention")
        near = Rotary(())
        if any(self.sliding):
            near, _ = read_rotary(settings[0], None, self.size_of_heads(True))
        far, positions = read_rotary(settings[1], self.tensors, self.size_of_heads(False))
        if near.magnitude != far.magnitude:
            raise config.error(("rope_parameters", "rope.scaling.type"), "is not supported")
        return near.beside(far), positions

    def rotary(self) -> tuple[Rotary, int]:
        return self.rotations


def build(checkpoint: Checkpoint) -> Decoder:
    parts = _GemmaParts(
        checkpoint if checkpoint.is_gguf else text_part(checkpoint, *_OTHER_SENSES), _DEFAULTS
    )
    config = parts.config
    # The small models have embeddings for each layer, and layers that share KV.
    config.require(("hidden_size_per_layer_input", "embedding_length_per_layer_input"), 0)
    config.require(("num_kv_shared_layers", "attention.shared_kv_layers"), 0)
    config.require("use_bidirectional_attention", "vision")
    blocks = (_block(parts, layer) for layer in parts.layers)
    decoder = parts.decoder(blocks, embedding_scale=parts.hidden**0.5)
    cap = config.number("final_logit_softcapping", 0.0, positive=False)
    return replace(decoder, head=replace(decoder.head, soft_cap=cap))


def _block(parts: _GemmaParts, layer: int) -> Block:
    def norm(role: str) -> Norm:
        return parts.norm(role, layer, parts.hidden)

    attention, tensors = _attention(parts, layer), parts.tensors
    before_mlp = norm("ffn_norm" if parts.is_gguf else "pre_ffw_norm")
    mlp = replace(parts.mlp(layer), norm=before_mlp, activation=GEGLU)
    scale = read_floats(tensors.take("layer_output_scale.weight", layer, (1,)).as_matrix()).item()
    first, second = Sandwich(norm("post_attention_norm")), Sandwich(norm("post_ffw_norm"), scale)
    if not parts.config.flag("enable_moe_block", tensors.has("ffn_gate_inp.weight", layer)):
        return Block(attention, mlp, (first, second))

    plain = parts.mixture(layer, normalise=True)
    scales = tensors.take("ffn_down_exps.scale", layer, (plain.experts.count,))
    experts = replace(plain.experts, activation=GEGLU, vectors=ExpertVectors(scale=scales))
    mixture = BranchedMixture(
        norm("pre_ffw_norm_2"), plain.router, experts, plain.top_k, plain.gating, shared=mlp
    )
    router_scale = tensors.take("ffn_gate_inp.scale", layer, (parts.hidden,))
    before_router = replace(before_mlp, weight=router_scale.mapped("x / sqrt(n)"))
    after = norm("post_ffw_norm_1"), norm("post_ffw_norm_2")
    return Block(attention, mixture, (first, Branches(second, before_mlp, before_router, *after)))


def _attention(parts: _GemmaParts, layer: int) -> Attention:
    sliding, take = parts.sliding[layer], parts.tensors.take
    size = parts.size_of_heads(sliding)
    keys = take("attn_k.weight", layer, (None, parts.hidden))
    if size % keys.format.band_rows:  # its padding would pass for more heads
        raise parts.config.error("head_dim", "should be a multiple of 128 for Gemma in EXL3")
    kv_heads = math.gcd(
        parts.heads, max(keys.shape[0] // size, 1)
    )  # any other number is then refused
    counts = {"attn_q": parts.heads, "attn_k": kv_heads, "attn_v": kv_heads}
    lacks_values = not parts.tensors.has("attn_v.weight", layer)
    if not sliding and parts.config.flag("attention_k_eq_v", parts.is_gguf and lacks_values):
        del counts["attn_v"]
    inputs = [parts.linear(role, layer, n * size, parts.hidden) for role, n in counts.items()]
    attention = parts.attention(
        layer, interleaved=False, head_norms=True, scale=1.0, inputs=inputs, head_size=size
    )
    return replace(attention, norms_values=True, rotary=parts.rotations[0].tables[not sliding])

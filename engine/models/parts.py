"""What the families are made of: layers, read from a checkpoint in either container.

A setting is looked up under its name in config.json, then under its name in GGUF.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from engine.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.errors import EngineError
from engine.kernels.ops import ExpertWeights, Gating
from engine.layers.attention import Attention
from engine.layers.base import Linear, Norm
from engine.layers.decoder import Block, Decoder, Head, Rotary
from engine.layers.feed_forward import GatedMlp, MixtureOfExperts
from engine.models.rotary import read_rotary, rotated_part
from engine.models.tensors import Tensors

_LAYER_COUNT = ("num_hidden_layers", "block_count")
EXPERT_COUNT = ("n_routed_experts", "num_local_experts", "num_experts", "expert_count")
_MLP_WIDTH = ("intermediate_size", "feed_forward_length")
EXPERT_WIDTH = ("moe_intermediate_size", "expert_feed_forward_length", *_MLP_WIDTH)
_TOP_K = ("num_experts_per_tok", "top_k_experts", "expert_used_count")
_KV_HEADS = ("num_key_value_heads", "attention.head_count_kv")
_DRAFT_LAYERS = ("nextn_predict_layers", "num_nextn_predict_layers", "num_mtp_layers")
_WINDOW = ("sliding_window", "attention.sliding_window")
_WINDOW_PATTERN = "attention.sliding_window_pattern"
LAYER_KINDS = ("layer_types", _WINDOW_PATTERN, *_LAYER_COUNT)
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GGUF_SOFTMAX = 1


def layer_count(config: Fields) -> int:
    """GGUF also counts the layers that draft further tokens."""
    count = config.integer(_LAYER_COUNT)
    if "num_hidden_layers" not in config:
        count -= config.integer("nextn_predict_layers", 0, least=0)
    if count < 1:
        raise config.error("nextn_predict_layers", "leaves no layer for the model itself")
    return count


def text_part(checkpoint: Checkpoint, *others: str) -> Checkpoint:
    """The language model of a checkpoint whose other tensors begin with those names."""
    tensors = {
        (short := name.replace("language_model.", "", 1)): replace(tensor, name=short)
        for name, tensor in checkpoint.tensors.items()
        if not name.startswith(others)
    }
    config = checkpoint.config.section("text_config").with_defaults(checkpoint.config.values)
    return replace(checkpoint, config=config, tensors=tensors)


class Parts:
    rotates_in_part = False
    unbiased: tuple[str, ...] = ()  # the roles to which `attention_bias` does not apply
    # If not 0, layers attend within a window, but for each last one of so many.
    window_period = 0
    activations: tuple[str, ...] = ("silu", "swish")
    own_names: Mapping[str, tuple[str, ...]] = {}  # which take the place of those in SAVED_AS

    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, object]) -> None:
        """`defaults` are what transformers assumes where the family's config.json is silent."""
        self.checkpoint, self.is_gguf = checkpoint, checkpoint.is_gguf
        config = checkpoint.config
        if not self.is_gguf:
            config = config.with_defaults({"rms_norm_eps": 1e-6, **defaults})
        self.config = config
        self.tensors = Tensors(checkpoint, self.own_names)
        # An absurd count then ends at a missing tensor, before any list of layers is that long.
        self.layers = range(min(layer_count(config), len(checkpoint.tensors) + 1))
        self.hidden = config.integer(("hidden_size", "embedding_length"))
        self._eps = config.number(("rms_norm_eps", "attention.layer_norm_rms_epsilon"))
        self.heads = config.integer(("num_attention_heads", "attention.head_count"))
        config.require(("hidden_activation", "hidden_act"), *self.activations)
        config.require(("is_causal", "attention.causal"), True)
        config.require("mlp_bias", False)
        # Layers past the last draft further tokens, and take no part in predicting the next.
        first = self.layers.stop
        for layer in range(first, first + min(config.integer(_DRAFT_LAYERS, 0, least=0), 16)):
            self.tensors.ignore(f"model.layers.{layer}.", f"blk.{layer}.")

    @property
    def rotated_size(self) -> int:
        return rotated_part(self.config, self.head_size) if self.rotates_in_part else self.head_size

    @cached_property
    def head_size(self) -> int:
        keys = "head_dim", "attention.key_length"
        return self.checked_head_size(self.config.integer(keys, self.hidden // self.heads))

    def checked_head_size(self, size: int) -> int:
        if size % 16 or not 0 < size <= 512:
            raise EngineError(
                f"{self.config.source}: attention heads of size {size} are not supported; "
                "the kernels need a multiple of 16, up to 512. Use another model."
            )
        return size

    @cached_property
    def kv_heads(self) -> int:
        count = self.config.integer(_KV_HEADS, self.heads)
        if self.heads % count:
            raise self.config.error(_KV_HEADS, f"should divide the {self.heads} query heads")
        return count

    @cached_property
    def sliding(self) -> list[bool]:
        """Whether each layer has a window, in a family with a `window_period`."""
        config, period = self.config, self.window_period
        if len(self.layers) > len(self.checkpoint.tensors):
            raise config.error(_LAYER_COUNT, "is more than the model has tensors")
        if isinstance(config.get(_WINDOW_PATTERN), list):
            kinds = [_SLIDING if each else _FULL for each in config.list_of(bool, _WINDOW_PATTERN)]
        else:
            period = config.integer(_WINDOW_PATTERN, period)
            usual = [_SLIDING if (layer + 1) % period else _FULL for layer in self.layers]
            kinds = config.list_of(str, "layer_types", usual)
        if len(kinds) < len(self.layers) or not {_SLIDING, _FULL}.issuperset(kinds):
            raise config.error(LAYER_KINDS, f"should give each layer {_SLIDING} or {_FULL}")
        return [kind == _SLIDING for kind in kinds[: len(self.layers)]]

    def attention(
        self,
        layer: int,
        *,
        interleaved: bool,
        head_norms: bool = False,
        scale: float | None = None,
        residual: float = 1.0,
        inputs: Sequence[Linear] = (),
        head_size: int = 0,
    ) -> Attention:
        """If `inputs` lacks the values' matrix, the keys serve as values."""
        size = head_size or self.head_size
        query, key, *value = inputs or self._attention_inputs(layer)
        return Attention(
            norm=self.norm("attn_norm", layer, self.hidden),
            query=query,
            key=key,
            value=value[0] if value else None,
            output=self.linear("attn_output", layer, self.hidden, self.heads * size),
            head_size=size,
            scale=size**-0.5 if scale is None else scale,
            interleaved_rotation=interleaved,
            query_norm=self.norm("attn_q_norm", layer, size) if head_norms else None,
            key_norm=self.norm("attn_k_norm", layer, size) if head_norms else None,
            residual_scale=residual,
            window=self.config.integer(_WINDOW)
            if self.window_period and self.sliding[layer]
            else 0,
        )

    def mlp(
        self, layer: int, *, residual: float = 1.0, width: int = 0, suffix: str = ""
    ) -> GatedMlp:
        width = width or self.config.integer(_MLP_WIDTH)
        return GatedMlp(
            norm=self.norm("ffn_norm", layer, self.hidden),
            gate=self.tensors.take(f"ffn_gate{suffix}.weight", layer, (width, self.hidden)),
            up=self.tensors.take(f"ffn_up{suffix}.weight", layer, (width, self.hidden)),
            down=self.tensors.take(f"ffn_down{suffix}.weight", layer, (self.hidden, width)),
            residual_scale=residual,
        )

    def is_sparse(self, layer: int) -> bool:
        """By Qwen's settings."""
        config = self.config
        if not config.integer(EXPERT_COUNT, 0, least=0):
            return False
        if self.is_gguf:  # which has no such settings
            return not self.tensors.has("ffn_down.weight", layer)
        dense_layers: list[int] = config.list_of(int, "mlp_only_layers", [])
        step = config.integer("decoder_sparse_step", 1)
        return layer not in dense_layers and (layer + 1) % step == 0

    def mixture(self, layer: int, *, normalise: bool, residual: float = 1.0) -> MixtureOfExperts:
        """Experts chosen by plain softmax."""
        self.config.require("expert_gating_func", _GGUF_SOFTMAX)
        self.config.require("expert_weights_scale", 1.0, 0.0)  # 0 stands for no scale
        self.config.require("expert_group_count", 1, 0)
        return replace(self.routed_experts(layer, Gating(normalise)), routed_scale=residual)

    def routed_experts(self, layer: int, gating: Gating) -> MixtureOfExperts:
        config = self.config
        count, top_k = config.integer(EXPERT_COUNT), config.integer(_TOP_K)
        if top_k > count:
            raise config.error(_TOP_K, f"is more than the {count} experts")
        return MixtureOfExperts(
            norm=self.norm("ffn_norm", layer, self.hidden),
            router=self.tensors.take("ffn_gate_inp.weight", layer, (count, self.hidden)),
            experts=self.experts(layer, count, config.integer(EXPERT_WIDTH)),
            top_k=top_k,
            gating=gating,
        )

    def experts(self, layer: int, count: int, width: int) -> ExpertWeights:
        return self.tensors.experts(layer, count, width, self.hidden)

    def decoder(
        self, blocks: Iterable[Block], *, embedding_scale: float = 1.0, logit_scale: float = 1.0
    ) -> Decoder:
        config, tensors = self.config, self.tensors
        may_tie = self.is_gguf or config.flag("tie_word_embeddings", False)
        shape = (config.integer("vocab_size", None), self.hidden)
        embedding = tensors.take("token_embd.weight", None, shape)
        if may_tie and not tensors.has("output.weight"):
            output = tensors.as_head(embedding)
        else:
            output = tensors.take("output.weight", None, embedding.shape)
        rotary, positions = self.rotary()
        decoder = Decoder(
            embedding=embedding,
            rotary=rotary,
            blocks=tuple(blocks),
            head=Head(self.norm("output_norm", None, self.hidden), output, logit_scale),
            max_context=min(positions, self._window() or positions),
            embedding_scale=embedding_scale,
        )
        tensors.check_all_used()
        return decoder

    def rotary(self) -> tuple[Rotary, int]:
        """With the number of positions that it is meant for."""
        return read_rotary(self.config, self.tensors, self.rotated_size, self.rotates_in_part)

    def _window(self) -> int:
        """Up to a sliding window's length, full attention gives the same result. 0 if none."""
        if self.window_period or not self.config.flag("use_sliding_window", True):
            return 0
        return self.config.integer(_WINDOW, 0, least=0)

    def _attention_inputs(self, layer: int) -> list[Linear]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        if self.tensors.has("attn_qkv.weight", layer):
            fused = self.linear("attn_qkv", layer, queries + 2 * keys, self.hidden)
            cuts = ((0, queries), (queries, queries + keys), (queries + keys, queries + 2 * keys))
            return [Linear(*(tensor.rows(*cut) for tensor in fused.tensors())) for cut in cuts]
        outputs = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        biased = any(self.tensors.has(f"{role}.bias", layer) for role in outputs)
        return [self.linear(role, layer, n, self.hidden, biased) for role, n in outputs.items()]

    def linear(
        self, role: str, layer: int, outputs: int, inputs: int, needs_bias: bool = False
    ) -> Linear:
        weight = self.tensors.take(f"{role}.weight", layer, (outputs, inputs))
        if self.is_gguf:
            biased = needs_bias or self.tensors.has(f"{role}.bias", layer)
        else:
            biased = self.config.flag("attention_bias", False) and role not in self.unbiased
        bias = self.tensors.take(f"{role}.bias", layer, (outputs,)) if biased else None
        return Linear(weight, bias)

    def norm(self, role: str, layer: int | None, size: int) -> Norm:
        # Some families' GGUF files have it under transformers' name.
        if role == "ffn_norm" and self.is_gguf and not self.tensors.has("ffn_norm.weight", layer):
            role = (
                "post_attention_norm"
                if self.tensors.has("post_attention_norm.weight", layer)
                else role
            )
        return Norm(self.tensors.take(f"{role}.weight", layer, (size,)), self._eps)

"""What the families are made of: layers, read from a checkpoint in either container.

A setting is looked up under its name in config.json, then under its name in GGUF.
"""

from collections.abc import Iterable, Mapping

from engine.checkpoint import Checkpoint
from engine.errors import EngineError
from engine.kernels.ops import Gating
from engine.layers.attention import Attention
from engine.layers.base import Linear, Norm
from engine.layers.decoder import Block, Decoder, Head
from engine.layers.feed_forward import GatedMlp, MixtureOfExperts
from engine.models.rotary import read_rotary
from engine.models.tensors import Tensors

EXPERT_COUNT = ("num_local_experts", "num_experts", "expert_count")
_MLP_WIDTH = ("intermediate_size", "feed_forward_length")
_EXPERT_WIDTH = ("moe_intermediate_size", "expert_feed_forward_length", *_MLP_WIDTH)
_TOP_K = ("num_experts_per_tok", "expert_used_count")
_KV_HEADS = ("num_key_value_heads", "attention.head_count_kv")
_GGUF_SOFTMAX = 1


class Parts:
    def __init__(self, checkpoint: Checkpoint, defaults: Mapping[str, object]) -> None:
        """`defaults` are what transformers assumes where the family's config.json is silent."""
        self._is_gguf = checkpoint.is_gguf
        config = checkpoint.config
        if not self._is_gguf:
            config = config.with_defaults({"rms_norm_eps": 1e-6, **defaults})
        self.config = config
        self.tensors = Tensors(checkpoint)
        self.layers = range(config.integer(("num_hidden_layers", "block_count")))
        self._hidden = config.integer(("hidden_size", "embedding_length"))
        self._eps = config.number(("rms_norm_eps", "attention.layer_norm_rms_epsilon"))
        self._heads = config.integer(("num_attention_heads", "attention.head_count"))
        self._kv_heads = config.integer(_KV_HEADS, self._heads)
        self._head_size = config.integer(
            ("head_dim", "attention.key_length"), self._hidden // self._heads
        )
        if self._heads % self._kv_heads:
            raise config.error(_KV_HEADS, f"should divide the {self._heads} query heads")
        if self._head_size % 16 or not 0 < self._head_size <= 256:
            raise EngineError(
                f"{config.source}: attention heads of size {self._head_size} are not supported; "
                "the kernels need a multiple of 16, up to 256. Use another model."
            )
        config.require(("hidden_act", "hidden_activation"), "silu", "swish")
        config.require(("is_causal", "attention.causal"), True)
        config.require("mlp_bias", False)

    def attention(
        self,
        layer: int,
        *,
        interleaved: bool,
        head_norms: bool = False,
        scale: float | None = None,
        residual: float = 1.0,
    ) -> Attention:
        size = self._head_size
        query, key, value = self._attention_inputs(layer)
        return Attention(
            norm=self._norm("attn_norm", layer, self._hidden),
            query=query,
            key=key,
            value=value,
            output=self._linear("attn_output", layer, self._hidden, self._heads * size),
            head_size=size,
            scale=size**-0.5 if scale is None else scale,
            interleaved_rotation=interleaved,
            query_norm=self._norm("attn_q_norm", layer, size) if head_norms else None,
            key_norm=self._norm("attn_k_norm", layer, size) if head_norms else None,
            residual_scale=residual,
        )

    def mlp(self, layer: int, *, residual: float = 1.0) -> GatedMlp:
        width = self.config.integer(_MLP_WIDTH)
        return GatedMlp(
            norm=self._norm("ffn_norm", layer, self._hidden),
            gate=self.tensors.take("ffn_gate.weight", layer, (width, self._hidden)),
            up=self.tensors.take("ffn_up.weight", layer, (width, self._hidden)),
            down=self.tensors.take("ffn_down.weight", layer, (self._hidden, width)),
            residual_scale=residual,
        )

    def mixture(self, layer: int, *, normalise: bool, residual: float = 1.0) -> MixtureOfExperts:
        config = self.config
        count, top_k = config.integer(EXPERT_COUNT), config.integer(_TOP_K)
        if top_k > count:
            raise config.error(_TOP_K, f"is more than the {count} experts")
        config.require("expert_gating_func", _GGUF_SOFTMAX)
        config.require("expert_weights_scale", 1.0, 0.0)  # 0 stands for no scale
        config.require("expert_group_count", 1, 0)
        return MixtureOfExperts(
            norm=self._norm("ffn_norm", layer, self._hidden),
            router=self.tensors.take("ffn_gate_inp.weight", layer, (count, self._hidden)),
            experts=self.tensors.experts(layer, count, config.integer(_EXPERT_WIDTH), self._hidden),
            top_k=top_k,
            gating=Gating(normalise),
            routed_scale=residual,
        )

    def decoder(
        self, blocks: Iterable[Block], *, embedding_scale: float = 1.0, logit_scale: float = 1.0
    ) -> Decoder:
        config, tensors = self.config, self.tensors
        may_tie = self._is_gguf or config.flag("tie_word_embeddings", False)
        shape = (config.integer("vocab_size", None), self._hidden)
        embedding = tensors.take("token_embd.weight", None, shape)
        if may_tie and not tensors.has("output.weight"):
            output = embedding
        else:
            output = tensors.take("output.weight", None, embedding.shape)
        rotary, positions = read_rotary(config, tensors, self._head_size)
        decoder = Decoder(
            embedding=embedding,
            rotary=rotary,
            blocks=tuple(blocks),
            head=Head(self._norm("output_norm", None, self._hidden), output, logit_scale),
            max_context=min(positions, self._window() or positions),
            embedding_scale=embedding_scale,
        )
        tensors.check_all_used()
        return decoder

    def _window(self) -> int:
        """Up to a sliding window's length, full attention gives the same result. 0 if none."""
        if not self.config.flag("use_sliding_window", True):
            return 0
        return self.config.integer(("sliding_window", "attention.sliding_window"), 0, least=0)

    def _attention_inputs(self, layer: int) -> list[Linear]:
        queries, keys = self._heads * self._head_size, self._kv_heads * self._head_size
        if self.tensors.has("attn_qkv.weight", layer):
            fused = self._linear("attn_qkv", layer, queries + 2 * keys, self._hidden)
            cuts = ((0, queries), (queries, queries + keys), (queries + keys, queries + 2 * keys))
            return [Linear(*(tensor.rows(*cut) for tensor in fused.tensors())) for cut in cuts]
        outputs = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        biased = any(self.tensors.has(f"{role}.bias", layer) for role in outputs)
        return [self._linear(role, layer, n, self._hidden, biased) for role, n in outputs.items()]

    def _linear(
        self, role: str, layer: int, outputs: int, inputs: int, needs_bias: bool = False
    ) -> Linear:
        weight = self.tensors.take(f"{role}.weight", layer, (outputs, inputs))
        if self._is_gguf:
            biased = needs_bias or self.tensors.has(f"{role}.bias", layer)
        else:
            biased = self.config.flag("attention_bias", False)
        bias = self.tensors.take(f"{role}.bias", layer, (outputs,)) if biased else None
        return Linear(weight, bias)

    def _norm(self, role: str, layer: int | None, size: int) -> Norm:
        return Norm(self.tensors.take(f"{role}.weight", layer, (size,)), self._eps)

"""Latent attention, read from a checkpoint in any of its layouts."""

from functools import cached_property

from engine.errors import EngineError
from engine.layers.base import Norm
from engine.layers.latent_attention import LatentAttention, QueryBottleneck
from engine.models.parts import Parts
from engine.models.rotary import score_growth
from engine.weights import StoredTensor

# DeepSeek's code gives the norms inside attention this, whatever rms_norm_eps says.
_INNER_EPS = 1e-6


class LatentParts(Parts):
    @cached_property
    def rotated_size(self) -> int:
        return self._size(self.config.integer(("qk_rope_head_dim", "rope.dimension_count")), 16)

    def latent_attention(self, layer: int, inner_eps: float = _INNER_EPS) -> LatentAttention:
        config, take, hidden, heads = self.config, self.tensors.take, self.hidden, self.heads
        config.require("attention_bias", False)
        rotated = self.rotated_size
        latent = self._size(config.integer(("kv_lora_rank", "attention.kv_lora_rank")))
        # Where GGUF has the keys that end in _mla, the others describe the cached row.
        value_keys = ("v_head_dim", "attention.value_length_mla", "attention.value_length")
        value = self._size(config.integer(value_keys))
        if self.is_gguf:
            plain = config.integer(("attention.key_length_mla", "attention.key_length")) - rotated
        else:
            plain = config.integer("qk_nope_head_dim")
        queries = heads * (self._size(plain) + rotated)
        if narrow := config.integer(("q_lora_rank", "attention.q_lora_rank"), 0, least=0):
            bottleneck = QueryBottleneck(
                take("attn_q_a.weight", layer, (narrow, hidden)),
                Norm(take("attn_q_a_norm.weight", layer, (narrow,)), inner_eps),
            )
            query = take("attn_q_b.weight", layer, (queries, narrow))
        else:
            bottleneck, query = None, take("attn_q.weight", layer, (queries, hidden))
        keys, values = self._expansions(layer, plain, value, latent)
        return LatentAttention(
            norm=self.norm("attn_norm", layer, hidden),
            bottleneck=bottleneck,
            query=query,
            compress=take("attn_kv_a_mqa.weight", layer, (latent + rotated, hidden)),
            latent_norm=Norm(take("attn_kv_a_norm.weight", layer, (latent,)), inner_eps),
            keys=keys,
            values=values,
            output=take("attn_output.weight", layer, (hidden, heads * value)),
            value_size=value,
            scale=(plain + rotated) ** -0.5 * score_growth(config),
            interleaved_rotation=config.flag("rope_interleave", True),
        )

    def _expansions(
        self, layer: int, plain: int, value: int, latent: int
    ) -> tuple[StoredTensor, StoredTensor]:
        """The matrices that turn a latent into each head's key and value."""
        tensors, heads = self.tensors, self.heads
        if not tensors.has("attn_k_b.weight", layer):
            both = tensors.take("attn_kv_b.weight", layer, (heads * (plain + value), latent))
            keys = both.head_rows_transposed(heads, 0, plain)
            return keys, both.head_rows(heads, plain, plain + value)
        tensors.ignore(f"blk.{layer}.attn_kv_b.")
        return (
            self._stacked("attn_k_b.weight", layer, (heads, latent, plain)),
            self._stacked("attn_v_b.weight", layer, (heads, value, latent)),
        )

    def _stacked(self, role: str, layer: int, shape: tuple[int, int, int]) -> StoredTensor:
        """A matrix for each head. Early converters stored them end to end, and not stacked."""
        heads, rows, columns = shape
        stored = self.checkpoint.tensors.get(f"blk.{layer}.{role}")
        flat = stored is not None and len(stored.shape) == 2
        return self.tensors.take(
            role, layer, (heads * rows, columns) if flat else shape
        ).as_matrix()

    def _size(self, size: int, multiple: int = 32) -> int:
        if size <= 0 or size % multiple:
            raise EngineError(
                f"{self.config.source}: latent attention with a part of size {size} is not "
                f"supported; the kernels need a multiple of {multiple}. Use another model."
            )
        return size

"""The parts of models that mix gated delta nets with gated attention."""

from dataclasses import replace

from engine.checkpoint.fields import Fields
from engine.layers.attention import Attention
from engine.layers.base import Linear, Norm
from engine.layers.delta_net import DeltaNet
from engine.layers.feed_forward import MixtureOfExperts
from engine.models.parts import Parts
from engine.weights import StoredTensor

_KEY_HEADS = ("linear_num_key_heads", "ssm.group_count")
_VALUE_HEADS = ("linear_num_value_heads", "ssm.time_step_rank")
_SIZE = ("linear_key_head_dim", "ssm.state_size")
_TAPS = ("linear_conv_kernel_dim", "ssm.conv_kernel")
_MOST_TAPS = 8
_SHARED_WIDTH = ("shared_expert_intermediate_size", "expert_shared_feed_forward_length")
_RECURRENT, _FULL = "linear_attention", "full_attention"
# transformers' name, and those that it has replaced.
_INDEXED = "indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"
HEAD_SIZES = 32, 64, 128


def is_recurrent(parts: Parts, layer: int) -> bool:
    if parts.is_gguf:
        return parts.tensors.has("ssm_a", layer)
    kinds = parts.config.list_of(str, "layer_types", None)
    if kinds is None:
        return (layer + 1) % parts.config.integer("full_attention_interval", 4) > 0
    if len(kinds) != len(parts.layers) or not set(kinds) <= {_RECURRENT, _FULL, *_INDEXED}:
        raise parts.config.error("layer_types", f"should give each layer {_RECURRENT} or {_FULL}")
    return kinds[layer] == _RECURRENT


def convolution_taps(config: Fields, keys: tuple[str, ...], least: int = 1) -> int:
    if (taps := config.integer(keys, least=least)) > _MOST_TAPS:
        raise config.error(keys, f"is not supported; the most is {_MOST_TAPS}")
    return taps


class HybridParts(Parts):
    rotates_in_part = True

    def norm(self, role: str, layer: int | None, size: int) -> Norm:
        """Its weights are centred on zero. GGUF's converter has added the one already."""
        norm = super().norm(role, layer, size)
        return norm if self.is_gguf else replace(norm, weight=norm.weight.mapped("1 + x"))

    def gated_mixture(self, layer: int) -> MixtureOfExperts:
        """With a shared expert that has a gate of its own."""
        normalise = self.config.flag(("norm_topk_prob", "expert_weights_norm"), True)
        shared = self.mlp(layer, width=self.config.integer(_SHARED_WIDTH), suffix="_shexp")
        gate = self.tensors.take_row("ffn_gate_inp_shexp.weight", layer, self.hidden)
        routed = self.mixture(layer, normalise=normalise)
        return replace(routed, shared=replace(shared, output_gate=gate))

    def gated_attention(self, layer: int) -> Attention:
        self.config.require("attn_output_gate", True)
        self.config.require("attention_bias", False)
        size = self.head_size
        both = self._matrix("attn_q", layer, 2 * self.heads * size)
        query, gate = _split_heads(both, self.heads, size, size)
        key, value = (self._matrix(f"attn_{role}", layer, self.kv_heads * size) for role in "kv")
        inputs = [Linear(query), Linear(key), Linear(value)]
        attention = self.attention(layer, interleaved=False, head_norms=True, inputs=inputs)
        return replace(attention, gate=gate)

    def delta_net(self, layer: int, *, tiled: bool) -> DeltaNet:
        config, take = self.config, self.tensors.take
        keys, values, size = map(config.integer, (_KEY_HEADS, _VALUE_HEADS, _SIZE))
        config.require(_SIZE, *HEAD_SIZES)
        config.require("linear_value_head_dim", size)
        config.require("ssm.inner_size", values * size)
        if values % keys:
            raise config.error(_KEY_HEADS, f"should divide the {values} value heads")
        taps = convolution_taps(config, _TAPS)
        widths = keys * size, keys * size, values * size
        query, key, value, gate = self._projections(layer, keys, (*widths, values * size))
        shape = (sum(widths), taps) if self.is_gguf else (sum(widths), 1, taps)
        convolution = take("ssm_conv1d.weight", layer, shape).as_matrix()
        roles = ("ssm_a", "ssm_dt.bias") if self.is_gguf else ("ssm.A_log", "ssm.dt_bias")
        rates, bias = (replace(take(role, layer, (values,)), shape=(values, 1)) for role in roles)
        return DeltaNet(
            norm=self.norm("attn_norm", layer, self.hidden),
            by_key=(query, key),
            by_value=(value, gate, *self._writes_and_times(layer, keys, values)),
            convolutions=_split_heads(convolution, 1, *widths),
            decay_rates=rates if self.is_gguf else rates.mapped("-exp(x)"),
            decay_bias=bias,
            output_norm=super().norm("ssm_norm", layer, size),
            output=take("ssm_out.weight", layer, (self.hidden, values * size)),
            tiled=tiled,
        )

    def _projections(
        self, layer: int, keys: int, widths: tuple[int, ...]
    ) -> tuple[StoredTensor, ...]:
        """To queries, keys, values and output gates."""
        if self.tensors.has("ssm_in.weight", layer):
            by_head = self._matrix("ssm_in", layer, sum(widths))
            return _split_heads(by_head, keys, *(width // keys for width in widths))
        if self.tensors.has("attn_qkv_gate.weight", layer):
            return _split_heads(self._matrix("attn_qkv_gate", layer, sum(widths)), 1, *widths)
        *convolved, gates = widths
        role = "attn_qkv" if self.is_gguf else "ssm_qkv"
        first = _split_heads(self._matrix(role, layer, sum(convolved)), 1, *convolved)
        return *first, self._matrix("attn_gate", layer, gates)

    def _writes_and_times(self, layer: int, keys: int, values: int) -> tuple[StoredTensor, ...]:
        for role, heads in ("ssm_ba", keys), ("ssm_beta_alpha", 1):
            if self.tensors.has(f"{role}.weight", layer):
                both = self._matrix(role, layer, 2 * values)
                return _split_heads(both, heads, values // heads, values // heads)
        return self._matrix("ssm_beta", layer, values), self._matrix("ssm_alpha", layer, values)

    def _matrix(self, role: str, layer: int, outputs: int) -> StoredTensor:
        return self.tensors.take(f"{role}.weight", layer, (outputs, self.hidden))


def _split_heads(matrix: StoredTensor, heads: int, *sizes: int) -> tuple[StoredTensor, ...]:
    """Part a matrix that has so many rows of each kind, for one head after another."""
    cuts = [(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]
    return tuple(matrix.head_rows(heads, *cut) if heads > 1 else matrix.rows(*cut) for cut in cuts)

"""gpt-oss: attention with sinks, every other layer in a window, and biased, clamped experts."""

from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.formats import FORMATS
from engine.kernels.ops import Activation, ExpertVectors, ExpertWeights
from engine.layers.attention import Attention
from engine.layers.decoder import Block, Decoder
from engine.layers.feed_forward import MixtureOfExperts
from engine.models.parts import Parts
from engine.weights import Stacked, StoredTensor

_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


class _GptOssParts(Parts):
    window_period = 2

    def experts(self, layer: int, count: int, width: int) -> ExpertWeights:
        config, take, hidden = self.config, self.tensors.take, self.hidden
        gain, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
        if self.is_gguf or self.tensors.has("ffn_gate.{e}.weight", layer):
            weights = super().experts(layer, count, width)
            biases = [self._biases(name, layer, count, width) for name in ("gate", "up")]
        else:  # where the rows of gate and up alternate
            both = self._matrices("gate_up", layer, count, 2 * width, hidden)
            stacks = *_alternate(both), self._matrices("down", layer, count, hidden, width)
            gate, up, down = (self.tensors.quantised(each).split(count) for each in stacks)
            weights = ExpertWeights(gate, up, down)
            bias = take("ffn_gate_up_exps.bias", layer, (count, 2 * width))
            biases = _alternate(replace(bias, shape=(2 * count * width, 1)))
        vectors = ExpertVectors(biases[0], biases[1], self._biases("down", layer, count, hidden))
        return replace(weights, activation=Activation(gain, limit=limit, shift=1), vectors=vectors)

    def _biases(self, name: str, layer: int, count: int, size: int) -> StoredTensor:
        """exllamav3 saves each expert's by itself."""
        if not self.tensors.has(role := f"ffn_{name}.{{e}}.bias", layer):
            return self.tensors.take(f"ffn_{name}_exps.bias", layer, (count, size))
        each = tuple(self.tensors.take(role, layer, (size,), expert) for expert in range(count))
        return each[0].derive(Stacked(each), (count, size), FORMATS["F32"])

    def _matrices(self, name: str, layer: int, count: int, rows: int, columns: int) -> StoredTensor:
        """All experts', stacked by rows. Those in floats are stored transposed."""
        if self.tensors.has(role := f"ffn_{name}_exps.blocks", layer):
            return self.tensors.take(role, layer, (count, rows, columns)).as_matrix()
        stored = self.tensors.take(f"ffn_{name}_exps.transposed", layer, (count, columns, rows))
        return stored.as_matrix().head_rows_transposed(count, 0, columns)


def build(checkpoint: Checkpoint) -> Decoder:
    # YaRN's ramp is not rounded to whole pairs, though GGUF files seldom say so.
    assumed: dict[str, object] = {"rope.scaling.yarn_truncate": False}
    if not checkpoint.is_gguf and ("rope_parameters", "rope_scaling") not in checkpoint.config:
        assumed["rope_parameters"] = _YARN
    config = checkpoint.config.with_defaults(assumed)
    parts = _GptOssParts(replace(checkpoint, config=config), _DEFAULTS)
    return parts.decoder(
        Block(_attention(parts, layer), _mixture(parts, layer)) for layer in parts.layers
    )


def _attention(parts: Parts, layer: int) -> Attention:
    sinks = parts.tensors.take("attn_sinks.weight", layer, (parts.heads,))
    return replace(parts.attention(layer, interleaved=False), sinks=sinks)


def _mixture(parts: Parts, layer: int) -> MixtureOfExperts:
    mixture = parts.mixture(layer, normalise=True)
    bias = parts.tensors.take("ffn_gate_inp.bias", layer, (mixture.experts.count,))
    return replace(mixture, router_bias=bias)


def _alternate(matrix: StoredTensor) -> list[StoredTensor]:
    """Its even rows, and its odd ones."""
    return [matrix.head_rows(matrix.shape[0] // 2, first, first + 1) for first in range(2)]

"""Kimi's delta attention: a delta net whose state decays by key column."""

from dataclasses import replace

from engine.checkpoint.fields import Fields
from engine.errors import EngineError
from engine.kernels.ops import LEAST_DECAY
from engine.layers.delta_net import ColumnDecay, DeltaNet
from engine.models.hybrid import HEAD_SIZES, convolution_taps
from engine.models.parts import Parts
from engine.weights import StoredTensor

_NESTED = "linear_attn_config"
# Each one's name inside that section, beside it, and in GGUF.
_HEADS = ("num_heads", "linear_num_heads", "attention.head_count")
_SIZE = ("head_dim", "linear_head_dim", "kda.head_dim")
_TAPS = ("short_conv_kernel_size", "linear_conv_kernel_dim", "ssm.conv_kernel")
_LEAST = ("gate_lower_bound", "linear_lower_bound", "kda.gate_lower_bound")
_DEFAULTS = {_HEADS[1]: 64, _SIZE[1]: 128, _TAPS[1]: 4, _LEAST[1]: -5.0}


def kimi_delta_net(parts: Parts, layer: int) -> DeltaNet:
    config, take, hidden = _settings(parts), parts.tensors.take, parts.hidden
    config.require(_SIZE, *HEAD_SIZES)
    heads, size = config.integer(_HEADS), config.integer(_SIZE)
    width = heads * size
    query, key, value = (take(f"attn_{role}.weight", layer, (width, hidden)) for role in "qkv")
    roles = ("ssm_a", "ssm_dt.bias") if parts.is_gguf else ("kda.A_log", "kda.dt_bias")
    rates, bias = (
        replace(take(role, layer, (count,)), shape=(count, 1))
        for role, count in zip(roles, (heads, width), strict=True)
    )
    return DeltaNet(
        norm=parts.norm("attn_norm", layer, hidden),
        by_key=(query, key),
        by_value=(value, take("ssm_beta.weight", layer, (heads, hidden))),
        convolutions=_convolutions(parts, layer, width, convolution_taps(config, _TAPS)),
        decay_rates=rates if parts.is_gguf else rates.mapped("-exp(x)"),
        decay_bias=bias,
        output_norm=parts.norm("ssm_norm", layer, size),
        output=take("attn_output.weight", layer, (hidden, width)),
        tiled=False,
        sigmoid_gates=True,
        by_column=ColumnDecay(
            least=_least_decay(config),
            narrow=tuple(take(f"ssm_{role}_a.weight", layer, (size, hidden)) for role in "gf"),
            wide=tuple(take(f"ssm_{role}_b.weight", layer, (width, size)) for role in "gf"),
        ),
    )


def _settings(parts: Parts) -> Fields:
    # The model's own `head_dim` is that of its attention.
    outer = {key: value for key, value in parts.config.values.items() if key != _SIZE[0]}
    nested = parts.config.section(_NESTED)
    if _LEAST[0] in nested.values and not nested.flag("safe_gate", True):
        outer[_LEAST[1]] = None  # a null is then meant
    return nested.with_defaults(outer if parts.is_gguf else _DEFAULTS | outer)


def _least_decay(config: Fields) -> float:
    if _LEAST not in config:
        raise EngineError(
            f"{config.source}: delta attention with no {_LEAST[0]} is not supported. "
            "Use another model."
        )
    least = config.number(_LEAST, positive=False)
    if not LEAST_DECAY <= least < 0:
        raise config.error(_LEAST, f"is not supported; it must lie from {LEAST_DECAY} up to 0")
    return least


def _convolutions(parts: Parts, layer: int, width: int, taps: int) -> tuple[StoredTensor, ...]:
    take = parts.tensors.take
    if parts.tensors.has("ssm_conv1d.weight", layer):
        joined = take("ssm_conv1d.weight", layer, (3 * width, 1, taps)).as_matrix()
        return tuple(joined.rows(i * width, (i + 1) * width) for i in range(3))
    shape = (1, width, 1, taps) if parts.is_gguf else (width, 1, taps)
    return tuple(take(f"ssm_conv1d_{role}.weight", layer, shape).as_matrix() for role in "qkv")

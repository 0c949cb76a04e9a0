"""Rotary frequencies, with the scalings that stretch them over a longer context."""

import math

import numpy as np

from engine.checkpoint.fields import Fields
from engine.checkpoint.files import damaged, opened
from engine.layers.decoder import Rotary
from engine.models.tensors import Tensors
from engine.weights import StoredTensor

_TYPE = ("rope_type", "type", "rope.scaling.type")
_BASE = ("rope_theta", "rope.freq_base")
_FACTOR = ("factor", "rope.scaling.factor", "rope.scale_linear")
_ORIGINAL = ("original_max_position_embeddings", "rope.scaling.original_context_length")


def read_rotary(
    config: Fields, tensors: Tensors | None, head_size: int, partial: bool = False
) -> tuple[Rotary, int]:
    """Return the rotation, and how many positions it is meant for.

    If `partial`, the size is that of a head's rotated part. `tensors` may hold divisors.
    """
    positions = config.integer(("max_position_embeddings", "context_length"))
    rope = _settings(config)
    if not partial and rope.get(_TYPE) != "proportional":
        rope.require("partial_rotary_factor", 1.0)
    rope.require("rope.dimension_count", head_size)
    if "full_attention" in rope:
        raise rope.error("full_attention", "(rotation by kind of layer) is not supported")
    # Dynamic scaling changes nothing up to max_position_embeddings.
    rope.require(_TYPE, "default", "none", "dynamic", "linear", "llama3", "yarn", "proportional")

    base = rope.number(_BASE) if "rope_theta" in rope.values else rope.number(_BASE, 10000.0)
    if base <= 1:
        raise rope.error(_BASE, "should be above 1")
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    magnitude = rope.number("rope.scaling.attn_factor", 1.0)
    # Older GGUF files give a linear factor without a type, and 0 for none.
    kind = rope.text(_TYPE, "linear" if rope.get(_FACTOR) else "default")
    if kind == "linear":
        frequencies /= rope.number(_FACTOR)
    elif kind == "proportional":  # the slowest pairs stand still
        frequencies[int(rope.number("partial_rotary_factor", 1.0) * head_size // 2) :] = 0
        frequencies /= rope.number(_FACTOR, 1.0)
    elif kind == "llama3":
        frequencies = _blend(frequencies, rope.number(_FACTOR), _llama3_shares(rope, frequencies))
    elif kind == "yarn":
        original = rope.integer(_ORIGINAL, positions)
        factor = rope.number(_FACTOR, positions / original)
        frequencies = _blend(frequencies, factor, _yarn_shares(rope, base, head_size, original))
        magnitude *= _yarn_magnitude(rope, factor)
        if _ORIGINAL in rope:
            positions = max(positions, int(original * factor))
    # How GGUF holds Llama 3's scaling, and the proportional one.
    if tensors and tensors.has("rope_freqs.weight"):
        frequencies /= _read_divisors(tensors.take("rope_freqs.weight", None, (head_size // 2,)))
    return Rotary(tuple(frequencies.tolist()), magnitude), positions


def rotated_part(config: Fields, head_size: int) -> int:
    """How many of a head's first columns are rotated."""
    rope, share, count = _settings(config), "partial_rotary_factor", "rope.dimension_count"
    keys = (share,) if share in rope else ("rotary_dim", count)
    size = int(head_size * rope.number(share)) if share in rope else rope.integer(keys, head_size)
    if size % 2 or not 0 < size <= head_size:
        raise rope.error(keys, f"should rotate whole pairs of a head's {head_size} columns")
    return size


def score_growth(config: Fields) -> float:
    """The factor by which DeepSeek's YaRN sharpens attention, over all of a head."""
    rope = _settings(config)
    if rope.get(_TYPE) in (None, "default", "none") or not rope.get("mscale_all_dim"):
        return 1.0
    return _growth(rope.number(_FACTOR), rope.number("mscale_all_dim")) ** 2


def _settings(config: Fields) -> Fields:
    # A rope_scaling that a user adds to a newer file overrides its rope_parameters.
    rope = config
    for name in ("rope_parameters", "rope_scaling"):
        section = dict(config.section(name).values)
        if "type" in section:
            section.setdefault("rope_type", section["type"])
        rope = Fields(section, config.source).with_defaults(rope.values)
    return rope


def _growth(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _blend(frequencies: np.ndarray, factor: float, shares: np.ndarray) -> np.ndarray:
    """Move each frequency by its share of the way to frequency / factor."""
    blended: np.ndarray = frequencies * (1 + np.clip(shares, 0, 1) * (1 / factor - 1))
    return blended


def _llama3_shares(rope: Fields, frequencies: np.ndarray) -> np.ndarray:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = frequencies * rope.integer(_ORIGINAL) / math.tau
    return np.asarray((high - turns) / max(high - low, 1e-9))


def _yarn_shares(rope: Fields, base: float, head_size: int, original: int) -> np.ndarray:
    def pair_that_turns(times: float) -> float:
        """The index of the pair that turns so often over the original context."""
        return head_size / 2 * (math.log(original / math.tau) - math.log(times)) / math.log(base)

    rope.require(("extrapolation_factor", "rope.scaling.yarn_ext_factor"), 1.0)
    first = pair_that_turns(rope.number(("beta_fast", "rope.scaling.yarn_beta_fast"), 32.0))
    last = pair_that_turns(rope.number(("beta_slow", "rope.scaling.yarn_beta_slow"), 1.0))
    if rope.flag(("truncate", "rope.scaling.yarn_truncate"), True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return (np.arange(head_size // 2) - first) / (last - first or 0.001)


def _yarn_magnitude(rope: Fields, factor: float) -> float:
    rope.require("rope.scaling.yarn_log_multiplier", 0.0)
    if "attention_factor" in rope:
        return rope.number("attention_factor")
    # Conversion to GGUF writes two settings to this key: attention_factor, which is at least 1,
    # and attn_factor, a correction below 1 that transformers and llama.cpp both ignore.
    if (given := rope.number("rope.scaling.yarn_attn_factor", 0.0)) >= 1:
        return given
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        rotated, whole = rope.number("mscale"), rope.number("mscale_all_dim")
        return _growth(factor, rotated) / _growth(factor, whole)
    return _growth(factor, 1)


def _read_divisors(tensor: StoredTensor) -> np.ndarray:
    with opened(tensor.path) as (file, _):
        file.seek(tensor.offset)
        data = file.read(tensor.nbytes)
    if tensor.format.name != "F32" or not ((divisors := np.frombuffer(data, "<f4")) > 0).all():
        raise damaged(tensor.path, f"{tensor.name} should hold F32 values above 0")
    return divisors

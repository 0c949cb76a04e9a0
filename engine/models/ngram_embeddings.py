"""Qwen's n-gram embeddings: which layers have them, their hashes and their tables."""

import math

from engine.checkpoint.fields import Fields
from engine.checkpoint.files import damaged
from engine.kernels.conversion import read_bytes, read_floats
from engine.layers.base import LOOK_BACK
from engine.layers.ngrams import NgramEmbedding, NgramHash
from engine.models.hybrid import convolution_taps
from engine.models.parts import Parts
from engine.models.streams import stream_count
from engine.weights import StoredTensor

_LAYERS = ("ple_layer_ids", "ple.layers")
_LENGTH = ("ngram_size", "ple.ngram_size")
_TAPS = ("ple_conv_kernel_size", "ple.conv_kernel")
# A hash's constants are tensors in safetensors, and settings in GGUF.
_MULTIPLIERS = ("layer_multipliers", "ple.layer_multipliers")
_FIRSTS = ("ngram_heads_offsets", "ple.head_offsets")
_SIZES = ("ngram_heads_vocab_sizes", "ple.head_vocab_sizes")


def ngram_layers(parts: Parts) -> set[int]:
    listed: list[int] = parts.config.list_of(int, _LAYERS, [])
    # config.json counts from 1.
    layers = {number - (_LAYERS[0] in parts.config) for number in listed}
    if not layers <= set(parts.layers):
        raise parts.config.error(_LAYERS, f"should lie among the {len(parts.layers)} layers")
    if parts.is_gguf and len(layers) > 1:
        raise parts.config.error(_LAYERS, "is not supported; GGUF has a place for one table")
    return layers


def read_ngrams(parts: Parts, layer: int) -> NgramEmbedding:
    config, take, width = parts.config, parts.tensors.take, stream_count(parts) * parts.hidden
    table, scale = _table(parts, layer)
    hash = _hash(parts, layer, sum(part.shape[0] for part in table))
    size, taps = len(hash.sizes) * table[0].shape[1], convolution_taps(config, _TAPS, least=2)
    key, query, value = (
        parts.norm(f"ple_norm_{role}", layer, width) for role in ("key", "query", "conv")
    )
    shape = (width, taps) if parts.is_gguf else (width, 1, taps)
    return NgramEmbedding(
        hash=hash,
        table=table,
        table_scale=scale,
        keys=take("ple_key.weight", layer, (width, size)),
        value=take("ple_value.weight", layer, (parts.hidden, size)),
        norms=(key, query, value),
        convolution=take("ple_conv1d.weight", layer, shape).as_matrix(),
    )


def _table(parts: Parts, layer: int) -> tuple[tuple[StoredTensor, ...], float]:
    """Its parts, and the one scale that an FP8 table has."""
    tensors = parts.tensors
    whole, scale = "ple_table.weight", "ple_table.weight_scale"
    place: int | None = layer
    if parts.is_gguf:
        whole, scale, place = "per_layer_token_embd.weight", "per_layer_token_embd.scale", None
    if parts.is_gguf or tensors.has(whole, place):
        table = [tensors.take_as_stored(whole, place)]
    else:
        count = parts.config.integer("split_ngram_parts")
        table = [tensors.take_as_stored("ple_table.{e}.weight", place, i) for i in range(count)]
    for part in table:
        alike = (part.shape[1:], part.format) == (table[0].shape[1:], table[0].format)
        if len(part.shape) != 2 or not part.shape[1] or not alike:
            raise damaged(part.path, f"{part.name} should be rows of the n-gram table")
    if table[0].format.name != "F8_E4M3" and not tensors.has(scale, place):
        return tuple(table), 1.0
    stored = tensors.take_as_stored(scale, place)
    if math.prod(stored.shape) != 1 or stored.format.name not in ("F32", "F16", "BF16"):
        raise damaged(stored.path, f"{stored.name} should be one number")
    one = StoredTensor(stored.name, stored.path, stored.offset, (1, 1), stored.format)
    return tuple(table), float(read_floats(one)[0, 0])


def _hash(parts: Parts, layer: int, rows: int) -> NgramHash:
    config = parts.config
    if (length := config.integer(_LENGTH, least=2)) > LOOK_BACK + 1:
        raise config.error(_LENGTH, f"is not supported; the most is {LOOK_BACK + 1}")
    heads = (length - 1) * config.integer(("heads_per_ngram", "ple.heads_per_ngram"))
    multipliers = _constants(parts, layer, _MULTIPLIERS, length)
    firsts, sizes = (_constants(parts, layer, keys, heads) for keys in (_FIRSTS, _SIZES))
    if not all(0 < size <= rows - first for first, size in zip(firsts, sizes, strict=True)):
        raise damaged(parts.checkpoint.path, f"its n-gram heads lie outside their {rows:,} rows")
    keys = ("ple.eos_token_id", "eos_token_id")
    if isinstance(config.get(keys), list) and (ends := config.list_of(int, keys)):
        config = Fields({keys[1]: ends[0]}, config.source)
    return NgramHash(multipliers, firsts, sizes, boundary=config.integer(keys, least=0))


def _constants(parts: Parts, layer: int, keys: tuple[str, str], count: int) -> tuple[int, ...]:
    values: list[int] = []
    if parts.is_gguf:
        values = parts.config.list_of(int, keys[1])
    else:
        stored = parts.tensors.take_as_stored(f"ple_hash.{keys[0]}", layer)
        if (stored.format.name, stored.shape) == ("I64", (count,)):
            values = read_bytes(stored.as_matrix()).view("<i8")[0].tolist()
    if len(values) != count or not all(0 <= value < 1 << 63 for value in values):
        name = keys[parts.is_gguf]
        raise damaged(parts.checkpoint.path, f"{name} should be {count} whole numbers from 0 up")
    return tuple(values)

"""The user's choice of bits for KV: its spellings, and giving it to a model's layers."""

import re
from collections.abc import Iterator
from dataclasses import replace

from engine.errors import EngineError
from engine.kernels.cache_mode import FLOAT16, QUANTISED_BITS, UNQUANTISED, CacheMode
from engine.layers.attention import Attention
from engine.layers.decoder import Block, Decoder
from engine.layers.latent_attention import LatentAttention

# TabbyAPI's, llama.cpp's and vLLM's names. Only their bits carry over: the formats are our own.
_SPELLINGS = re.compile(r"(?:q|int|fp|f|bf|float|bfloat|iq)?([0-9]{1,2})(?:_[01]|_nl|_e4m3|_e5m2)?")
_SUGGESTED = [CacheMode(*bits) for bits in ((8, 8), (6, 6), (6, 4), (4, 4))]


def read_cache_mode(text: str | None) -> CacheMode:
    """From "K,V", or from one name for both."""
    if text is None:
        return UNQUANTISED
    bits = [_bits(word.strip()) for word in text.lower().split(",", 2)]
    if len(bits) > 2 or not all(each == FLOAT16 or each in QUANTISED_BITS for each in bits):
        raise EngineError(
            "--cache-mode must give the bits of keys and of values, each from 2 to 8 or else 16, "
            f"as in 6,4 or Q8 or FP16, not {text!r}."
        )
    return CacheMode(bits[0], bits[-1])


def _bits(word: str) -> int:
    if word == "auto":
        return FLOAT16
    return int(found[1]) if (found := _SPELLINGS.fullmatch(word)) else 0


def cache_mode_of(decoder: Decoder) -> CacheMode | None:
    """That of its first layer with KV. None if the model has no choice of modes."""
    modes = []
    for layer in (block.attention for block in decoder.blocks):
        if isinstance(layer, Attention | LatentAttention):
            modes.append(layer.cache)
        elif layer.kv_bytes_per_token:
            return None
    return modes[0] if modes else None


def with_cache_mode(decoder: Decoder, mode: CacheMode) -> Decoder:
    """Recurrent state, an indexer's keys and a draft model's KV stay as they are."""
    if mode != UNQUANTISED and cache_mode_of(decoder) is None:
        raise EngineError(
            f"--cache-mode {mode} is not supported for this model, whose kind of attention keeps "
            "only 16-bit KV. Drop the flag."
        )

    def changed(block: Block) -> Block:
        if not isinstance(layer := block.attention, Attention | LatentAttention):
            return block
        return replace(block, attention=replace(layer, cache=mode))

    return replace(decoder, blocks=tuple(map(changed, decoder.blocks)))


def with_smaller_caches(decoder: Decoder) -> Iterator[tuple[CacheMode, Decoder]]:
    """The modes that are worth suggesting, the most accurate first."""
    present = cache_mode_of(decoder)
    for mode in _SUGGESTED:
        if present and mode.keys + mode.values < present.keys + present.values:
            yield mode, with_cache_mode(decoder, mode)

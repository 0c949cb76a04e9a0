"""Expert deferral: a token's last choices join the output of the next mixture, not of their own.

The CPU can then run them during the attention in between. Each token defers by its own ranking,
so no result depends on what else is in a step. KTransformers' choice does depend on that.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.errors import EngineError
from engine.kernels.ops import Deferral
from engine.layers.decoder import Block, Decoder
from engine.layers.feed_forward import MixtureOfExperts
from engine.layers.sandwich import BranchedMixture


def defer_experts(decoder: Decoder, choices: int) -> Decoder:
    """The last block takes no part, since it runs only on the rows that give logits."""
    if choices and any(isinstance(block.feed_forward, BranchedMixture) for block in decoder.blocks):
        raise EngineError(
            "Gemma 4 norms the sum of each layer's experts, so none can join later. "
            "Leave out --deferred-experts."
        )
    if choices and decoder.streams > 1:
        raise EngineError(
            "This model spreads each layer's result over its streams in a way of that layer's own, "
            "so no expert can join later. Leave out --deferred-experts."
        )
    blocks = _chain(decoder.blocks[:-1], lambda layer: min(choices, layer.top_k))
    return replace(decoder, blocks=(*blocks, decoder.blocks[-1]))


def self_contained(blocks: Sequence[Block]) -> list[Block]:
    """These blocks as one device runs them: no deferred expert crosses to or from another."""
    return _chain(blocks, lambda layer: layer.deferral.choices)


def _chain(blocks: Sequence[Block], choices: Callable[[MixtureOfExperts], int]) -> list[Block]:
    last = max((index for index, block in enumerate(blocks) if block.experts), default=0)
    chained, left = list(blocks), 0
    for index, block in enumerate(blocks):
        if isinstance(layer := block.feed_forward, MixtureOfExperts):
            deferral = Deferral(choices(layer) if index < last else 0, collects=left > 0)
            chained[index] = replace(block, feed_forward=replace(layer, deferral=deferral))
            left = deferral.choices
    return chained

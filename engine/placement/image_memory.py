"""What reading an image takes, beyond the memory of text."""

from engine.layers.decoder import Decoder
from engine.layers.vision import Vision
from engine.placement.plan import Plan
from engine.placement.sizes import MIB
from engine.placement.team import Team

# Estimates: torch in a CPU worker, and the kernels and scratch of cuBLAS and attention on a card.
_TORCH_BYTES, _LIBRARY_BYTES = 256 * MIB, 192 * MIB


def image_vram(decoder: Decoder) -> int:
    """Rank 0 leaves it free, since the tower takes it from the driver and gives it back."""
    return _tower_bytes(decoder.vision, 2) + _LIBRARY_BYTES if decoder.vision else 0


def image_ram(decoder: Decoder, plan: Plan) -> int:
    """Rank 0's: recent features, those being made, and the tower's work."""
    if (vision := decoder.vision) is None:
        return 0
    size = vision.kept_bytes + vision.most_tokens * vision.token_bytes
    size += 4 * _largest_weights(vision)
    if plan.gpu:  # whose pinned RAM has a step's features
        return size
    return size + plan.step_tokens * vision.token_bytes + _tower_bytes(vision, 4) + _TORCH_BYTES


def relayed_levels(decoder: Decoder, team: Team) -> int:
    """Later ranks need the deep features only if a layer split cuts the blocks that take them."""
    deep = decoder.vision.levels - 1 if decoder.vision else 0
    return deep if team.cuts and team.cuts[0] < deep else 0


def _tower_bytes(vision: Vision, size: int) -> int:
    """With products in `size` bytes: the sums, the widest layer's values and one matrix."""
    width, inner = vision.width, vision.blocks[0].perceptron.up.weight.shape[0]
    attention = 3 * width * size + 3 * width * 4
    patch = 4 * width + max(attention, (2 * inner + width) * size)
    # The allocator's gaps are given a quarter more.
    activations = vision.most_tokens * vision.merge**2 * patch * 5 // 4
    return activations + (4 + size) * _largest_weights(vision)


def _largest_weights(vision: Vision) -> int:
    layers = (vision.merger.up, vision.merger.down, vision.blocks[0].perceptron.up)
    return max(layer.weight.shape[0] * layer.weight.shape[1] for layer in layers)

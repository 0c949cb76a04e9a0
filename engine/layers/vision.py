"""A vision tower, which turns an image into features for a grid of tokens."""

from dataclasses import dataclass

from engine.layers.base import Linear

# Unless the user says otherwise. The tower's time grows with the square of this.
MOST_IMAGE_TOKENS = 4096


@dataclass(frozen=True)
class Perceptron:
    """A layer norm, a product, GELU and another product."""

    norm: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class TowerBlock:
    norm: Linear
    qkv: Linear
    output: Linear
    perceptron: Perceptron
    # Makes one more level of features from this block's result.
    merger: Perceptron | None = None


@dataclass(frozen=True)
class Vision:
    """Level 0 of a token's features is its embedding. Level n is added after n blocks."""

    patch: int  # pixels along a side
    merge: int  # patches along a side of a token
    mean: tuple[float, ...]  # of red, green and blue, from 0 to 1
    deviation: tuple[float, ...]
    least_pixels: int
    most_pixels: int
    # Together, their kernels for each frame of a video. An image is all of those frames.
    patch_embeddings: tuple[Linear, ...]
    position_table: Linear  # a row for each point of a square grid
    heads: int
    rotary_base: float
    blocks: tuple[TowerBlock, ...]
    merger: Perceptron
    # What each rotated pair of the language model follows: 0 is time, 1 the row, 2 the column.
    axes: tuple[int, ...]

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    @property
    def most_tokens(self) -> int:
        return self.most_pixels // self.token_side**2

    @property
    def levels(self) -> int:
        return 1 + sum(block.merger is not None for block in self.blocks)

    @property
    def width(self) -> int:
        return self.position_table.weight.shape[1]

    @property
    def token_bytes(self) -> int:
        """Of a token's features."""
        return 4 * self.levels * self.merger.down.weight.shape[0]

    @property
    def kept_bytes(self) -> int:
        """The room for the features of recent images."""
        return 2 * self.most_tokens * self.token_bytes

"""A whole model: embedding, blocks and output head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from engine.kernels.ops import Buffer, ExpertWeights, Ops
from engine.layers.attention import Attention
from engine.layers.base import Norm
from engine.layers.delta_net import DeltaNet
from engine.layers.feed_forward import GatedMlp, MixtureOfExperts
from engine.layers.latent_attention import LatentAttention
from engine.layers.sharding import Share
from engine.layers.vision import Vision
from engine.weights import StoredTensor


@dataclass(frozen=True)
class Rotary:
    """Rotary positions, with any scaling already in the frequencies."""

    frequencies: tuple[float, ...]  # radians a position, for each rotated pair
    magnitude: float = 1.0
    # Where the pairs of each further table begin, if layers rotate differently.
    splits: tuple[int, ...] = ()

    @property
    def tables(self) -> list[range]:
        """The columns of each in Batch.rotation, for Heads.rotary."""
        edges = pairwise((0, *self.splits, len(self.frequencies)))
        return [range(2 * start, 2 * stop) for start, stop in edges]

    def beside(self, other: "Rotary") -> "Rotary":
        """With the other's table after its own. Both must have the same magnitude."""
        splits = *self.splits, len(self.frequencies)
        return Rotary(self.frequencies + other.frequencies, self.magnitude, splits)


@dataclass(frozen=True)
class Block:
    attention: Attention | LatentAttention | DeltaNet
    feed_forward: GatedMlp | MixtureOfExperts

    @property
    def experts(self) -> ExpertWeights | None:
        layer = self.feed_forward
        return layer.experts if isinstance(layer, MixtureOfExperts) else None

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        return self.attention.dense_tensors() + self.feed_forward.dense_tensors()

    def shard(self, share: Share) -> "Block":
        return Block(self.attention.shard(share), self.feed_forward.shard(share))


@dataclass(frozen=True)
class Head:
    norm: Norm
    weight: StoredTensor
    scale: float = 1.0
    first_token: int = 0  # the one that its first row scores
    soft_cap: float = 0.0  # if not 0, logits are squeezed to lie within it

    def shard(self, share: Share) -> "Head":
        part = share.cut(self.weight.shape[0], 32)
        return replace(self, weight=self.weight.rows(part.start, part.stop), first_token=part.start)

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        return self.norm.weight, self.weight

    def load(self, ops: Ops) -> Callable[[Buffer, Buffer], None]:
        norm = self.norm.load(ops)
        weights = [ops.matrix(self.weight)]

        def apply(hidden: Buffer, logits: Buffer) -> None:
            ops.linear(norm(hidden), weights, logits, scale=self.scale)
            if self.soft_cap:
                ops.soft_cap(logits, self.soft_cap)

        return apply


@dataclass(frozen=True)
class Decoder:
    embedding: StoredTensor  # looked up on the host, whatever the placement
    rotary: Rotary
    blocks: tuple[Block, ...]
    head: Head
    max_context: int
    embedding_scale: float = 1.0
    vision: Vision | None = None

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state."""
        return sum(block.attention.state_bytes for block in self.blocks)

    @property
    def vocabulary_size(self) -> int:
        return self.head.weight.shape[0]

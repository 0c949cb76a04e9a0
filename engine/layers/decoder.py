"""A whole model: embedding, blocks and output head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from engine.kernels.ops import Buffer, ExpertWeights, Operand, Ops
from engine.layers.attention import Attention
from engine.layers.base import Connection, Norm
from engine.layers.compressed_attention import CompressedAttention
from engine.layers.delta_net import DeltaNet
from engine.layers.feed_forward import GatedMlp, MixtureOfExperts
from engine.layers.indexer import NO_INDEXER, Indexer, SharedSelection
from engine.layers.latent_attention import LatentAttention
from engine.layers.ngrams import NgramEmbedding
from engine.layers.predictor import Predictor
from engine.layers.sharding import NOTHING, Share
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
    attention: Attention | LatentAttention | CompressedAttention | DeltaNet
    feed_forward: GatedMlp | MixtureOfExperts
    connections: tuple[Connection, ...] = ()  # for each of the two, in all of a stage or in none
    ngrams: NgramEmbedding | None = None  # added to the residual first
    # Makes it a prediction head, which can only be the last block and is no part of a step.
    predictor: Predictor | None = None

    @property
    def experts(self) -> ExpertWeights | None:
        layer = self.feed_forward
        return layer.experts if isinstance(layer, MixtureOfExperts) else None

    @property
    def state_bytes(self) -> int:
        return self.attention.state_bytes + (self.ngrams.state_bytes if self.ngrams else 0)

    @property
    def indexer(self) -> Indexer | SharedSelection:
        return NO_INDEXER if isinstance(self.attention, DeltaNet) else self.attention.indexer

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        layers = self.attention.dense_tensors() + self.feed_forward.dense_tensors()
        return layers + self.residual_tensors()

    def residual_tensors(self) -> tuple[StoredTensor, ...]:
        """Every rank has all of these."""
        parts = *self.connections, self.ngrams, self.predictor
        return tuple(tensor for part in parts if part for tensor in part.dense_tensors())

    def shard(self, share: Share) -> "Block":
        layers = self.attention.shard(share), self.feed_forward.shard(share)
        return (
            Block(*layers)
            if share == NOTHING
            else replace(self, attention=layers[0], feed_forward=layers[1])
        )


@dataclass(frozen=True)
class Head:
    norm: Norm
    weight: StoredTensor
    scale: float = 1.0
    first_token: int = 0  # the one that its first row scores
    connection: Connection | None = None
    soft_cap: float = 0.0  # if not 0, logits are squeezed to lie within it

    @property
    def tokens(self) -> slice:
        return slice(self.first_token, self.first_token + self.weight.shape[0])

    def shard(self, share: Share) -> "Head":
        part = share.cut(self.weight.shape[0], max(32, self.weight.format.band_rows))
        return replace(self, weight=self.weight.rows(part.start, part.stop), first_token=part.start)

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        connection = self.connection.dense_tensors() if self.connection else ()
        return self.norm.weight, self.weight, *connection

    def load(self, ops: Ops) -> Callable[[Operand, Buffer], None]:
        """Return what writes the logits for rows that are normed already."""
        weights = [ops.matrix(self.weight)]

        def apply(normed: Operand, logits: Buffer) -> None:
            ops.linear(normed, weights, logits, scale=self.scale)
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
    streams: int = 1  # of the residual. Each starts as the embedding.
    prediction_head: Block | None = None  # the checkpoint's. To be used, it must join the blocks.
    draft: "Decoder | None" = None  # a small model that guesses this one's tokens

    @property
    def hidden_size(self) -> int:
        return self.embedding.shape[1]

    @property
    def residual_size(self) -> int:
        """Of the rows that pass from block to block."""
        return self.streams * self.hidden_size

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state."""
        return sum(block.state_bytes for block in self.blocks)

    @property
    def predictor(self) -> Predictor | None:
        """If its last block is a prediction head."""
        return self.blocks[-1].predictor if self.blocks else None

    @property
    def selected_groups(self) -> int:
        """The width of Batch.selected. All of a model's indexers keep as many."""
        return max((block.indexer.kept for block in self.blocks), default=0)

    @property
    def entry_blocks(self) -> list[int]:
        """Where a device can take over. A selection stays on the device that made it."""
        entries, shares = [], False
        for index in reversed(range(len(self.blocks))):
            if (indexer := self.blocks[index].indexer).kept:
                shares = isinstance(indexer, SharedSelection)
            if index == 0 or not shares:
                entries.append(index)
        return entries[::-1]

    @property
    def vocabulary_size(self) -> int:
        return self.head.weight.shape[0]

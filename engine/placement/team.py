"""How a model is divided among ranks. Each rank is a worker process with one device."""

from dataclasses import dataclass, replace

from engine.kernels.ops import ExpertShare
from engine.layers.decoder import Decoder
from engine.layers.sharding import NOTHING, WHOLE, Share
from engine.placement.plan import GpuPlan, Plan


@dataclass(frozen=True)
class Team:
    """All ranks are GPUs, or all are CPUs. Their plans agree on the context and the step's limits.

    A plan's block numbers count within its rank's `part`.
    """

    plans: tuple[Plan, ...]
    # Tensor parallelism: each rank's weight. All plans then have the same `first_block`.
    shares: tuple[float, ...] = ()
    # Or a layer split: the block at which each rank after the first takes over.
    cuts: tuple[int, ...] = ()

    @property
    def ranks(self) -> int:
        return len(self.plans)

    @property
    def shares_a_card(self) -> bool:
        cards = [(plan.gpu.uuid, plan.gpu.index) for plan in self.plans if plan.gpu]
        return len(set(cards)) < len(cards)

    @property
    def mixes_cards(self) -> bool:
        """Whether cards that round differently work on the same layers."""
        kinds = {plan.gpu.capability for plan in self.plans if plan.gpu}
        return bool(self.shares) and len(kinds) > 1

    def part(self, decoder: Decoder, rank: int) -> Decoder:
        if self.shares:
            gpu = self.plans[rank].gpu
            return tensor_part(decoder, Share(self.shares, rank), gpu.first_block if gpu else 0)
        return layer_part(decoder, self.cuts, rank)

    def expert_shares(self, rank: int, part: Decoder) -> list[ExpertShare]:
        """Which experts of each block of its `part` a rank answers for."""
        counts = [block.experts.count if block.experts else 0 for block in part.blocks]
        gpu = self.plans[rank].gpu
        if gpu is None:
            share = Share(self.shares, rank) if self.shares else WHOLE
            return [ExpertShare(share.cut(count)) for count in counts]
        group = [plan.gpu for plan in self.plans if plan.gpu] if self.shares else [gpu]
        member = rank if self.shares else 0
        resident = list(zip(*(each.resident_experts for each in group), strict=True))
        blocks = list(zip(counts, resident, strict=True))[gpu.first_block :]
        caches = any(sum(held) < count for count, held in blocks)
        leading = [ExpertShare(range(count)) for count in counts[: gpu.first_block]]
        shares = [_gpu_share(gpu, member, count, held, caches) for count, held in blocks]
        pinned = gpu.pinned_bytes / max(1, bytes_on_host(part, leading + shares))
        # The same part of every layer, so that the link has work in all of them.
        return leading + [
            replace(each, pinned=int(min(pinned, 1) * len(each.on_host))) for each in shares
        ]


def bytes_on_host(part: Decoder, shares: list[ExpertShare]) -> int:
    pairs = zip(part.blocks, shares, strict=True)
    return sum(len(share.on_host) * each.bytes_each for b, share in pairs if (each := b.experts))


def _gpu_share(
    gpu: GpuPlan, member: int, count: int, resident: tuple[int, ...], caches: bool
) -> ExpertShare:
    """Cards that work together divide the rest evenly, so that their links share the misses."""
    rest = Share((1.0,) * len(resident), member).cut(count - sum(resident))
    start, held = sum(resident[:member]) + rest.start, resident[member]
    own = range(start, start + held + len(rest))
    if not caches:
        return ExpertShare(own)
    # One is always left to the cache, so that all of a card's layers work alike.
    locked = min(held, len(own) - 1) if gpu.locks_experts and own else 0
    return ExpertShare(own[:locked], own[locked:], held - locked, borrows=gpu.borrows_slots)


def tensor_part(decoder: Decoder, share: Share, first_block: int = 0) -> Decoder:
    """Blocks before `first_block` run whole on rank 0's CPU."""
    leading = NOTHING if share.rank else WHOLE
    blocks = (
        block.shard(share if index >= first_block else leading)
        for index, block in enumerate(decoder.blocks)
    )
    return replace(decoder, blocks=tuple(blocks), head=decoder.head.shard(share))


def layer_part(decoder: Decoder, cuts: tuple[int, ...], rank: int) -> Decoder:
    """The last rank has the head."""
    edges = (0, *cuts, len(decoder.blocks))
    head = decoder.head.shard(WHOLE if rank == len(cuts) else NOTHING)
    return replace(decoder, blocks=decoder.blocks[edges[rank] : edges[rank + 1]], head=head)

"""A team on its cards, and the memory that it takes there."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from engine.layers.decoder import Block, Decoder
from engine.layers.feed_forward import MixtureOfExperts
from engine.placement.card_choice import Cards
from engine.placement.draft_memory import draft_footprint, draft_transient_bytes
from engine.placement.footprint import (
    Footprint,
    all_expert_bytes,
    converted_expert_bytes,
    shared_bytes,
    vram_footprint,
    worker_footprint,
)
from engine.placement.image_memory import image_ram, image_vram
from engine.placement.plan import GpuPlan, Plan
from engine.placement.request import LAYER, TENSOR
from engine.placement.team import Team
from engine.placement.working_memory import working_memory


@dataclass(frozen=True)
class Layout:
    decoder: Decoder
    team: Team
    cards: Cards  # each rank's, or none
    parts: tuple[Decoder, ...]  # each rank's, were no block left to the CPU

    @staticmethod
    def of(decoder: Decoder, team: Team, cards: Cards = ()) -> "Layout":
        """Given cards, every block of a team planned for the CPU goes to them, but no expert."""
        parts = tuple(team.part(decoder, rank) for rank in range(team.ranks))
        layout = Layout(decoder, team, cards, parts)
        if not cards:
            return layout
        return layout.with_plans(
            replace(
                plan,
                gpu=GpuPlan(
                    0,
                    0,
                    (0,) * len(part.blocks),
                    chosen.card.uuid,
                    capability=chosen.card.capability,
                ),
            )
            for plan, part, chosen in zip(team.plans, parts, cards, strict=True)
        )

    def with_plans(self, plans: Iterable[Plan]) -> "Layout":
        return replace(self, team=replace(self.team, plans=tuple(plans)))

    def with_all(self, **changes: Any) -> "Layout":
        """Change every rank's plan."""
        return self.with_plans(replace(plan, **changes) for plan in self.team.plans)

    def with_gpus(self, ranks: Iterable[int], **changes: Any) -> "Layout":
        plans = list(self.team.plans)
        for rank in ranks:
            plans[rank] = replace(plans[rank], gpu=replace(self.gpu(rank), **changes))
        return self.with_plans(plans)

    @property
    def ranks(self) -> range:
        return range(self.team.ranks)

    @property
    def groups(self) -> list[range]:
        """The ranks that work on the same blocks at the same time."""
        return [self.ranks] if self.team.shares else [range(r, r + 1) for r in self.ranks]

    @property
    def split(self) -> str | None:
        return TENSOR if self.team.shares else LAYER if self.team.cuts else None

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(each.device for each in self.cards) or ("cpu",) * self.team.ranks

    @property
    def cpu_threads(self) -> int:
        """How many compute at the same time."""
        counts = [plan.threads.count for plan in self.team.plans]
        return sum(counts) if self.team.shares else counts[0]

    def gpu(self, rank: int) -> GpuPlan:
        gpu = self.team.plans[rank].gpu
        assert gpu is not None
        return gpu

    def on_gpu(self, rank: int) -> tuple[Block, ...]:
        return self.parts[rank].blocks[self.gpu(rank).first_block :]

    def on_cpu(self, rank: int) -> tuple[Block, ...]:
        if not self.cards:
            return self.parts[rank].blocks
        if self.team.shares:
            return () if rank else self.decoder.blocks[: self.gpu(rank).first_block]
        return self.parts[rank].blocks[: self.gpu(rank).first_block]

    def vram(self, rank: int) -> Footprint:
        plan, summing = self.team.plans[rank], len(self.team.shares) or 1
        text = vram_footprint(self.parts[rank], plan, self.cards[rank].card, summing)
        if rank:
            return text
        images = Footprint(overhead=image_vram(self.decoder))
        return text + images + draft_footprint(self.decoder, plan)

    def transient_bytes(self, rank: int) -> int:
        part, plan, summing = self.parts[rank], self.team.plans[rank], len(self.team.shares) or 1
        caches = self.gpu(rank).caches
        own = working_memory(part, self.on_gpu(rank), plan, summing, caches).transient
        return own if rank else own + draft_transient_bytes(self.decoder, plan)

    def room(self, rank: int) -> int:
        return self.cards[rank].budget - self.vram(rank).total

    def worker(self, rank: int) -> Footprint:
        plan = self.team.plans[rank]
        text = worker_footprint(self.parts[rank], self.on_cpu(rank), plan)
        if rank:
            return text
        draft = Footprint() if plan.gpu else draft_footprint(self.decoder, plan)
        return text + draft + Footprint(workspace=image_ram(self.decoder, plan))

    @property
    def vram_budget(self) -> int:
        """Windows commits as much RAM to back it, in case it has to evict it."""
        return sum(each.budget for each in self.cards)

    @property
    def shared_bytes(self) -> int:
        return shared_bytes(self.decoder, self.team, self.parts)

    @property
    def pinned_bytes(self) -> int:
        return sum(plan.gpu.pinned_bytes for plan in self.team.plans if plan.gpu)

    @property
    def paged_share(self) -> float | None:
        return self.team.plans[0].paged_share

    @cached_property
    def paged_bytes(self) -> int:
        """Of the experts that are neither pinned nor in VRAM for good."""
        fixed = 0
        for rank in self.ranks if self.cards else ():
            part = self.parts[rank]
            pairs = list(zip(part.blocks, self.team.expert_shares(rank, part), strict=True))
            fixed += sum(
                (len(share.held) + share.pinned) * block.experts.bytes_each
                for block, share in pairs[self.gpu(rank).first_block :]
                if block.experts
            )
        return all_expert_bytes(self.decoder.blocks) - fixed

    @cached_property
    def ram(self) -> Footprint:
        """Of all ranks together."""
        share = self.paged_share
        experts = self._whole_experts() if share is None else self._paged_experts(share)
        return sum(map(self.worker, self.ranks), experts + Footprint(workspace=self.shared_bytes))

    def _paged_experts(self, share: float) -> Footprint:
        """No file backs them. The CPU also has copies of the cards' routers, to run them early."""
        blocks = (block for rank in self.ranks if self.cards for block in self.on_gpu(rank))
        layers = (block.feed_forward for block in blocks)
        routers = sum(each.router.nbytes for each in layers if isinstance(each, MixtureOfExperts))
        kept = self.pinned_bytes + int(share * self.paged_bytes)
        return Footprint(dense=routers, experts=kept, converted=kept)

    def _whole_experts(self) -> Footprint:
        """An expert is in RAM once, if no card holds it or it is pinned."""
        blocks, experts, converted = self.decoder.blocks, 0, 0
        for group in self.groups if self.cards else ():
            held = [self.gpu(rank).resident_experts for rank in group]
            in_vram = sum(self.vram(rank).experts for rank in group)
            pinned = sum(self.gpu(rank).pinned_bytes for rank in group)
            experts -= min(in_vram, all_expert_bytes(self.on_gpu(group[0])) - pinned)
            part = self.parts[group[0]].blocks
            gpu = self.gpu(group[0])
            if gpu.locks_experts or not gpu.caches:
                converted -= sum(converted_expert_bytes(part, counts) for counts in held)
        counts = (block.experts.count if block.experts else 0 for block in blocks)
        converted += converted_expert_bytes(blocks, counts)
        experts = max(experts + all_expert_bytes(blocks), converted)
        return Footprint(experts=experts, converted=converted)

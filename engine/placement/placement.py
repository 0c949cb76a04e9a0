"""The planner's result, and the short table that shows it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from engine.kernels.cache_mode import UNQUANTISED
from engine.layers.cache_modes import cache_mode_of
from engine.placement.decode_time import ASSUMED_DISK_SPEED, bytes_on_disk, decode_seconds
from engine.placement.footprint import Footprint
from engine.placement.layout import Layout
from engine.placement.machine import Memory
from engine.placement.plan import Plan
from engine.placement.sizes import show_size
from engine.placement.team import Team


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    seconds: float  # to decode a token, predicted


@dataclass(frozen=True)
class Placement:
    layout: Layout
    memory: Memory
    notes: tuple[str, ...] = ()
    candidates: tuple[Candidate, ...] = ()  # every way to use cards that was weighed

    @property
    def team(self) -> Team:
        return self.layout.team

    @property
    def plan(self) -> Plan:
        """Rank 0's. Its context and step limits hold for all ranks."""
        return self.team.plans[0]

    @property
    def devices(self) -> tuple[str, ...]:
        """Each rank's device, as the user names it."""
        return self.layout.devices

    @property
    def ram(self) -> Footprint:
        """Of all ranks together."""
        return self.layout.ram

    @property
    def vram(self) -> tuple[Footprint, ...]:
        return tuple(map(self.layout.vram, range(len(self.layout.cards))))

    def table(self) -> str:
        rows = [["", "blocks", "dense", "KV", "experts", "working", "total"], *self._rows()]
        remarks = (*self._split(), self._summary(), *self._experts_in_ram(), *self._disk_speed())
        return "\n".join([*_aligned(rows), *remarks, *(f"Note: {note}" for note in self.notes)])

    def predictions(self) -> str:
        return "\n".join(
            _aligned(
                [
                    ",".join(each.layout.devices),
                    f"{each.layout.split} split" if each.layout.split else "",
                    f"context {each.layout.team.plans[0].context:,}",
                    f"{1 / each.seconds:.1f} tokens/s",
                    "chosen" if each.layout is self.layout else "",
                ]
                for each in self.candidates
            )
        )

    def _rows(self) -> Iterator[list[str]]:
        yield from self._memory_rows()
        if on_disk := bytes_on_disk(self.layout):
            yield _row("disk", 0, Footprint(experts=on_disk))

    def _memory_rows(self) -> Iterator[list[str]]:
        layout, available = self.layout, self.memory.available
        for rank, chosen in enumerate(layout.cards):
            yield _row(chosen.device, len(layout.on_gpu(rank)), layout.vram(rank), chosen.budget)
        if layout.cards or self.team.ranks == 1:
            blocks = sum(len(layout.on_cpu(rank)) for rank in layout.ranks)
            yield _row("cpu", blocks, self.ram, available)
            return
        kept = 1 if layout.paged_share is None else layout.paged_share
        for rank, part in enumerate(layout.parts):
            experts = sum(
                len(share.held) * each.bytes_each
                for block, share in zip(
                    part.blocks, self.team.expert_shares(rank, part), strict=True
                )
                if (each := block.experts)
            )
            used = replace(layout.worker(rank), experts=int(experts * kept))
            yield _row(f"cpu, rank {rank}", len(part.blocks), used)
        yield _row("all", len(layout.decoder.blocks), self.ram, available)

    def _split(self) -> Iterator[str]:
        team, parts = self.team, self.layout.parts
        if team.shares:
            shares = " + ".join(f"{share / sum(team.shares):.0%}" for share in team.shares)
            heads = " + ".join(str(part.blocks[-1].attention.heads) for part in parts)
            yield f"Tensor split: {shares}, with {heads} attention heads"
        elif team.cuts:
            yield f"Layer split: {' + '.join(str(len(part.blocks)) for part in parts)} blocks"

    def _summary(self) -> str:
        layout, threads = self.layout, self.layout.cpu_threads
        summary = f"Context {self.plan.context:,} of {layout.decoder.max_context:,} tokens, "
        if self.plan.kv_tokens:
            summary += f"{self.plan.kv_tokens:,} for all requests, "
        if (mode := cache_mode_of(layout.decoder)) not in (None, UNQUANTISED):
            summary += f"cache mode {mode}, "
        summary += f"{threads} thread{'s' * (threads != 1)}"
        if not layout.cards:
            return summary
        summary += ", " + " + ".join({each.index: each.card.name for each in layout.cards}.values())
        if experts := sum(block.experts.count for block in layout.decoder.blocks if block.experts):
            held = sum(sum(layout.gpu(rank).resident_experts) for rank in layout.ranks)
            caches = any(layout.gpu(rank).caches for rank in layout.ranks)
            summary += (
                f" {'caching at least' if caches else 'with'} {held:,} of {experts:,} experts"
            )
        return summary

    def _experts_in_ram(self) -> Iterator[str]:
        ram, pinned = self.ram, self.layout.pinned_bytes
        if pinned or ram.converted:
            private, paged = max(pinned, ram.converted), self.layout.paged_share is not None
            sizes = {
                "pinned for the GPU": pinned,
                "as a cache of the disk" if paged else "converted while loading": private - pinned,
                "mapped from the files": ram.experts - private,
            }
            parts = (f"{show_size(size)} {kind}" for kind, size in sizes.items() if size >= 1024)
            yield f"Experts in RAM: {', '.join(parts)}"

    def _disk_speed(self) -> Iterator[str]:
        if not (on_disk := bytes_on_disk(self.layout)):
            return
        speed = self.memory.disk_speed or ASSUMED_DISK_SPEED
        basis = "" if self.memory.disk_speed else "an assumed "
        yield (
            f"The rest are read from disk, at {basis}{speed / 1e9:.2g} GB/s. Expect about "
            f"{1 / decode_seconds(self.layout, self.memory):.1f} tokens/s, and at least "
            f"{on_disk / speed:.1f} s for each {self.plan.step_tokens:,} tokens of a prompt"
        )


def _row(device: str, blocks: int, used: Footprint, limit: int | None = None) -> list[str]:
    parts = (used.dense, used.kv, used.experts, used.workspace + used.overhead)
    sizes = (show_size(part) if part else "-" for part in parts)
    total = show_size(used.total) + ("" if limit is None else f" of {show_size(limit)}")
    return [device, str(blocks or "-"), *sizes, total]


def _aligned(cells: Iterable[list[str]]) -> list[str]:
    rows = list(cells)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

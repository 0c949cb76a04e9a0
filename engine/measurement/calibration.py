"""This machine's bandwidths and hand-off times: measured once, and then kept."""

from collections.abc import Callable
from dataclasses import replace

from engine.errors import EngineError
from engine.measurement import speeds, store
from engine.measurement.jobs import Job, Progress, run_jobs
from engine.measurement.speeds import RAM_TEST_BYTES, VRAM_TEST_BYTES, WAIT_METHODS, Figures
from engine.placement.card_choice import ChosenCard
from engine.placement.footprint import cuda_context_bytes
from engine.placement.layout import Layout
from engine.placement.machine import Machine
from engine.placement.plan import Speeds, ThreadPlan
from engine.placement.team import Team

# Enough to import torch from a cold disk and compile a few small kernels.
PATIENCE_SECONDS = 180.0


class Calibration:
    """What cannot be measured has no figures."""

    def __init__(self, machine: Machine, on_status: Progress) -> None:
        self._machine, self._on_status = machine, on_status
        self._known: dict[str, Figures] = {}  # also those that are not kept

    def ram(self, threads: ThreadPlan) -> Figures:
        memory = self._machine.memory
        size = speeds.size_within(RAM_TEST_BYTES, memory.available)
        key = f"{round(memory.total / 2**30)} GiB of RAM, {threads.count} threads"
        job, keep = speeds.ram_job(threads, size), size == RAM_TEST_BYTES
        return self._look_up("RAM", key, job, keep, lambda figures: "ram" in figures)

    def card(self, chosen: ChosenCard, threads: ThreadPlan) -> Figures:
        card, driver = chosen.card, self._machine.gpus.driver
        size = speeds.size_within(VRAM_TEST_BYTES, chosen.budget - cuda_context_bytes(card, 0))
        key = f"{card.uuid}, driver {driver.version if driver else ''}"
        job, keep = speeds.card_job(card.uuid, threads, size), size == VRAM_TEST_BYTES
        return self._look_up(
            chosen.device, key, job, keep, lambda found: "vram" in found and hand_offs(found)
        )

    def of_rank(self, layout: Layout, rank: int) -> Figures:
        threads = layout.team.plans[rank].threads
        return self.ram(threads) | (self.card(layout.cards[rank], threads) if layout.cards else {})

    def calibrated(self, layout: Layout) -> Team:
        """The layout's team. A lone card that caches experts gets the speeds to start from."""
        plan = layout.team.plans[0]
        if layout.team.ranks > 1 or not (plan.gpu and plan.gpu.caches):
            return layout.team
        found = self.of_rank(layout, 0)
        known = Speeds(found.get("ram"), found.get("to_gpu"), tuple(hand_offs(found).items()))
        return replace(layout.team, plans=(replace(plan, gpu=replace(plan.gpu, speeds=known)),))

    def _look_up(
        self, name: str, key: str, job: Job, keep: bool, complete: Callable[[Figures], object]
    ) -> Figures:
        if key not in self._known:
            kept = store.recall().get(key, {})
            self._known[key] = kept if complete(kept) else self._measure(name, key, job, keep)
        return self._known[key]

    def _measure(self, name: str, key: str, job: Job, keep: bool) -> Figures:
        """A test cut down for lack of memory may have fitted a cache, so it is not kept."""
        self._on_status(f"Measuring the speed of {name}.")
        try:
            figures: Figures = run_jobs([job], lambda stage: None, PATIENCE_SECONDS)[0]
        except EngineError as error:
            self._on_status(f"The speed of {name} is assumed, since measuring it failed. {error}")
            return {}
        if keep:
            store.remember(key, figures)
        return figures


def hand_offs(figures: Figures) -> Figures:
    return {name: figures[name] for name in WAIT_METHODS if name in figures}

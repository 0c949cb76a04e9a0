"""Fit a model to given devices and a given split: its context, and what goes where."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NoReturn

from engine.errors import EngineError
from engine.kernels.cache_mode import CacheMode
from engine.kernels.ops import PAGE_TOKENS
from engine.layers.cache_modes import with_smaller_caches
from engine.layers.decoder import Decoder
from engine.placement.card_choice import Cards
from engine.placement.decode_time import decode_seconds
from engine.placement.footprint import Footprint, all_expert_bytes
from engine.placement.gpu_share import fill_cards
from engine.placement.layout import Layout
from engine.placement.machine import Machine
from engine.placement.obstacles import raise_commit_limit
from engine.placement.paging import is_requantised, least_cache, page_experts, spare_bytes
from engine.placement.pinning import pin_experts, unlock_experts
from engine.placement.plan import Plan
from engine.placement.request import LAYER, MAX_DRAFT_TOKENS, Request
from engine.placement.sizes import GIB, show_size
from engine.placement.splits import cut_options, share_options
from engine.placement.team import Team
from engine.placement.threads import divide_threads, plan_threads
from engine.placement.windows import sequence_pages, window_page_bytes, window_pages

# Automatic contexts: the first whose KV leaves the weights their room, else the last.
USUAL_CONTEXTS = (32768, 16384, 8192, 4096)
# These are tried only where the alternative is not to run at all.
LAST_RESORT_CONTEXTS = (2048, 1024, 512)
# For running sequences' recurrent state or windows, unless the user says how many may run.
STATE_BYTES = 640 << 20
# Where not all experts fit, an automatic context may take this share of their room.
KV_SHARE = 1 / 4
# Sliding layers' KV is parked in RAM only if the card then needs at most this share of it.
PARKING_SHARE = 3 / 4
STEP_TOKENS = 512
# A copy in large pages cannot be paged out, so it must leave the larger of these free.
SPARE_SHARE, SPARE_BYTES = 1 / 4, 2 * GIB
# A plainer division is kept unless another is predicted to be this much faster.
PLAIN_MARGIN = 1.01


@dataclass(frozen=True)
class Fitting:
    decoder: Decoder
    request: Request
    machine: Machine
    cards: Cards
    split: str
    _arranged: dict[int, Layout] = field(default_factory=dict)

    @property
    def ranks(self) -> int:
        return len(self.cards) or self.request.ranks or 1

    def fit(self) -> Layout | None:
        layout = next(filter(self._fits_unpaged, self._options()), None)
        if layout is None:
            return next(filter(None, map(self._paged, self._options())), None)
        whole = pin_experts(unlock_experts(layout, self.machine), self.machine)
        # With no room even for the least cache, the system pages the files' mappings.
        if whole.ram.total > self.machine.memory.available and (paged := self._paged(layout)):
            return paged
        return whole.with_all(copy_to_large_pages=self._has_room_to_copy(whole))

    @property
    def reaches_cards(self) -> bool:
        """Whether each card takes a block at the shortest context that `fit` tries."""
        return bool(self._arrange(self._shortest_context).cards)

    def refuse(self) -> NoReturn:
        context = self._shortest_context
        shortage = self._shortage(self._arrange(context))
        assert shortage is not None
        problem, remedy = shortage
        shorter = range(PAGE_TOKENS, context, PAGE_TOKENS)
        fitting = bisect_left(shorter, True, key=lambda each: not self._fits(self._arrange(each)))
        if mode := self._smaller_cache(context, lambda other, layout: other._fits(layout)):
            remedy = f"keep that context with --cache-mode {mode}, or {remedy}"
        if fitting:
            flag = "--kv-tokens" if self.request.kv_tokens else "--context"
            raise EngineError(f"{problem} {flag} {shorter[fitting - 1]} would fit; or {remedy}.")
        raise EngineError(f"{problem} No context is short enough: {remedy}.")

    def cache_mode_for_cards(self, context: int) -> CacheMode | None:
        """One with which no block would be left to the CPU."""
        return self._smaller_cache(
            context, lambda _, layout: not any(map(layout.on_cpu, layout.ranks))
        )

    def _smaller_cache(
        self, context: int, suffices: Callable[["Fitting", Layout], bool]
    ) -> CacheMode | None:
        for mode, decoder in with_smaller_caches(self.decoder):
            other = replace(self, decoder=decoder, _arranged={})
            if suffices(other, other._arrange(context)):
                return mode
        return None

    def vram_shortage(self, context: int) -> str:
        least = self._on_cards(context)[0]
        for rank, part in enumerate(least.parts):
            least = least.with_gpus([rank], first_block=part.entry_blocks[-1])
        rank = min(least.ranks, key=least.room)
        chosen = self.cards[rank]
        what = "the head" if self.ranks == 1 else "its part of the head"
        sharing = " for each of its ranks" * (least.devices.count(chosen.device) > 1)
        return (
            f"Too little VRAM on {chosen.device}: the CUDA context, {what} and one block need "
            f"{show_size(least.vram(rank).total)}, but the budget is "
            f"{show_size(chosen.budget)}{sharing}."
        )

    @property
    def _shortest_context(self) -> int:
        return self.request.tokens or min(LAST_RESORT_CONTEXTS[-1], self.decoder.max_context)

    def _plan(self, context: int, step_tokens: int = STEP_TOKENS) -> Plan:
        """A context here is that of all sequences together. One alone may be held to less."""
        request = self.request
        longest = min(context, request.context or self.decoder.max_context)
        threads = plan_threads(self.machine.cpu, request.threads, request.thread_pools)
        plan = Plan(longest, threads, kv_tokens=context if context > longest else 0)
        running = request.max_running or _default_running(2 * self.decoder.state_bytes, plan)
        return replace(
            plan,
            step_tokens=min(
                step_tokens, request.step_tokens or step_tokens, plan.kv_pages * PAGE_TOKENS
            ),
            step_sequences=running,
            step_outputs=max(plan.step_outputs, running),
            draft_tokens=MAX_DRAFT_TOKENS if request.draft_tokens is None else request.draft_tokens,
        )

    def _on_cpu(self, context: int) -> Layout:
        plan, ranks = self._plan(context, self.request.step_tokens or STEP_TOKENS), self.ranks
        if ranks == 1 or self.split == LAYER:
            entries = self.decoder.entry_blocks
            cuts = tuple(entries[len(entries) * rank // ranks] for rank in range(1, ranks))
            return Layout.of(self.decoder, Team((plan,) * ranks, cuts=cuts))
        threads = divide_threads(
            self.machine.cpu, self.request.threads, ranks, self.request.thread_pools
        )
        plans = tuple(replace(plan, threads=each) for each in threads)
        return Layout.of(self.decoder, Team(plans, tuple(each.count for each in threads)))

    def _on_cards(self, context: int) -> list[Layout]:
        """With every block and no expert on the cards, whether or not they fit."""
        plan = self._plan(context)
        layouts = self._divided(plan)
        if not window_page_bytes(self.decoder.blocks):
            return layouts
        # Where all fits, there is nothing to make room for.
        if sum(map(layouts[0].room, layouts[0].ranks)) >= all_expert_bytes(self.decoder.blocks):
            return layouts
        parking = self._parking(plan)
        gains = window_pages(self.decoder.blocks, parking) <= PARKING_SHARE * plan.kv_pages
        return self._divided(parking) if gains else layouts

    def _parking(self, plan: Plan) -> Plan:
        blocks = self.decoder.blocks
        each = sequence_pages(blocks) * window_page_bytes(blocks)
        running = self.request.max_running or _default_running(each, plan)
        return replace(plan, parks_windows=True, step_sequences=running)

    def _divided(self, plan: Plan) -> list[Layout]:
        decoder, cards = self.decoder, self.cards
        if self.ranks == 1:
            teams = [Team((plan,))]
        elif self.split == LAYER:
            plans = (plan,) * self.ranks
            teams = [Team(plans, cuts=cuts) for cuts in cut_options(decoder, plan, cards)]
        else:
            request = self.request
            threads = divide_threads(
                self.machine.cpu, request.threads, self.ranks, request.thread_pools
            )
            plans = tuple(replace(plan, threads=each) for each in threads)
            teams = [Team(plans, shares) for shares in share_options(decoder, plan, cards)]
        return [Layout.of(decoder, team, cards) for team in teams]

    def _arrange(self, context: int) -> Layout:
        if context not in self._arranged:
            self._arranged[context] = self._fastest_on_cards(context) or self._on_cpu(context)
        return self._arranged[context]

    def _fastest_on_cards(self, context: int) -> Layout | None:
        bare = self._on_cards(context) if self.cards else ()
        limit = self.machine.memory.pin_limit
        filled = filter(None, (fill_cards(each, self.request, limit) for each in bare))
        timed = [(decode_seconds(each, self.machine.memory), each) for each in filled]
        least = min((seconds for seconds, _ in timed), default=0)
        return next((each for seconds, each in timed if seconds <= least * PLAIN_MARGIN), None)

    def _options(self) -> Iterator[Layout]:
        tokens = self.request.tokens
        return map(self._arrange, [tokens] if tokens else self._automatic_contexts())

    def _automatic_contexts(self) -> Iterator[int]:
        """In order of preference."""
        limit = self.decoder.max_context
        *usual, least = (min(context, limit) for context in USUAL_CONTEXTS)
        yield from (context for context in usual if not self._crowds_out_weights(context, least))
        yield least
        yield from (context for context in LAST_RESORT_CONTEXTS if context < limit)

    def _crowds_out_weights(self, context: int, least: int) -> bool:
        if not self._arrange(least).cards:
            return self._kv_crowds(self._on_cpu(context).ram, self.machine.memory.available)
        whole = self._on_cards(context)[0]
        used = sum(map(whole.vram, whole.ranks), Footprint())
        if self._kv_crowds(used, sum(each.budget for each in self.cards)):
            return True
        # There is room in all, but it may be on the wrong card.
        layout = self._arrange(context)
        if layout.ram.kv and self._kv_crowds(layout.ram, self.machine.memory.available):
            return True
        return not layout.cards or any(map(layout.on_cpu, layout.ranks))

    def _kv_crowds(self, used: Footprint, limit: int) -> bool:
        room = limit - used.essential + used.kv
        return used.kv > max(room - all_expert_bytes(self.decoder.blocks), room * KV_SHARE)

    def _has_room_to_copy(self, layout: Layout) -> bool:
        memory, ram = self.machine.memory, layout.ram
        # Experts that start in a cache are copied too.
        caches = any(plan.gpu and plan.gpu.caches for plan in layout.team.plans)
        total = ram.essential + all_expert_bytes(self.decoder.blocks) if caches else ram.total
        demands = [(total, memory.available)]
        if memory.commit_available is not None:
            demands.append((total + layout.vram_budget, memory.commit_available))
        return ram.dense + ram.experts > 0 and all(
            need + max(limit * SPARE_SHARE, SPARE_BYTES) <= limit for need, limit in demands
        )

    def _fits(self, layout: Layout) -> bool:
        return self._fits_unpaged(layout) or self._paged(layout) is not None

    def _fits_unpaged(self, layout: Layout) -> bool:
        return self._shortage(layout) is None

    def _paged(self, layout: Layout) -> Layout | None:
        if self._lacks_cards(layout) or is_requantised(self.decoder):
            return None
        return page_experts(layout, self.request, self.machine)

    def _lacks_cards(self, layout: Layout) -> bool:
        return not layout.cards and (len(self.cards) > 1 or self.request.requires_gpu)

    def _shortage(self, layout: Layout) -> tuple[str, str] | None:
        """What the machine lacks for the layout, and a remedy other than a shorter context."""
        memory, ram, context = self.machine.memory, layout.ram, layout.team.plans[0].all_tokens
        if self._lacks_cards(layout):
            other_way = "use fewer ranks" if len(self.cards) > 1 else "pass --devices cpu"
            return self.vram_shortage(context), f"give it more VRAM, or {other_way}"
        if ram.essential > memory.available:
            return (
                f"Too little RAM: the dense weights ({show_size(ram.dense)}), KV for "
                f"{context:,} tokens ({show_size(ram.kv)}) and working memory need "
                f"{show_size(ram.essential)}, but {show_size(memory.available)} of "
                f"{show_size(memory.total)} is available.",
                f"free {show_size(ram.essential - memory.available)} of RAM, or use "
                f"{'fewer ranks, or ' * (self.ranks > 1)}a smaller quantisation or model",
            )
        needed = ram.essential + ram.converted
        if needed > memory.available and not is_requantised(self.decoder):
            needed = min(
                needed, ram.essential + least_cache(layout) + spare_bytes(memory.available)
            )
            return (
                "Too little RAM: even with the experts read from disk, the model needs "
                f"{show_size(needed)}, but {show_size(memory.available)} of "
                f"{show_size(memory.total)} is available.",
                "close other programs, or use a smaller quantisation or model",
            )
        if needed > memory.available:
            return (
                "Too little RAM: experts that are rounded while loading cannot be paged from "
                f"disk. They take {show_size(ram.converted)}, and the whole {show_size(needed)}, "
                f"but {show_size(memory.available)} of {show_size(memory.total)} is available.",
                f"free {show_size(needed - memory.available)} of RAM, convert to fewer bits with "
                "--quantize, or use a GGUF of the model, which can be paged",
            )
        if memory.commit_available is not None and ram.scratch > memory.commit_available:
            weights = "Converted weights, " * (ram.converted > 0)
            return (
                f"{weights}KV for {context:,} tokens and working memory need "
                f"{show_size(ram.scratch)}, but the commit limit leaves "
                f"{show_size(memory.commit_available)}.",
                f"close other programs, or {raise_commit_limit(self.machine)}",
            )
        return None


def _default_running(bytes_each: int, plan: Plan) -> int:
    """Recurrent state and windows take their memory whether or not a sequence uses it."""
    fitting = STATE_BYTES // (bytes_each or 1)
    return min(max(fitting, 2), plan.step_sequences)

"""The one kernel that writes the cache's state in a small step.

It routes, and divides the missing experts between the link and the CPU. Its second program runs the
next layer's router early, and picks experts to fetch during the attention in between.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from engine.kernels.gpu.cache import orders, policy
from engine.kernels.gpu.cache.ledger import (
    ERRAND_ADDRESS,
    ERRAND_EXPERT,
    ERRAND_PLACE,
    ERRAND_TICKET,
    ERRAND_WORDS,
    ERRANDS,
    LOCKED,
    PINNED,
    UNPINNED,
    Books,
    read_books,
)
from engine.kernels.gpu.cache.orders import Desk, start_clock, tally
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.routing import choose_experts, own_scores
from engine.kernels.gpu.workspace import SPARE_SLOTS

_FAST_FADE, _SLOW_FADE = tl.constexpr(policy.FAST_FADE), tl.constexpr(policy.SLOW_FADE)
_FAST_SHARE, _SPARE_SLOTS = tl.constexpr(policy.FAST_SHARE), tl.constexpr(SPARE_SLOTS)
_UNPINNED_WORTH = tl.constexpr(0.1)
_NONE = tl.constexpr(2**31 - 1)


class Outlook(NamedTuple):
    """A layer's state, and its router's results. `bias` may be None, and `logits` with it."""

    books: Books
    logits: Any  # [tokens, experts]
    bias: Any


@triton.jit
def _value(fast: tl.tensor, slow: tl.tensor) -> tl.tensor:
    return fast * _FAST_SHARE + slow * (1 - _FAST_SHARE)


@triton.jit
def _keys(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Integers in the order of values that are not negative, with the ids in their low bits."""
    return values.to(tl.int32, bitcast=True) & (0x7FFFFFFF - (ids.shape[0] - 1)) | ids


@triton.jit
def _victims(
    worth: tl.tensor,
    loaded: tl.tensor,
    role: tl.tensor,
    evictable: tl.tensor,
    ids: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """Keys, least for the expert to evict first."""
    # Only the host can bring back one that is not pinned.
    worth = tl.where(role == UNPINNED, 2 * worth + _UNPINNED_WORTH, worth)
    return tl.where(evictable & (role > LOCKED), _keys(worth * loaded * (1 / PARTS), ids), _NONE)


@triton.jit
def _pick(values: tl.tensor, one: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(one, values, 0))


@triton.jit
def _choices(ids: tl.tensor, experts: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """Each expert's place among a token's choices, or TOP_K."""
    places, choice = tl.full(ids.shape, TOP_K, tl.int32), tl.arange(0, experts.shape[0])
    for place in tl.static_range(TOP_K):
        places = tl.where(ids == _pick(experts, choice == place), place, places)
    return places


@triton.jit
def _demand(
    logits: tl.tensor, bias: tl.tensor, ids: tl.tensor, chosen: tl.tensor, GATE: tl.constexpr
) -> tl.tensor:
    """From 0 to 1, by how far a rank is above or below the last chosen one."""
    exists = ids < GATE.experts
    ranks = tl.load(logits + ids, exists, 0.0)
    if GATE.sigmoid:
        ranks = own_scores(ranks, GATE) if GATE.root_softplus else tl.sigmoid(ranks)
        if bias is not None:
            ranks += tl.load(bias + ids, exists, 0.0)
    ranks -= tl.min(tl.where(chosen, ranks, float("inf")))
    spread = tl.sum(tl.where(chosen, ranks, 0.0)) / GATE.top_k
    demand = tl.sigmoid(ranks / (spread + 1e-9))
    # Written so that a NaN never enters the books.
    return tl.where(
        chosen, tl.where(demand > 0.5, demand, 0.5), tl.where(demand < 0.5, demand, 0.5)
    )


@triton.jit
def _foresee(upcoming: Outlook, tokens: tl.tensor, PARTS: tl.constexpr, GATE: tl.constexpr) -> None:
    books, ids = upcoming.books, tl.arange(0, triton.next_power_of_2(GATE.experts))
    address, loaded, role, fast, slow = read_books(books, ids, ids < GATE.experts)
    worth, expected = _value(fast, slow), ids < 0
    for token in range(tokens):
        logits = upcoming.logits + token * GATE.experts
        experts, _, _ = choose_experts(logits, upcoming.bias, GATE)
        chosen = _choices(ids, experts, GATE.top_k) < GATE.top_k
        worth += _demand(logits, upcoming.bias, ids, chosen, GATE)
        expected |= chosen
    wanted = tl.where((role >= PINNED) & (loaded < PARTS), _keys(worth, ids), -1)
    victims = _victims(worth, loaded, role, (address != 0) & ~expected, ids, PARTS)
    for number in tl.static_range(ERRANDS):
        key = tl.max(wanted)
        best = (key >= 0) & (ids == key & (ids.shape[0] - 1))
        victims = tl.where(best, _NONE, victims)
        victim, slot = tl.min(victims), _pick(address, best)
        evicted = (slot == 0) & (key > victim) & (ids == victim & (ids.shape[0] - 1))
        slot += _pick(address, evicted)
        errand = books.errands + ERRAND_WORDS * number
        tl.store(errand + ERRAND_EXPERT, tl.where(slot != 0, key & (ids.shape[0] - 1), -1))
        tl.store(errand + ERRAND_PLACE, _pick(role, best) - PINNED)
        tl.store(errand + ERRAND_ADDRESS, slot)
        tl.store(errand + ERRAND_TICKET, tl.where(slot != 0, _pick(loaded, best), PARTS))
        address = tl.where(best, slot, tl.where(evicted, 0, address))
        loaded, victims = tl.where(evicted, 0, loaded), tl.where(evicted, _NONE, victims)
        # Only the first errand may be a guess.
        wanted = tl.where(expected & ~best, wanted, -1)
    tl.store(books.address + ids, address, ids < GATE.experts)
    tl.store(books.loaded + ids, loaded, ids < GATE.experts)


@triton.jit
def _plan(
    layer: Outlook,
    desk: Desk,
    routed: tl.tensor,
    weights: tl.tensor,
    spare: tl.tensor,
    slot_bytes: tl.tensor,
    tokens: tl.tensor,
    prompt_choices: tl.tensor,
    always_asks: tl.tensor,
    PARTS: tl.constexpr,
    BAND: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    DOWN_PARTS: tl.constexpr = PARTS // 3
    books, ids = layer.books, tl.arange(0, triton.next_power_of_2(GATE.experts))
    exists, choice = ids < GATE.experts, tl.arange(0, triton.next_power_of_2(GATE.top_k))
    # Errands end here. Parts whose tickets were drawn arrive before any product starts.
    reached, coming = [], []
    for number in tl.static_range(ERRANDS):
        errand = books.errands + ERRAND_WORDS * number
        reached += [tl.atomic_xchg(errand + ERRAND_TICKET, PARTS, sem="relaxed").to(tl.int32)]
        coming += [tl.load(errand + ERRAND_EXPERT)]
    address, before, role, fast, slow = read_books(books, ids, exists)
    uses, urgent = tl.zeros(ids.shape, tl.int32), ids < 0
    for token in range(tokens):
        pairs = token * GATE.top_k + choice
        if layer.logits is None:
            places = _choices(ids, tl.load(routed + pairs, choice < GATE.top_k, 0), GATE.top_k)
            demand = (places < GATE.top_k).to(tl.float32)
        else:
            logits = layer.logits + token * GATE.experts
            experts, shares, _ = choose_experts(logits, layer.bias, GATE)
            tl.store(routed + pairs, experts, choice < GATE.top_k)
            tl.store(weights + pairs, shares, choice < GATE.top_k)
            places = _choices(ids, experts, GATE.top_k)
            demand = _demand(logits, layer.bias, ids, places < GATE.top_k, GATE)
        fast = _FAST_FADE * fast + (1 - _FAST_FADE) * demand
        slow = _SLOW_FADE * slow + (1 - _SLOW_FADE) * demand
        uses += ((places < GATE.top_k) & (role >= LOCKED)).to(tl.int32)
        urgent |= places < prompt_choices
    tl.store(books.fast + ids, fast, exists)
    tl.store(books.slow + ids, slow, exists)

    loaded = before
    for number in tl.static_range(ERRANDS):
        loaded = tl.where(ids == coming[number], tl.minimum(reached[number], PARTS), loaded)
    arriving = loaded > before
    foreseen, hits = tl.sum(loaded - before), _pick(uses, before == PARTS)
    table = tl.where(loaded == PARTS, address, tl.where(role > LOCKED, orders.ON_CPU, 0))
    urgent &= table == orders.ON_CPU
    missing = _pick(PARTS - loaded, urgent)
    bucket = tl.minimum(missing * 2 // (PARTS + 1), orders.AMOUNTS - 1)
    bucket += tl.where(tokens > 1, orders.AMOUNTS, 0)
    budget = (tl.load(desk.shares + bucket) * missing + 0.5).to(tl.int32)

    value = _value(fast, slow)
    wanted = tl.where(urgent & (role >= PINNED), _keys(value + loaded, ids), -1)
    victims = _victims(value, loaded, role, (address != 0) & (uses == 0) & ~arriving, ids, PARTS)
    jobs, spares, fetched, split, split_row, going = 0, 0, 0, -1, 0, missing > 0
    while going:
        key, victim = tl.max(wanted), tl.min(victims)
        best = ids == key & (ids.shape[0] - 1)
        evicted = ids == victim & (ids.shape[0] - 1)
        first, slot = _pick(loaded, best), _pick(address, best)
        # An expert's down matrix comes first. The CPU can take any of the rows after it.
        stop = first + budget - fetched
        going = (key >= 0) & (2 * stop >= DOWN_PARTS)
        stop = tl.where(
            8 * stop >= 7 * PARTS, PARTS, tl.maximum(stop, tl.maximum(first, DOWN_PARTS))
        )
        has_spare = spares < _SPARE_SLOTS
        evicts = (slot == 0) & (victim != _NONE) & ((key > victim) | ~has_spare)
        borrows = (slot == 0) & ~evicts
        going &= has_spare | ~borrows
        if going:
            slot = tl.where(evicts, _pick(address, evicted), slot)
            slot = tl.where(borrows, spare.to(tl.int64) + spares * slot_bytes.to(tl.int64), slot)
            kept, evicted = best & ~borrows, evicted & evicts
            address = tl.where(kept, slot, tl.where(evicted, 0, address))
            loaded = tl.where(kept, stop, tl.where(evicted, 0, loaded))
            table, wanted = tl.where(best, slot, table), tl.where(best, -1, wanted)
            victims = tl.where(evicted, _NONE, victims)
            job = desk.order + orders.FIRST_JOB + 4 * jobs
            tl.store(job, _pick(role, best) - PINNED)
            tl.store(job + 1, slot)
            tl.store(job + 2, first)
            tl.store(job + 3, stop)
            jobs, spares, fetched = jobs + 1, spares + borrows.to(tl.int32), fetched + stop - first
            going = (stop == PARTS) & (tl.max(wanted) >= 0)
            if stop < PARTS:
                split, split_row = key & (ids.shape[0] - 1), (stop - DOWN_PARTS) // 2 * 32
    if BAND > 1:  # rows that are only of use together
        split_row = split_row // BAND * BAND

    on_cpu = tl.sum(((uses > 0) & (table == orders.ON_CPU)).to(tl.int32))
    tl.store(books.address + ids, address, exists)
    tl.store(books.loaded + ids, loaded, exists)
    tl.store(books.errands + ERRAND_WORDS * tl.arange(0, ERRANDS) + ERRAND_EXPERT, -1)
    tl.store(desk.table + ids, table, exists)
    tl.store(desk.order + orders.JOBS, jobs)
    tl.store(desk.order + orders.SPLIT_EXPERT, split)
    tl.store(desk.order + orders.SPLIT_ROW, split_row)
    tl.store(desk.order + orders.SUMS, on_cpu + always_asks)
    tl.store(desk.order + orders.BUCKET, tl.where(missing > 0, bucket, -1))

    part_bytes = (slot_bytes // PARTS).to(tl.int64)
    computed = on_cpu * PARTS + tl.where(split < 0, 0, 2 * DOWN_PARTS - split_row // 16)
    tally(desk, orders.USES, tl.sum(uses))
    tally(desk, orders.HITS, hits)
    tally(desk, orders.FETCHED, fetched * part_bytes)
    tally(desk, orders.FORESEEN, foreseen * part_bytes)
    tally(desk, orders.COMPUTED, computed * part_bytes)
    start_clock(desk, orders.EXPERT_TIME)
    if jobs > 0:
        start_clock(desk, orders.LINK_TIME)


@triton.jit(do_not_specialize=["slot_bytes", "tokens", "prompt_choices", "always_asks"])
def plan_kernel(
    layer: Outlook,
    upcoming: Outlook,
    desk: Desk,
    routed: tl.tensor,
    weights: tl.tensor,
    spare: tl.tensor,
    slot_bytes: tl.tensor,
    tokens: tl.tensor,
    prompt_choices: tl.tensor,
    always_asks: tl.tensor,
    PARTS: tl.constexpr,
    BAND: tl.constexpr,
    GATE: tl.constexpr,
) -> None:
    """With no logits, the routing is read instead of chosen. `spare` has slots for one use."""
    await_inputs()
    if tl.program_id(0) == 0:
        _plan(
            layer,
            desk,
            routed,
            weights,
            spare,
            slot_bytes,
            tokens,
            prompt_choices,
            always_asks,
            PARTS,
            BAND,
            GATE,
        )
    elif layer.logits is not None:
        _foresee(upcoming, tokens, PARTS, GATE)

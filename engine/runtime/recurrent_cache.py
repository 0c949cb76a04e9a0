"""The prefix cache of a model with recurrent layers, whose state cannot be cut back as KV can."""

from dataclasses import dataclass, field
from typing import NamedTuple

from engine.kernels.ops import PAGE_TOKENS, SMALL_STEP
from engine.placement.plan import Plan
from engine.runtime.disk_cache import DiskCache
from engine.runtime.prefix_cache import Lease, PrefixCache
from engine.runtime.prefix_tree import TOKEN_BYTES, Node, pack
from engine.runtime.snapshots import Snapshot, Snapshots
from engine.runtime.step import RecurrentRunner, StateSlots

# Templates rewrite a prompt's last few tokens in the next turn, so its snapshot comes before them.
PROMPT_TAIL = SMALL_STEP
# How many tokens a snapshot must spare: at the end of a prompt or reply, where a prompt leaves
# the cached text, and in the course of a long prompt.
LEAST_AT_END, LEAST_AT_FORK, LEAST_BETWEEN = 16, 256, 4096
# Of the RAM. KV pages get the rest.
SNAPSHOT_SHARE = 0.5


class _Draft(NamedTuple):
    known: int  # the length before it
    stop: int
    slot: int  # gets the state at `known`


@dataclass
class _Seat:
    """What a running sequence has besides its pages."""

    current: int  # the slot with the state after the lease's length
    other: int
    resumed: Snapshot | None
    fork: int  # how many of its tokens an earlier sequence had too
    covered: int = 0  # the length of its latest snapshot
    taken: list[Node] = field(default_factory=list)
    # The length and slot of the snapshot that the step under way leaves.
    coming: tuple[int, int] | None = None
    draft: _Draft | None = None  # of the step under way


class RecurrentCache(PrefixCache):
    """A sequence resumes at its longest snapshot, and its steps alternate between two slots."""

    def __init__(
        self, runner: RecurrentRunner, plan: Plan, ram_bytes: int = 0, disk: DiskCache | None = None
    ) -> None:
        own = int(ram_bytes * SNAPSHOT_SHARE)
        super().__init__(runner, plan.kv_pages, ram_bytes - own, disk)
        self._states = runner
        self._snapshots = Snapshots(runner.state_bytes, own, disk)
        self._free_slots = list(reversed(range(plan.state_slots)))
        self._seats: dict[Lease, _Seat] = {}

    @property
    def ram_bytes(self) -> int:
        return super().ram_bytes + self._snapshots.ram_bytes

    def lease(self, tokens: int, wanted: bytes) -> Lease | None:
        snapshot = self._snapshots.find(wanted)
        length = snapshot.length if snapshot else 0
        fork = len(self._root.path_of(wanted)) * PAGE_TOKENS
        if lease := super().lease(tokens, wanted[: length * TOKEN_BYTES]):
            slots = self._free_slots.pop(), self._free_slots.pop()
            self._seats[lease] = _Seat(*slots, snapshot, fork, length)
        return lease

    def restore(self, lease: Lease) -> None:
        super().restore(lease)
        seat = self._seats[lease]
        if lease.wanted is not None or seat.resumed is None:
            return
        snapshot, seat.resumed = seat.resumed, None
        if lease.length == snapshot.length:
            self._states.write_state(seat.current, snapshot.contents)
            self._snapshots.use(snapshot)
            seat.taken.append(snapshot.node)
        else:
            lease.is_stranded = lease.length > 0
            seat.covered = 0

    def next_span(self, lease: Lease, stop: int, prompt: int) -> tuple[int, StateSlots | None]:
        seat = self._seats[lease]
        slots = StateSlots(seat.current, seat.other)
        due = self._due(seat, lease.length, stop, prompt)
        if not due:
            return stop, slots
        if len(due) > 1 or due[0] == stop or not self._free_slots:
            seat.coming = due[0], seat.other
            return due[0], slots
        seat.coming = due[0], self._free_slots.pop()
        return stop, StateSlots(seat.current, seat.other, *seat.coming)

    @property
    def spare_slots(self) -> int | None:
        return len(self._free_slots)

    def draft_slots(self, lease: Lease, known: int, stop: int) -> StateSlots | None:
        seat = self._seats[lease]
        seat.draft = _Draft(known, stop, self._free_slots.pop())
        return StateSlots(seat.current, seat.other, known, seat.draft.slot)

    def advance(self, lease: Lease, tokens: list[int], length: int) -> None:
        seat = self._seats[lease]
        if seat.draft:
            (known, stop, spare), seat.draft = seat.draft, None
            if length < stop:  # the next span reads the good part of the draft again
                length, seat.other, spare = known, spare, seat.other
            self._free_slots.append(spare)
        super().advance(lease, tokens, length)
        if seat.coming:
            kept, slot = seat.coming
            self._take_snapshot(seat, tokens[:kept], slot)
            self._return_spare(seat)
        seat.current, seat.other = seat.other, seat.current

    def release(self, lease: Lease, tokens: list[int]) -> None:
        seat = self._seats[lease]
        has_state = lease.wanted is None and not lease.is_stranded
        if has_state and self._snapshots.has_place and lease.length >= seat.covered + LEAST_AT_END:
            self._take_snapshot(seat, tokens[: lease.length], seat.current)
        super().release(lease, tokens)

    def condemn(self, lease: Lease) -> None:
        for node in self._seats[lease].taken:
            self._snapshots.forget(node)
        super().condemn(lease)

    @property
    def is_saving(self) -> bool:
        return self._snapshots.is_saving or super().is_saving

    def save_one(self) -> bool:
        return super().save_one() or self._snapshots.save_one()

    def _end(self, lease: Lease) -> None:
        seat = self._seats.pop(lease)
        self._return_spare(seat)
        self._free_slots += seat.other, seat.current
        super()._end(lease)

    def _due(self, seat: _Seat, start: int, stop: int, prompt: int) -> list[int]:
        """The lengths in a span at which snapshots would pay, in order."""
        if not self._snapshots.has_place:
            return []
        end = prompt - PROMPT_TAIL
        choices = (seat.fork, LEAST_AT_FORK), (stop, LEAST_BETWEEN), (end, LEAST_AT_END)
        return sorted(
            {
                at
                for at, least in choices
                if max(start, seat.covered + least - 1) < at <= min(stop, end)
            }
        )

    def _take_snapshot(self, seat: _Seat, tokens: list[int], slot: int) -> None:
        seat.taken.append(self._snapshots.add(pack(tokens), self._states.read_state(slot)))
        seat.covered = len(tokens)

    def _return_spare(self, seat: _Seat) -> None:
        if seat.coming and seat.coming[1] != seat.other:
            self._free_slots.append(seat.coming[1])
        seat.coming = None

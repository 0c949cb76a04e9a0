"""What a step tells its recurrent layers."""

from collections.abc import Sequence

from engine.kernels.ops import Buffer, Ops, StatePass
from engine.placement.plan import Plan
from engine.runtime.step import Span, StateSlots

_SOURCE, _TARGET = map(StatePass._fields.index, ("source", "target"))


class StatePasses:
    """Filled in RAM before a step, and uploaded as part of it."""

    def __init__(self, ops: Ops, plan: Plan) -> None:
        self._ops, self._slots = ops, range(plan.state_slots)
        shape = plan.step_sequences, len(StatePass._fields)
        self._table, self._uploaded = ops.host_array(shape, "int32"), ops.allocate(shape, "int32")

    def describe(self, spans: Sequence[Span], rows: Sequence[range]) -> None:
        self._table[:] = 0
        read: set[int] = set()
        written: list[int] = []
        for number, (span, own) in enumerate(zip(spans, rows, strict=True)):
            if span.start and span.slots is None:
                raise ValueError("a span that goes on needs slots for its recurrent state")
            source, target, kept, spare = span.slots or StateSlots.in_turn(0)
            before = kept - span.start if 0 < kept - span.start < len(own) else 0
            read.add(source)
            written += (target, spare) if before else (target,)
            self._table[number] = StatePass(
                own.start, own.stop, source if span.start else -1, target, own.start + before, spare
            )
        used = [*read, *written]
        if len(set(used)) < len(used) or not all(slot in self._slots for slot in used):
            raise ValueError(
                "a step's slots must exist, and those that it writes must differ from all others"
            )

    def advance(self, sequences: int) -> None:
        """After a step with one token of each, turn every pass round."""
        table = self._table[:sequences]
        table[:, [_SOURCE, _TARGET]] = table[:, [_TARGET, _SOURCE]]

    def upload(self, tokens: int) -> Buffer:
        """A recorded step serves any number of sequences, up to one a token."""
        self._ops.upload(self._table[:tokens], self._uploaded[:tokens])
        return self._uploaded[:tokens]

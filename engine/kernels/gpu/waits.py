"""Two ways for a step to wait for the CPU's experts and for other ranks, with the same kernels.

The calling thread is the expert service in both.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain

from engine.errors import EngineError
from engine.kernels.gpu.cache.requests import Mailbox
from engine.kernels.gpu.launch import Launch
from engine.kernels.gpu.peers import Peers
from engine.kernels.gpu.rounds import Spins
from engine.kernels.gpu.stream import Stream

WAIT_VARIABLE = "WINDLASS_WAIT"
# For all of a step's spins together. Windows resets a GPU that is busy for 2 s.
SPIN_SECONDS = 0.5
# How often the service looks up from an empty mailbox to check on the GPU.
_PATIENCE = 0.002
_LONGEST_PAUSE = 1023  # steps


@dataclass(frozen=True)
class Replay:
    """As in `ops.Replay`."""

    start: Callable[[], None]
    finish: Callable[[], None]

    def __call__(self) -> None:
        self.start()
        self.finish()


@dataclass
class Trace:
    """A step's launches, cut before each kernel that needs a post from the CPU or other ranks."""

    stream: Stream
    spins: Spins
    spin_seconds: float = SPIN_SECONDS
    will_spin: bool = False  # if it is recorded, and no other rank objects
    segments: list[list[Launch]] = field(default_factory=lambda: [[]])
    # For each cut, how the host waits there.
    waits: list[Callable[[], None]] = field(default_factory=list)
    mailbox: Mailbox | None = None
    requests: int = 0
    peers: Peers | None = None
    # Whether the host does more than wait at some cut.
    needs_host: bool = False
    # Whether the host streams experts, and so has the cache's books.
    streams: bool = False
    extent: int = 0  # of the workspace's region that it uses
    # Called before any of it runs.
    prepare: Callable[[], None] = lambda: None

    @property
    def launches(self) -> list[Launch]:
        return list(chain.from_iterable(self.segments))

    @property
    def allowance(self) -> float:
        """For the next post: only a step's first one starts the clock."""
        return 0.0 if self.waits else self.spin_seconds

    def add(self, *launches: Launch) -> None:
        self.segments[-1].extend(launches)

    def await_reply(self, mailbox: Mailbox) -> None:
        if self.mailbox not in (None, mailbox):
            raise ValueError("a step's experts must share one hidden size and one top_k")
        self.mailbox = mailbox
        self.requests += 1
        self._cut(partial(_answer, self.stream, mailbox))

    def on_host(self, work: Callable[[], None]) -> None:
        """Call it once the launches so far are queued. It may queue more."""
        self.needs_host = True
        self._cut(work)

    def await_peers(self, peers: Peers, wait: Callable[[], None]) -> None:
        self.peers = peers
        self._cut(wait)

    def advance(self) -> None:
        """Run all before the latest cut, whose wait can then overlap with more tracing.

        What has run leaves the trace.
        """
        self.prepare()
        self.stream.launch(self.segments[0])
        while len(self.waits) > 1:
            del self.segments[0]
            self.waits.pop(0)()
            self.stream.launch(self.segments[0])
        self.segments[0] = []

    def on_any_rank(self, fact: bool) -> bool:
        """All ranks that take part in the step ask together, and get the same answer."""
        return self.peers.agree(fact) if self.peers else fact

    def _cut(self, wait: Callable[[], None]) -> None:
        self.waits.append(wait)
        self.segments.append([])


def _serve(stream: Stream, mailbox: Mailbox, rounds: int) -> bool:
    """Answer `rounds` requests, unless the GPU stops short of posting them."""
    while rounds:
        for _ in stream.polls():
            stopped = stream.driver.idle()  # which also flushes launches, and raises after a fault
            if served := mailbox.host.serve(rounds, _PATIENCE):
                break
            if stopped:
                return False
        rounds -= served
    return True


def _answer(stream: Stream, mailbox: Mailbox) -> None:
    if not _serve(stream, mailbox, 1):
        raise EngineError(
            "The GPU's request for experts never reached the CPU. Check the hand-off with "
            "`python -m engine.doctor --self-test`, or run with --devices cpu."
        )


def _drive(trace: Trace, segments: Sequence[Callable[[], None]]) -> None:
    first, *rest = segments
    trace.prepare()
    first()
    for wait, segment in zip(trace.waits, rest, strict=True):
        wait()
        segment()
    trace.stream.driver.idle()  # Windows would hold the work back


def _conclude(trace: Trace) -> None:
    trace.stream.drain()
    if trace.spins.timed_out:
        raise EngineError(
            "The GPU cannot see what was posted for it in RAM. "
            "Update the GPU driver, or run with --devices cpu."
        )
    if trace.peers:
        trace.peers.check()


def run_eagerly(trace: Trace) -> None:
    trace.stream.driver.prepare(trace.launches)
    _drive(trace, [partial(trace.stream.launch, part) for part in trace.segments])
    _conclude(trace)


def host_driven(trace: Trace) -> Replay:
    """A graph for each segment, launched once what it starts with is there."""
    capture = trace.stream.driver.capture
    graphs = [capture(part) if part else lambda: None for part in trace.segments]
    return Replay(partial(_drive, trace, graphs), partial(_conclude, trace))


def _spin(trace: Trace, graph: Callable[[], None]) -> None:
    trace.prepare()
    graph()
    if trace.mailbox:
        _serve(trace.stream, trace.mailbox, trace.requests)


def _came_through(trace: Trace) -> bool:
    """Whether every rank did. If not, all are left ready to run the step again."""
    trace.stream.drain()
    if not trace.on_any_rank(trace.spins.timed_out):
        if trace.peers:
            trace.peers.check()
        return True
    trace.spins.reset()
    for other in trace.mailbox, trace.peers:
        if other:
            other.recover()
    return False


def spinning(trace: Trace) -> Replay:
    """One graph, in which the GPU polls. A step that times out is run again, host-driven."""
    if not trace.waits:
        return host_driven(trace)
    graph, fallback = (
        trace.stream.driver.capture(trace.launches),
        cache(partial(host_driven, trace)),
    )
    if trace.peers:
        trace.peers.agree()  # nobody spins while another rank is still capturing
    # Steps that keep timing out would cost double, so spinning is tried ever more rarely.
    # Ranks learn of the same time-outs, and so rest together.
    pause = resting = 0

    def start() -> None:
        if resting:
            fallback().start()
        else:
            _spin(trace, graph)

    def finish() -> None:
        nonlocal pause, resting
        if resting:
            resting -= 1
            fallback().finish()
        elif _came_through(trace):
            pause = 0
        else:
            resting, pause = pause, min(2 * pause + 1, _LONGEST_PAUSE)
            fallback()()

    return Replay(start, finish)


METHODS: dict[str, Callable[[Trace], Replay]] = {"spin": spinning, "host": host_driven}


def forced_method() -> str | None:
    name = os.environ.get(WAIT_VARIABLE) or None
    if name is not None and name not in METHODS:
        raise EngineError(f"{WAIT_VARIABLE} must be {' or '.join(METHODS)}, not {name!r}.")
    return name

"""Time whole models on the CPU beside llama.cpp, in one process. Run from the checkout:

python -m benchmarks.cpu_models [--threads N] [--depth TOKENS] [--cpu-time] GGUF ...

Prefill is 512 tokens and decode is the 32 after them, as llama-bench times them: without sampling.
With --depth, that many tokens come first. --cpu-time is for one thread on a busy machine.
The last column is the rate at which decoding reads weights, over that of one large matrix.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks import peer_context as peer
from benchmarks.peer_cases import Case
from engine.checkpoint import open_checkpoint
from engine.kernels.cpu import CpuOps
from engine.layers.decoder import Decoder
from engine.measurement.speeds import measure_ram
from engine.models import build_decoder
from engine.placement.decode_time import weight_bytes_per_token
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots, tokens_before

PROMPT, REPLY, CONTEXT = 512, 32, 16384
RAM_TEST_BYTES = 1 << 30
Clock = Callable[[], float]


class Timed:
    """One engine, with the rates of its rounds. `feed` takes ids, which are also positions."""

    def __init__(
        self, feed: Callable[[range], np.ndarray], restart: Callable[[], None], clock: Clock
    ) -> None:
        self._feed, self._restart, self._clock = feed, restart, clock
        self.prefill: list[float] = []
        self.decode: list[float] = []

    def read(self, tokens: int) -> None:
        self._restart()
        for start in range(0, tokens, PROMPT):
            self._seconds(start, min(PROMPT, tokens - start))

    def time_prefill(self, depth: int) -> None:
        self.prefill.append(PROMPT / self._seconds(depth, PROMPT))

    def time_decode(self, depth: int) -> None:
        steps = [self._seconds(depth + PROMPT + at, 1) for at in range(REPLY)]
        self.decode.append(1 / statistics.median(steps))

    def _seconds(self, start: int, count: int) -> float:
        began = self._clock()
        if not np.isfinite(self._feed(range(start, start + count))[:64]).all():
            raise SystemExit("The logits are not finite, so speed means nothing.")
        return self._clock() - began


def windlass(decoder: Decoder, threads: int, clock: Clock) -> Timed:
    plan = Plan(CONTEXT, ThreadPlan(threads), copy_to_large_pages=True)
    runner, pages = ModelRunner(decoder, plan), range(plan.kv_pages)
    slots = map(StateSlots.in_turn, count())

    def feed(ids: range) -> np.ndarray:
        before = tokens_before(range(ids.start), ids.start)
        return runner.step([Span(ids, ids.start, pages, 1, next(slots), before=before)])[0]

    return Timed(feed, lambda: None, clock)


def compare(path: str, threads: int, depth: int, rounds: int, clock: Clock) -> np.ndarray:
    """Medians of the rounds, in the table's columns. The engines take turns, as speeds drift."""
    decoder, cpu, ram_speeds = build_decoder(open_checkpoint(path)), CpuOps(threads), []
    with peer.load(path, gpu=False) as model, peer.Context(model, Case(0, threads, ())) as context:
        engines = windlass(decoder, threads, clock), Timed(context.logits, context.clear, clock)
        for engine in engines:
            engine.read(PROMPT)  # to warm up
        for _ in range(1 if depth else rounds):
            for engine in engines:
                engine.read(depth)
            for engine in engines:
                engine.time_prefill(depth)
            ram_speeds.append(measure_ram(cpu, RAM_TEST_BYTES)["ram"])
            for engine in engines:
                engine.time_decode(depth)
    ours, theirs = (np.array([engine.prefill, engine.decode]) for engine in engines)
    share = ours[1] * weight_bytes_per_token(decoder) / ram_speeds
    columns = ours[0], theirs[0], ours[0] / theirs[0], ours[1], theirs[1], ours[1] / theirs[1]
    return np.asarray(np.median([*columns, share], axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--depth", type=int, default=0, help=f"at most {CONTEXT - PROMPT - REPLY}")
    parser.add_argument("--rounds", type=int, default=5, help="with --depth there is one")
    parser.add_argument("--cpu-time", action="store_true")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    peer.start_backend()

    print("| Model | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio | Of RAM's speed |")
    print("|---" * 8 + "|")
    rows = []
    for path in args.models:
        rows.append(compare(path, args.threads, args.depth, args.rounds, clock))
        cells = map(format, rows[-1], (",.0f", ",.0f", ".2f", ".1f", ".1f", ".2f", ".0%"))
        print("|", " | ".join([Path(path).stem, *cells]), "|", flush=True)
    means = np.exp(np.log(rows).mean(axis=0))
    print(f"| Geometric mean | | | {means[2]:.2f} | | | {means[5]:.2f} | {means[6]:.0%} |")


if __name__ == "__main__":
    main()

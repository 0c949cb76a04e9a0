"""Time whole models on the CPU beside llama.cpp, in one process. Run from the checkout:

python -m benchmarks.cpu_models [--threads N] [--depth TOKENS] [--cpu-time] GGUF ...

Prefill is 512 tokens and decode is the 32 after them, as llama-bench times them: without sampling.
With --depth, that many tokens come first. --cpu-time is for one thread on a busy machine.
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
from engine.models import build_decoder
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots, tokens_before

PROMPT, REPLY, CONTEXT = 512, 32, 16384
Clock = Callable[[], float]


def measure(
    feed: Callable[[range], np.ndarray], restart: Callable[[], None], depth: int, clock: Clock
) -> np.ndarray:
    """Tokens per second of prefill and of decode. `feed` takes ids, which are also positions."""

    def seconds(start: int, count: int) -> float:
        began = clock()
        if not np.isfinite(feed(range(start, start + count))[:64]).all():
            raise SystemExit("The logits are not finite, so speed means nothing.")
        return clock() - began

    for start in range(0, depth, PROMPT):
        seconds(start, min(PROMPT, depth - start))
    prompts = [seconds(depth, PROMPT)]
    if not depth:  # that was the warm-up
        restart()
        prompts.append(seconds(0, PROMPT))
    steps = [seconds(depth + PROMPT + at, 1) for at in range(REPLY)]
    return np.array([PROMPT / min(prompts), 1 / statistics.median(steps)])


def windlass(path: str, threads: int, depth: int, clock: Clock) -> np.ndarray:
    plan = Plan(CONTEXT, ThreadPlan(threads), copy_to_large_pages=True)
    runner, pages = ModelRunner(build_decoder(open_checkpoint(path)), plan), range(plan.kv_pages)
    slots = map(StateSlots.in_turn, count())

    def feed(ids: range) -> np.ndarray:
        before = tokens_before(range(ids.start), ids.start)
        return runner.step([Span(ids, ids.start, pages, 1, next(slots), before=before)])[0]

    return measure(feed, lambda: None, depth, clock)


def llama_cpp(path: str, threads: int, depth: int, clock: Clock) -> np.ndarray:
    with peer.load(path, gpu=False) as model, peer.Context(model, Case(0, threads, ())) as context:
        return measure(context.logits, context.clear, depth, clock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--depth", type=int, default=0, help=f"at most {CONTEXT - PROMPT - REPLY}")
    parser.add_argument("--cpu-time", action="store_true")
    args = parser.parse_args()
    setup = args.threads, args.depth, time.process_time if args.cpu_time else time.perf_counter
    peer.start_backend()

    print(
        "| Model | Prefill | llama.cpp | Ratio | Decode | llama.cpp | Ratio |\n" + "|---" * 7 + "|"
    )
    ratios = []
    for path in args.models:
        ours, theirs = (engine(path, *setup) for engine in (windlass, llama_cpp))
        ratios.append(ours / theirs)
        cells = (f"{a:,.1f} | {b:,.1f} | {a / b:.2f}" for a, b in zip(ours, theirs, strict=True))
        print("|", " | ".join([Path(path).stem, *cells]), "|", flush=True)
    prefill, decode = np.exp(np.log(ratios).mean(axis=0))
    print(f"| Geometric mean | | | {prefill:.2f} | | | {decode:.2f} |")


if __name__ == "__main__":
    main()

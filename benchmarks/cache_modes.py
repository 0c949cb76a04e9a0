"""KL divergence and speed of each cache mode on the CPU. Run from the checkout:

python -m benchmarks.cache_modes divergence MODEL
python -m benchmarks.cache_modes speed MODEL [--threads N]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import numpy as np

from engine.checkpoint import open_checkpoint
from engine.kernels.cache_mode import UNQUANTISED, CacheMode
from engine.kernels.ops import PAGE_TOKENS
from engine.layers.cache_modes import read_cache_mode, with_cache_mode
from engine.layers.decoder import Decoder
from engine.models import build_decoder
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from engine.text import load_tokenizer

MODES = "8,8", "7,7", "6,6", "6,4", "5,5", "4,4", "3,3", "2,2"
PROMPT, REPLY, ROUNDS = 24, 3, 4

Logits = Callable[[list[int]], np.ndarray]


def windlass(decoder: Decoder, mode: CacheMode, args: argparse.Namespace) -> Logits:
    tokens = args.length
    plan = Plan(tokens, ThreadPlan(args.threads), step_tokens=tokens, step_outputs=tokens)
    runner = ModelRunner(with_cache_mode(decoder, mode), plan)
    return lambda ids: runner.step([Span(ids, 0, range(plan.kv_pages), len(ids))]).copy()


def log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(-1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True, dtype=float)), "f4")


def divergence(decoder: Decoder, args: argparse.Namespace) -> Iterator[str]:
    """From 16-bit KV, on the longest chapters of Python's reference."""
    tokenizer = load_tokenizer(open_checkpoint(args.model))
    chapters = sorted(set(topics.values()), key=len, reverse=True)[: args.passages]
    passages = [tokenizer.encode(each)[: args.length] for each in chapters]

    def predict(logits: Logits) -> np.ndarray:
        return np.vstack([log_softmax(logits(ids)) for ids in passages])

    def compare(truth: np.ndarray, guess: np.ndarray) -> str:
        mean = (np.exp(truth) * (truth - guess)).sum(-1, dtype=float).mean()
        return f"KL {mean:.5f}, same best token {np.mean(truth.argmax(1) == guess.argmax(1)):.1%}"

    truth = predict(windlass(decoder, UNQUANTISED, args))
    for mode in map(read_cache_mode, args.modes):
        yield f"{mode}: {compare(truth, predict(windlass(decoder, mode, args)))}"


def speed(decoder: Decoder, args: argparse.Namespace) -> Iterator[str]:
    """At the end of a context whose pages are all copies of the first."""
    clock = time.process_time if args.threads == 1 else time.perf_counter
    plan = Plan(args.context, ThreadPlan(args.threads))

    def seconds(runner: ModelRunner, start: int, count: int) -> float:
        began = clock()
        runner.step([Span(range(1000, 1000 + count), start, range(plan.kv_pages), 1)])
        return clock() - began

    def filled(mode: CacheMode) -> ModelRunner:
        runner = ModelRunner(with_cache_mode(decoder, mode), plan)
        seconds(runner, 0, PAGE_TOKENS)
        first = runner.read_page(0)
        for page in range(1, plan.kv_pages):
            runner.write_page(page, first)
        return runner

    def speeds(runner: ModelRunner) -> tuple[float, float]:
        depth = args.context - PROMPT - REPLY
        prefill = PROMPT / seconds(runner, depth, PROMPT)
        return prefill, 1 / min(seconds(runner, depth + PROMPT + i, 1) for i in range(REPLY))

    runners = {mode: filled(mode) for mode in (UNQUANTISED, *map(read_cache_mode, args.modes))}
    # In turns, so that a slow spell of the machine falls on all alike.
    best = np.max([[*map(speeds, runners.values())] for _ in range(ROUNDS)], axis=0)
    for (mode, runner), (prefill, decode) in zip(runners.items(), best, strict=True):
        size = runner.page_bytes * plan.kv_pages >> 20
        yield f"{mode}: {size:,} MiB, prefill {prefill:.1f}, decode {decode:.1f} tokens/s"


def main() -> None:
    measures = {each.__name__: each for each in (divergence, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("--modes", nargs="+", default=MODES)
    parser.add_argument("--threads", type=int, default=8, help="one is timed by its CPU time")
    parser.add_argument("--context", type=int, default=32768, help="for speed")
    parser.add_argument("--passages", type=int, default=1)
    parser.add_argument("--length", type=int, default=1024, help="of a passage")
    args = parser.parse_args()
    for line in measures[args.measure](build_decoder(open_checkpoint(args.model)), args):
        print(line, flush=True)


if __name__ == "__main__":
    main()

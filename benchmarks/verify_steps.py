"""Time the steps that check a prediction head's drafts, and say at what acceptance they pay.

    python -m benchmarks.make_model qwen35-35b qwen.gguf --head [--layers 4]
    python -m benchmarks.verify_steps qwen.gguf [--layers 40] [flags of engine.serve]

It runs on one device. Tokens follow the generated model's walk, and so share experts as text does.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

from engine.api.drafting import with_drafter
from engine.api.opening import describe_layers, open_files
from engine.kernels.ops import SMALL_STEP
from engine.measurement.survey import survey_machine
from engine.placement.planner import place
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots
from engine.settings import add_loading_flags, read_loading_flags

DEPTH, REPEATS = 512, 21


def speedup(acceptance: float, draft: int, cost: float) -> float:
    """If each guess is right with that chance, given that those before it were."""
    return sum(acceptance**n for n in range(draft + 1)) / cost


def break_even(draft: int, cost: float) -> str:
    rates = (rate for rate in range(101) if speedup(rate / 100, draft, cost) >= 1)
    return next((f"{rate}%" for rate in rates), "never")


def median_seconds(clock: Callable[[], float], work: Callable[[], object]) -> float:
    def seconds() -> float:
        began = clock()
        work()
        return clock() - began

    return statistics.median(seconds() for _ in range(REPEATS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, help="scale the blocks' time to this many")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    add_loading_flags(parser)
    args = parser.parse_args()
    name, settings = read_loading_flags(args, print)
    checkpoint, request = open_files(name or "", settings, None), settings.placement_request()
    decoder = with_drafter(describe_layers(checkpoint, settings), checkpoint, settings, None)
    if not decoder.predictor:
        raise SystemExit("This model has no prediction head. Write one with make_model.py --head.")
    plan = place(decoder, request, survey_machine(request, print)).plan
    runner, pages, walk = ModelRunner(decoder, plan), range(plan.kv_pages), count(DEPTH)
    timed = partial(median_seconds, time.process_time if args.cpu_time else time.perf_counter)
    scale = (args.layers or len(decoder.blocks) - 1) / (len(decoder.blocks) - 1)
    runner.step([Span(range(DEPTH), 0, pages, 0, StateSlots(0, 1))])

    def verify(tokens: int, outputs: int) -> None:
        slots = StateSlots(1, 0, DEPTH + 1, 2)
        runner.step([Span([next(walk) for _ in range(tokens)], DEPTH, pages, outputs, slots)])

    def step_seconds(tokens: int) -> float:
        """A step with no outputs runs every block, but not the output matrix."""
        blocks, whole = (timed(partial(verify, tokens, outputs)) for outputs in (0, tokens))
        return whole + (scale - 1) * blocks

    def guess() -> None:
        assert runner.drafter and decoder.predictor
        shape = 1, decoder.predictor.residual_size
        hidden = np.random.default_rng().standard_normal(shape, np.float32)
        runner.drafter.step([Span([next(walk)], DEPTH, pages, 1, StateSlots(0, 1))], hidden)

    plain = step_seconds(1)
    guessing = timed(guess) / plain
    print(f"A plain step takes {1000 * plain:.1f} ms, and a guess {guessing:.2f} of that.\n")
    print("| Draft | Verify step | With the guesses | Pays from | Speed-up at 85% |")
    print("|---" * 5 + "|")
    for draft in 1, 2, 3, SMALL_STEP - 1:
        step = step_seconds(1 + draft) / plain
        cost = step + draft * guessing
        gains = f"{break_even(draft, cost)} | {speedup(0.85, draft, cost):.2f}"
        print(f"| {draft} | {step:.2f} | {cost:.2f} | {gains} |", flush=True)


if __name__ == "__main__":
    main()

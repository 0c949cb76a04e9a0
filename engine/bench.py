"""Measure tokens per second on fixed workloads, through the same path as chat."""

import argparse
import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from engine.errors import EngineError
from engine.settings import MODEL_HELP, add_loading_flags, read_loading_flags
from engine.terminal.entry import Parser, run
from engine.terminal.status import Status

if TYPE_CHECKING:
    from engine.api.engine import Engine

CONTEXT = 16384
WORKLOADS = ("decode", "prefill512", "prefill8k")


@dataclass(frozen=True)
class Trial:
    """One greedy request. Its prefill gives the first token, and each decode step another."""

    name: str
    prompt: range
    decode_steps: int = 0


def plan_trials(workloads: list[str]) -> list[Trial]:
    decode_steps = 512 if "decode" in workloads else 0
    trials = [Trial("warm-up", range(12000, 12512), decode_steps // 2)]
    if {"decode", "prefill512"} & set(workloads):
        trials.append(Trial("prefill512", range(512), decode_steps))
    if "prefill8k" in workloads:
        trials.append(Trial("prefill8k", range(2000, 10192)))
    return trials


def measure(engine: "Engine", trial: Trial) -> tuple[dict[str, float], list[int]]:
    """Return tokens per second by workload, and the generated ids."""
    prompt = [token % engine.vocabulary_size for token in trial.prompt]
    started = time.perf_counter()
    stream = engine.generate(
        prompt,
        max_tokens=trial.decode_steps + 1,
        temperature=0,
        repetition_penalty=1,
        presence_penalty=0,
        frequency_penalty=0,
        ignore_end=True,
        reuse_prefix=False,
    )
    stream.read()
    usage = stream.usage
    # The two shares add up to all that the caller waited.
    rates = {trial.name: len(prompt) / (time.perf_counter() - started - usage.reply_seconds)}
    if usage.reply_rate:
        rates["decode"] = usage.reply_rate
    return rates, stream.tokens


def parse_workloads(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in WORKLOADS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(WORKLOADS)}")
    return names


def make_parser() -> Parser:
    parser = Parser("engine.bench", __doc__)
    parser.add_argument(
        "--workloads",
        type=parse_workloads,
        default=list(WORKLOADS),
        metavar="LIST",
        help=f"default: {','.join(WORKLOADS)}",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--ids", type=Path, metavar="FILE", help="write each request's generated ids, as JSON"
    )
    add_loading_flags(parser, f"{MODEL_HELP}; its context is {CONTEXT:,} unless given")
    return parser


def main() -> None:
    parser = make_parser()
    flags = parser.parse_args()
    model, settings = read_loading_flags(flags, Status().note)
    if model is None:
        parser.error("the following arguments are required: MODEL")
    if flags.ids and not flags.ids.parent.is_dir():
        raise EngineError(f"Cannot write {flags.ids}: its folder does not exist.")
    trials = plan_trials(flags.workloads)

    from engine.api.engine import Engine

    rates: dict[str, float] = {}
    requests = []
    with (
        Status() as status,
        Engine(
            model,
            replace(settings, preferred_context=CONTEXT),
            preload=False,
            on_status=status.note,
            on_progress=status.progress,
        ) as engine,
    ):
        needed = max(len(trial.prompt) + trial.decode_steps + 1 for trial in trials)
        if needed > engine.context:
            raise EngineError(
                f"These workloads need a context of {needed:,} tokens, but it holds "
                f"{engine.context:,}. Raise --context, or choose shorter --workloads."
            )
        engine.load()
        for trial in trials:
            measured, ids = measure(engine, trial)
            if trial is not trials[0]:
                rates |= measured
            requests.append({"name": trial.name, "last_prompt_id": trial.prompt[-1], "ids": ids})

    if flags.json:
        print(json.dumps({name: round(rates[name], 2) for name in flags.workloads}))
    else:
        for name in flags.workloads:
            print(f"{name:<12}{rates[name]:>12,.1f} tokens/s")
    if flags.ids:
        flags.ids.write_text(json.dumps({"version": 1, "requests": requests}), "utf-8")


if __name__ == "__main__":
    run(main)

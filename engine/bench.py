"""Measure tokens per second on fixed workloads, through the same path as chat."""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.errors import EngineError
from engine.measurement.workloads import (
    TURN_TOKENS,
    USUAL,
    WORKLOADS,
    Trial,
    context_for,
    plan_trials,
)
from engine.settings import MODEL_HELP, add_loading_flags, read_loading_flags
from engine.terminal.entry import Parser, run
from engine.terminal.status import Status

if TYPE_CHECKING:
    from engine.api.engine import Engine
    from engine.measurement.profile import Decoding, Profile
    from engine.placement.layout import Layout

# The workload that a trial's decode steps are.
_DECODES = {"prefill512": "decode", "prefill32k": "decode32k"}


class Results:
    def __init__(self) -> None:
        self.rates: dict[str, list[float]] = defaultdict(list)  # tokens a second, by workload
        self.decodings: dict[str, Decoding] = {}
        self.requests: list[dict[str, Any]] = []

    def measure(self, engine: "Engine", trial: Trial) -> None:
        from engine.measurement.profile import Decoding

        ids, counts = trial.ids, engine.statistics().experts
        prompt = [token % engine.vocabulary_size for token in ids]
        started = time.perf_counter()
        stream = engine.generate(
            prompt,
            max_tokens=trial.decode_steps + 1,
            temperature=0,
            repetition_penalty=1,
            presence_penalty=0,
            frequency_penalty=0,
            ignore_end=True,
            reuse_prefix=trial.reuses,
        )
        stream.read()
        usage = stream.usage
        # The two shares add up to all that the caller waited.
        seconds = time.perf_counter() - started - usage.reply_seconds
        self.rates[trial.name].append(
            (TURN_TOKENS if trial.name == "turn30" else len(ids)) / seconds
        )
        if usage.reply_rate and (name := _DECODES.get(trial.name)):
            self.rates[name].append(usage.reply_rate)
            steps, after = trial.decode_steps, engine.statistics().experts
            context = len(ids) + steps // 2
            self.decodings[name] = Decoding(steps, usage.reply_rate, context, counts, after)
        self.requests.append({"name": trial.name, "last_prompt_id": ids[-1], "ids": stream.tokens})

    def profiles(self, layout: "Layout", on_status: Callable[[str], None]) -> dict[str, "Profile"]:
        """Once the engine is closed, since the bandwidths may have to be measured."""
        from engine.measurement.calibration import Calibration
        from engine.measurement.profile import profile_of
        from engine.placement.probe import probe_machine

        speeds = Calibration(probe_machine(with_gpus=bool(layout.cards)), on_status).of_rank(
            layout, 0
        )
        return {name: profile_of(each, layout, speeds) for name, each in self.decodings.items()}


def show(rates: dict[str, float], profiles: dict[str, "Profile"], as_json: bool) -> None:
    if as_json:
        row: dict[str, Any] = {name: round(rate, 2) for name, rate in rates.items()}
        if profiles:
            row["profile"] = {name: asdict(each) for name, each in profiles.items()}
        print(json.dumps(row))
        return
    for name, rate in rates.items():
        print(f"{name:<12}{rate:>12,.1f} tokens/s")
        for line in profiles[name].lines() if name in profiles else ():
            print(f"    {line}")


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
        default=list(USUAL),
        metavar="LIST",
        help=f"of {','.join(WORKLOADS)}; default: {','.join(USUAL)}",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="show where a decoded token's time goes, and this machine's ceiling",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--ids", type=Path, metavar="FILE", help="write each request's generated ids, as JSON"
    )
    add_loading_flags(parser, f"{MODEL_HELP}; its context is {context_for(USUAL):,} unless given")
    return parser


def main() -> None:
    parser = make_parser()
    flags = parser.parse_args()
    model, settings = read_loading_flags(flags, Status().note)
    if model is None:
        parser.error("the following arguments are required: MODEL")
    if flags.ids and not flags.ids.parent.is_dir():
        raise EngineError(f"Cannot write {flags.ids}: its folder does not exist.")
    if flags.profile and set(flags.workloads).isdisjoint(_DECODES.values()):
        parser.error(f"--profile needs the workload {' or '.join(_DECODES.values())}")
    trials = plan_trials(flags.workloads)
    # The workloads are defined as without speculation.
    if not (settings.draft_tokens or settings.draft_head or settings.draft_model):
        settings = replace(settings, draft_tokens=0)

    from engine.api.engine import Engine

    results = Results()
    with (
        Status() as status,
        Engine(
            model,
            replace(settings, preferred_context=context_for(flags.workloads)),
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
            results.measure(engine, trial)
        engine.close()
        profiles = results.profiles(engine.placement.layout, status.note) if flags.profile else {}

    rates = {name: statistics.median(results.rates[name]) for name in flags.workloads}
    show(rates, profiles, flags.json)
    if flags.ids:
        flags.ids.write_text(json.dumps({"version": 1, "requests": results.requests}), "utf-8")


if __name__ == "__main__":
    run(main)

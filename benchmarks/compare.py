"""Time Windlass and llama.cpp one after the other, and print the ratios.

Flags that it does not know go to benchmarks.peer.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.peer_cases import MIB, Case, add_case_flags, read_cases, vram_used


def json_lines(*arguments: object, echo: bool = False) -> list[dict[str, Any]]:
    """With `echo`, lines are shown as they come, so that a run cut short still tells something."""
    command, rows = [sys.executable, *map(str, arguments)], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if echo:
                print(line, end="", flush=True)
            if line.startswith("{"):
                rows.append(json.loads(line))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return rows


@contextmanager
def vram_samples(enabled: bool) -> Iterator[list[int]]:
    """All that the driver reports for the first card, ten times a second."""
    samples, stop = [0], threading.Event()
    if enabled:

        def sample(idle: int) -> None:
            while not stop.wait(0.1):
                samples.append(vram_used() - idle)

        threading.Thread(target=sample, args=(vram_used(),), daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()


def time_windlass(model: str, case: Case, profile: bool) -> dict[str, Any]:
    flags = ["--vram-gib", case.vram_gib, "--threads", case.threads, *["--profile"] * profile]
    flags += "--workloads", ",".join(case.workloads)
    with tempfile.TemporaryDirectory() as folder, vram_samples(case.vram_gib > 0) as samples:
        ids = Path(folder, "ids.json")
        (row,) = json_lines("-m", "engine.bench", model, *flags, "--json", "--ids", ids)
        requests = json.loads(ids.read_text())["requests"]
    on_walk = all(
        token == request["last_prompt_id"] + step
        for request in requests
        for step, token in enumerate(request["ids"], 1)
    )
    named = {"vram_gib": case.vram_gib, "threads": case.threads, "setting": "Windlass"}
    return named | row | {"on_walk": on_walk, "vram_mib": max(samples) // MIB}


def print_ratios(case: Case, ours: dict[str, Any], peers: list[dict[str, Any]], tune: bool) -> None:
    same = [r for r in peers if (r["vram_gib"], r["threads"]) == (case.vram_gib, case.threads)]
    for workload in case.workloads:
        rows = [row for row in same if workload in row]
        rates = {"default": [row[workload] for row in rows if "default" in row["setting"]]}
        if tune:
            rates["best"] = [row[workload] for row in rows if row.get("fits", True)]
        ratios = (f"{ours[workload] / max(r):.2f} x {name}" for name, r in rates.items() if r)
        where = f"{case.vram_gib:g} GiB, {case.threads} threads"
        print(f"{where}, {workload}: {ours[workload]:,.1f} tokens/s", *ratios, sep=", ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a GGUF file")
    add_case_flags(parser, vram_gib=0, workloads="decode,prefill512")
    parser.add_argument("--tune", action="store_true", help="also find llama.cpp's best settings")
    parser.add_argument("--walk", action="store_true", help="check a make_model.py file's output")
    parser.add_argument("--profile", action="store_true", help="as in engine.bench")
    args, peer_flags = parser.parse_known_args()

    cases, ours = read_cases(args), []
    for case in cases:
        profile = args.profile and bool(case.among("decode", "decode32k"))
        ours.append(time_windlass(args.model, case, profile))
        print(json.dumps(ours[-1]), flush=True)
    peer_flags += [*(f"--case={case}" for case in cases), *["--tune"] * args.tune]
    peers = json_lines("-m", "benchmarks.peer", args.model, *peer_flags, echo=True)
    for case, row in zip(cases, ours, strict=True):
        print_ratios(case, row, peers, args.tune)
    if args.walk and not all(row["on_walk"] for row in (*ours, *peers)):
        raise SystemExit("A run left the walk, so its speed means nothing.")
    if any(row["vram_mib"] > row["vram_gib"] * 1024 for row in ours):
        raise SystemExit("Windlass went past the VRAM budget.")


if __name__ == "__main__":
    main()

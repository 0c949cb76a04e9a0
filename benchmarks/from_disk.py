"""Time Windlass and llama.cpp on the CPU, with room in RAM for only part of a model. For Linux.

    python -m benchmarks.from_disk qwen3-30b.gguf

A ballast process takes the rest of RAM. Each run is a process of its own that starts with none of
the model in the file cache, reads a prompt of 512 tokens and then decodes.
"""

import argparse
import json
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare import json_lines
from benchmarks.peer_cases import Case
from engine.measurement.disk import measure_disk
from engine.placement.sizes import GIB, MIB

PROMPT, CONTEXT = range(512), 2048
# Whether it uses flash attention, and its threads for each core. By default it would repack the
# experts into more RAM than there is. Surplus threads can fault pages in while the others compute.
PEER_SETTINGS = {
    "--no-repack": (True, 1),
    "--no-repack -fa off": (False, 1),
    "--no-repack, 2 threads a core": (True, 2),
}
Row = dict[str, Any]


def hold_ballast(room: int) -> None:
    pieces = []
    while (excess := psutil.virtual_memory().available - room) > 8 * MIB:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        pieces.append(mmap.mmap(-1, min(excess, 256 * MIB), flags))
    print(flush=True)
    sys.stdin.read()


def run_windlass(args: argparse.Namespace) -> Row:
    from engine import Engine, Settings

    started = time.perf_counter()
    with Engine(args.model, Settings("cpu", args.threads, context=CONTEXT)) as engine:
        loaded = time.perf_counter()
        stream = engine.generate(
            list(PROMPT), max_tokens=args.tokens + 1, temperature=0, ignore_end=True, logprobs=0
        )
        stream.read()
        return {
            "load_seconds": loaded - started,
            "prefill": stream.usage.prompt_rate,
            "decode": stream.usage.reply_rate,
            "table": engine.placement.table(),
            "output": [(each.token, each.logprob) for each in stream.logprobs],
        }


def run_peer(args: argparse.Namespace) -> Row:
    from benchmarks.peer_context import Context, load, start_backend

    flash, threads = PEER_SETTINGS[args.role]
    case = Case(0, threads * args.threads, ("decode",))
    started = time.perf_counter()
    start_backend()
    with (
        load(str(args.model), gpu=False, repack=False) as model,
        Context(model, case, flash=flash, tokens=CONTEXT) as context,
    ):
        loaded = time.perf_counter()
        prefill, decode = context.request(PROMPT, args.tokens)
        return {"load_seconds": loaded - started, "prefill": prefill, "decode": decode}


def command(role: str) -> list[str]:
    return ["-m", __spec__.name, *sys.argv[1:], f"--role={role}"]


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def ballast() -> Iterator[None]:
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, *command("ballast")], stdin=pipe, stdout=pipe) as held:
        if not (held.stdout and held.stdout.readline()):
            raise SystemExit("The ballast process failed.")
        yield


def measure(model: Path, name: str, role: str) -> Row:
    evict(model)
    read, swapped = psutil.disk_io_counters(), psutil.swap_memory().sout
    (row,) = json_lines(*command(role))
    row["prefill with loading"] = 1 / (1 / row["prefill"] + row["load_seconds"] / len(PROMPT))
    after = psutil.disk_io_counters()
    assert read and after
    print(
        f"{name:<42} load {row['load_seconds']:5.1f} s, prefill {row['prefill']:6.1f}, decode "
        f"{row['decode']:5.2f} tokens/s; {(after.read_bytes - read.read_bytes) / 1e9:.1f} GB read, "
        f"{(psutil.swap_memory().sout - swapped) / 1e9:.1f} GB swapped",
        flush=True,
    )
    return row


def compare(args: argparse.Namespace) -> None:
    model = args.model
    evict(model)
    print(f"The disk's limit: {measure_disk(model, 5) / 1e9:.2f} GB/s", flush=True)
    whole = measure(model, "Windlass, with all of RAM", "windlass")
    if "from disk" in whole["table"]:
        raise SystemExit("The whole model must fit in RAM, for an output to compare with.")
    evict(model)
    with ballast():
        room = psutil.virtual_memory().available
        print(f"Room for {room / GIB:.1f} of the model's {model.stat().st_size / GIB:.1f} GiB")
        ours = measure(model, "Windlass", "windlass")
        print(ours["table"])
        same = ours["output"] == whole["output"]
        print(f"Tokens and log-probabilities are {'unchanged' if same else 'DIFFERENT'}.")
        best = dict.fromkeys(("prefill", "decode", "prefill with loading"), 0.0)
        for setting in list(PEER_SETTINGS)[: args.peer_settings]:
            row = measure(model, f"llama.cpp {setting}", setting)
            best = {name: max(rate, row[name]) for name, rate in best.items()}
            ratios = (f"{name} {ours[name] / rate:.2f}" for name, rate in best.items())
            print(f"Windlass over llama.cpp's best so far: {', '.join(ratios)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="one GGUF file")
    parser.add_argument("--share", type=float, default=0.5, help="of the file that RAM can hold")
    parser.add_argument("--tokens", type=int, default=128, help="to decode")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--peer-settings", type=int, default=len(PEER_SETTINGS), help="how many")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role is None:
        compare(args)
    elif args.role == "ballast":
        hold_ballast(int(args.share * args.model.stat().st_size))
    else:
        print(json.dumps(run_windlass(args) if args.role == "windlass" else run_peer(args)))


if __name__ == "__main__":
    main()

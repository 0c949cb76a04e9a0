"""What a token costs on one, two and three machines, which are network namespaces of this one.

    python -m benchmarks.several_machines [MODEL] [--delay-ms 1]

It exits with 1 if a token costs more than one round trip for each machine on top of one machine's.
"""

import argparse
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import psutil

from tests.hosts.lab import Lab, ask
from tests.tiny_models import tiny_model

# Tokens of a reply. Some short ones escape whatever else the machine is doing.
SHORT, LONG = 8, 32
_ALL_PROTOCOLS, _SOL_PACKET, _VNET_HEADER, _IGNORE_OUTGOING = 3, 263, 15, 23
_VNET_BYTES = 10


def delaying_switch(count: int, seconds: float) -> None:
    """For a kernel without netem. Each frame's header carries its offloads across."""
    ports = []
    for rank in range(count):
        port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS))
        port.setsockopt(_SOL_PACKET, _VNET_HEADER, 1)
        port.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, 1)
        port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
        port.bind((f"port{rank}", 0))
        ports.append(port)
    print("switching", flush=True)
    held: deque[tuple[float, socket.socket, bytes]] = deque()
    homes: dict[bytes, socket.socket] = {}
    while True:
        wait = max(0.0, held[0][0] - time.perf_counter()) if held else None
        for port in select.select(ports, [], [], wait)[0]:
            frame = port.recv(1 << 17)
            target, source = (frame[_VNET_BYTES + at :][:6] for at in (0, 6))
            homes[source] = port
            ways = [homes[target]] if target in homes else [p for p in ports if p is not port]
            held += ((time.perf_counter() + seconds, way, frame) for way in ways)
        while held and held[0][0] <= time.perf_counter():
            _, way, frame = held.popleft()
            way.send(frame)


def add_delay(lab: Lab, milliseconds: float) -> str:
    """To every packet, each way. Return what adds it."""
    ranks = range(len(lab.machines))
    try:
        for rank in ranks:
            lab.run(lab.switch, f"tc qdisc add dev port{rank} root netem delay {milliseconds}ms")
    except subprocess.CalledProcessError:
        for rank in ranks:
            lab.cut_off(rank)
        call = f"delaying_switch({len(ranks)}, {milliseconds / 1000})"
        code = f"from benchmarks.several_machines import delaying_switch; {call}"
        lab.python(lab.switch, "-c", code).expect("switching")
        return "a switch in user space"
    return "netem"


def measure(count: int, args: argparse.Namespace) -> tuple[list[int], float]:
    """Print a row, and return the reply and the seconds for each of its tokens."""
    flags = {"devices": "cpu", "threads": args.threads, "context": 2048}
    request = {"prompt": [5, 6, 7], "temperature": 0, "ignore_end": True, "reuse_prefix": False}
    with Lab(count) as lab:
        delay = add_delay(lab, args.delay_ms) if count > 1 and args.delay_ms else "-"
        words = [word for name, value in flags.items() for word in (f"--{name}", value)]
        followers = [lab.follower(rank, args.model, *words) for rank in range(1, count)]
        leader = lab.leader(args.model, **flags, **({} if followers else {"machines": None}))
        leader.expect("LOADED")

        def best(figure: str, runs: int, *requests: dict[str, object]) -> float:
            return min(ask(leader, *requests)[0][figure] for _ in range(runs))

        short, long = (request | {"max_tokens": tokens} for tokens in (1 + SHORT, LONG))
        reply = ask(leader, long)[0]["tokens"]
        token = best("reply_seconds", args.runs, short) / SHORT
        together = 6 * LONG / best("seconds", 2, *[long] * 6)
        prompt = {"prompt": [5 + n % 200 for n in range(args.prompt)], "max_tokens": 1}
        prefill = args.prompt / best("seconds", 2, request | prompt)
        workers = (psutil.Process(each.pid).children()[0] for each in (leader, *followers))
        ram = " + ".join(f"{worker.memory_info().rss >> 20:,}" for worker in workers)
    print(f"| {count} | {token * 1e3:.2f} | {together:.0f} | {prefill:.0f} | {ram} | {delay} |")
    return reply, token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a file or folder (default: a tiny model)")
    parser.add_argument("--delay-ms", type=float, default=1.0, help="each way")
    parser.add_argument("--threads", type=int, default=1, help="on each machine")
    parser.add_argument("--prompt", type=int, default=2000, help="tokens")
    parser.add_argument("--runs", type=int, default=100, help="of short replies; the best counts")
    args = parser.parse_args()
    print("| Machines | ms a token | Six replies, tokens/s | Prefill, tokens/s | MiB | Delay by |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        args.model = args.model or tiny_model(num_hidden_layers=6).write_safetensors(Path(folder))
        (expected, alone), *others = (measure(count, args) for count in (1, 2, 3))
    failed = False
    for count, (reply, seconds) in enumerate(others, 2):
        failed |= reply != expected
        print(f"{count} machines: {'the same' if reply == expected else 'ANOTHER'} reply", end="")
        if args.delay_ms:
            trips = (seconds - alone) / (2e-3 * args.delay_ms)
            failed |= trips > count
            print(f", and {trips:.2f} round trips more for a token", end="")
        print()
    sys.exit(failed)


if __name__ == "__main__":
    main()

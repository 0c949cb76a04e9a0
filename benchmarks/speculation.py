"""Time replies with and without speculation: two that edit code, and one in prose.

    python -m benchmarks.speculation MODEL.gguf [--peer LLAMA_SERVER] [flags of engine.serve]

The prompts have Granite's template. The peer runs on the CPU. Times are the client's, for a prompt
that is cached already. Servers that are compared run in turns, so that both meet the same load.
"""

import argparse
import statistics
from contextlib import ExitStack

import psutil

from benchmarks.server import timed
from benchmarks.server_client import WINDLASS, Server, serving

TURN = "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
TURN += "<|start_of_role|>assistant<|end_of_role|>"
CODE = """
def load_orders(path):
    orders = []
    with open(path, newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            orders.append(Order(row["customer"], row["product"], int(row["quantity"])))
    return orders


def total_by_customer(orders, prices):
    totals = collections.defaultdict(float)
    for order in orders:
        totals[order.customer] += order.quantity * prices[order.product]
    return dict(totals)


def best_customers(orders, prices, count):
    totals = total_by_customer(orders, prices)
    return sorted(totals, key=totals.get, reverse=True)[:count]


def print_report(orders, prices):
    totals = total_by_customer(orders, prices)
    for customer in best_customers(orders, prices, 10):
        print(f"{customer:<30}{totals[customer]:>12.2f}")
"""
PROMPTS = {
    "Two edits": TURN.format(
        f"```python{CODE}```\n\nRewrite this code so that the report shows the best 5 customers, "
        "and the file is read as latin-1. Print all of it."
    ),
    "A renaming": TURN.format(
        f"```python{CODE}```\n\nRewrite this code with `orders` renamed to `purchases`."
    ),
    "Prose": TURN.format("Write a long story about a lighthouse keeper who finds an old map."),
}
REPLY_TOKENS, CONTEXT = 224, 4096


def compare(name: str, commands: dict[str, list[object]], rounds: int, cpu_time: bool) -> None:
    """The first command is the one with no speculation."""
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(*command)) for command in commands.values()]
        for task, prompt in PROMPTS.items():
            for server in servers:
                timed(server, prompt, 1, cached=True)
            runs = [[reply(server, prompt, cpu_time) for server in servers] for _ in range(rounds)]
            rates = [statistics.median(run[at][0] for run in runs) for at in range(len(servers))]
            for at, setting in enumerate(commands):
                same = all(run[at][1] == runs[0][0][1] for run in runs)
                cells = task, name, setting, f"{rates[at]:.1f}", f"{rates[at] / rates[0]:.2f}"
                print("|", " | ".join([*cells, "yes" if same else "no"]), "|", flush=True)


def reply(server: Server, prompt: str, cpu_time: bool) -> tuple[float, str]:
    before = cpu_seconds(server)
    seconds, result = timed(server, prompt, REPLY_TOKENS, cached=True)
    return REPLY_TOKENS / (cpu_seconds(server) - before if cpu_time else seconds), result.text


def cpu_seconds(server: Server) -> float:
    front = psutil.Process(server.pid)
    return float(sum(sum(each.cpu_times()[:2]) for each in (front, *front.children(True))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--peer", metavar="FILE", help="llama-server; Windlass then uses the CPU")
    # Its other kinds keep n-grams from earlier requests, and so would replay the round before.
    parser.add_argument("--peer-types", nargs="+", default=["ngram-simple", "ngram-map-k"])
    parser.add_argument("--draft-model", metavar="MODEL", help="for Windlass alone")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args, flags = parser.parse_known_args()
    ours = [*WINDLASS, args.model, "--threads", args.threads, "--context", CONTEXT, *flags]
    ours += ["--devices", "cpu"] if args.peer else []
    drafting = ["--draft-model", args.draft_model] if args.draft_model else []

    print("| Reply | Engine | Speculation | Tokens/s | Speed-up | Same text |\n" + "|---" * 6 + "|")
    plain = [*ours, "--draft-tokens", 0]
    compare("Windlass", {"none": plain, "default": [*ours, *drafting]}, args.rounds, args.cpu_time)
    if args.peer:
        peer = [args.peer, "-m", args.model, "-t", args.threads, "-ngl", 0, "-c", CONTEXT]
        kinds = {kind: [*peer, "--spec-type", kind] for kind in ("none", *args.peer_types)}
        compare("llama.cpp", kinds, args.rounds, args.cpu_time)


if __name__ == "__main__":
    main()

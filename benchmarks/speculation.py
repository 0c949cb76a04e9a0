"""Time replies with and without speculation: one that edits code, and one in prose.

    python -m benchmarks.speculation MODEL.gguf [--peer LLAMA_SERVER] [flags of engine.serve]

The prompts have Granite's template. The peer runs on the CPU. Times are the client's, for a prompt
that is cached already. Servers that are compared run in turns, so that both meet the same load.
"""

import argparse
import statistics
from contextlib import ExitStack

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
    "Code edit": TURN.format(
        f"```python{CODE}```\n\nRewrite this code with `orders` renamed to `purchases`."
    ),
    "Prose": TURN.format("Write a long story about a lighthouse keeper who finds an old map."),
}
REPLY_TOKENS, CONTEXT = 224, 4096


def compare(name: str, commands: dict[str, list[object]], rounds: int) -> None:
    """The first command is the one with no speculation."""
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(*command)) for command in commands.values()]
        for task, prompt in PROMPTS.items():
            for server in servers:
                timed(server, prompt, 1, cached=True)
            runs = [[reply(server, prompt) for server in servers] for _ in range(rounds)]
            rates = [statistics.median(run[at][0] for run in runs) for at in range(len(servers))]
            for at, setting in enumerate(commands):
                same = all(run[at][1] == runs[0][0][1] for run in runs)
                cells = task, name, setting, f"{rates[at]:.1f}", f"{rates[at] / rates[0]:.2f}"
                print("|", " | ".join([*cells, "yes" if same else "no"]), "|", flush=True)


def reply(server: Server, prompt: str) -> tuple[float, str]:
    seconds, result = timed(server, prompt, REPLY_TOKENS, cached=True)
    return REPLY_TOKENS / seconds, result.text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--peer", metavar="FILE", help="llama-server; Windlass then uses the CPU")
    # Its other kinds keep n-grams from earlier requests, and so would replay the round before.
    parser.add_argument("--peer-types", nargs="+", default=["ngram-simple", "ngram-map-k"])
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    ours = [*WINDLASS, args.model, "--threads", args.threads, "--context", CONTEXT, *flags]
    ours += ["--devices", "cpu"] if args.peer else []

    print("| Reply | Engine | Speculation | Tokens/s | Speed-up | Same text |\n" + "|---" * 6 + "|")
    compare("Windlass", {"none": [*ours, "--draft-tokens", 0], "default": ours}, args.rounds)
    if args.peer:
        peer = [args.peer, "-m", args.model, "-t", args.threads, "-ngl", 0, "-c", CONTEXT]
        kinds = {kind: [*peer, "--spec-type", kind] for kind in ("none", *args.peer_types)}
        compare("llama.cpp", kinds, args.rounds)


if __name__ == "__main__":
    main()

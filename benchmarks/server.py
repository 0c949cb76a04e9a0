"""Time the server: one stream against engine.bench, many streams, and a repeated long prompt.

    python -m benchmarks.server MODEL.gguf [--peer LLAMA_SERVER] [flags of engine.serve]

The peer runs on the CPU. Times are the client's, so they include HTTP.
"""

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from benchmarks.compare import json_lines
from benchmarks.server_client import WINDLASS, Reply, Server, serving
from engine.measurement.workloads import USUAL, context_for, plan_trials

Prompt: TypeAlias = str | list[int]

REPLY_TOKENS = 128
PEER_SETTINGS = ("-fa on", "-fa off", "-fa off --no-repack")
TOPICS = ("tides", "bread", "chess", "compilers", "jazz", "glaciers", "taxes", "bees")
FORMS = ("an essay", "a story", "a lecture", "a dialogue")


def timed(server: Server, prompt: Prompt, tokens: int, cached: bool) -> tuple[float, Reply]:
    began = time.perf_counter()
    reply = server.complete(prompt=prompt, max_tokens=tokens, stream=True, cache_prompt=cached)
    seconds = time.perf_counter() - began
    if reply.usage.get("completion_tokens") != tokens:
        raise SystemExit(f"A reply was cut short: {reply}")
    return seconds, reply


def one_stream(server: Server) -> float:
    """The decode workload of engine.bench. With the prompt cached, each token is one such step."""
    for trial in plan_trials(["decode"]):
        timed(server, list(trial.prompt), 1, cached=False)
        seconds, _ = timed(server, list(trial.prompt), trial.decode_steps + 1, cached=True)
    return (trial.decode_steps + 1) / seconds


def total_rate(server: Server, streams: int, walk: bool, tokens: int = REPLY_TOKENS) -> float:
    """Tokens a second from the first request to the last token, prompts included."""
    prompts: Sequence[Prompt] = [
        list(range(start := 16000 * n // streams, start + 16))
        if walk
        else f"Here is {FORMS[n // 8 % 4]} on {TOPICS[n % 8]}, in {n + 3} long paragraphs.\n\n"
        for n in range(streams)
    ]
    began = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(lambda prompt: timed(server, prompt, tokens, cached=False), prompts))
    return streams * tokens / (time.perf_counter() - began)


def scaling(server: Server, name: str, counts: list[int], walk: bool) -> dict[int, float]:
    rates = {}
    for streams in counts:
        total_rate(server, streams, walk, tokens=8)
        rates[streams] = total_rate(server, streams, walk)
        print(f"{name}, {streams} at once: {rates[streams]:,.1f} tokens/s", flush=True)
    return rates


def repeat_long_prompt(server: Server) -> None:
    prompt = list(plan_trials(["prefill8k"])[-1].prompt)
    cold, _ = timed(server, prompt, 1, cached=False)
    warm, reply = timed(server, prompt, 1, cached=True)
    print(
        f"{len(prompt):,} tokens: cold {cold:.2f} s, repeated {warm:.3f} s ({warm / cold:.2%}), "
        f"with {reply.cached_tokens:,} cached",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--peer", metavar="FILE", help="llama-server; Windlass then uses the CPU")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--streams", default="1,8", help="how many at once, such as 1,4,8,32")
    parser.add_argument("--walk", action="store_true", help="token ids, for a make_model.py file")
    args, flags = parser.parse_known_args()
    counts = [int(count) for count in args.streams.split(",")]
    ours = [args.model, "--threads", args.threads, "--context", context_for(USUAL)]
    ours += ["--draft-tokens", 0, *flags]  # neither engine.bench nor the peer speculates
    ours += ["--devices", "cpu"] if args.peer else []

    (bench,) = json_lines("-m", "engine.bench", *ours, "--workloads", "decode", "--json")
    with serving(*WINDLASS, *ours) as server:
        rate = one_stream(server)
        share = f"{rate / bench['decode']:.1%} of engine.bench's {bench['decode']:,.1f}"
        print(f"One stream: {rate:,.1f} tokens/s, {share}", flush=True)
        rates = scaling(server, "Windlass", counts, args.walk)
        repeat_long_prompt(server)
    if not args.peer:
        return
    peer = [args.peer, "-m", args.model, "-t", args.threads, "-ngl", 0, "-c", context_for(USUAL)]
    peers = []
    for setting in PEER_SETTINGS:
        with serving(*peer, "-np", max(counts), *setting.split()) as server:
            peers.append(scaling(server, f"llama-server {setting}", counts, args.walk))
    for streams, rate in rates.items():
        print(f"{streams} at once: {rate / max(each[streams] for each in peers):.2f} x its best")


if __name__ == "__main__":
    main()

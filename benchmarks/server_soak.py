"""Many clients that come and go at random, on a server whose worker is killed now and then.

    python -m benchmarks.server_soak [--seconds 600] [flags of engine.serve]

Each reply must be a cold run's, or else a clear error around a kill, and memory must stay flat.
The model is tiny and the caches are small, so that every tier overflows all the time.
"""

import argparse
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.server_client import WINDLASS, Reply, Server, serving
from engine.checkpoint import open_checkpoint
from engine.models import build_decoder
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from engine.text import load_tokenizer

MIB = 1 << 20
CONTEXT, LONGEST_PROMPT = 1024, 700
DISK_MIB = 16
SERVER_FLAGS = (
    *("--devices", "cpu", "--threads", 1, "--context", CONTEXT, "--kv-tokens", 4096),
    *("--step-tokens", 256, "--cache-ram-gib", 4 / 1024, "--cache-disk-gib", DISK_MIB / 1024),
)
# Logits differ by less than this between batches of different shapes.
ROUNDING = 0.005
# Kills come in the first third, so that a leak in the last worker has time to show.
KILLS_END, MEMORY_BASELINE = 1 / 3, (0.5, 0.6)


class Reference:
    """The model with no server, batches or cache."""

    def __init__(self, path: Path) -> None:
        checkpoint = open_checkpoint(str(path))
        decoder, tokenizer = build_decoder(checkpoint), load_tokenizer(checkpoint)
        self._plan = Plan(CONTEXT, ThreadPlan(1), step_tokens=CONTEXT, step_outputs=CONTEXT)
        self._runner = ModelRunner(decoder, self._plan)
        self._ids = {tokenizer.decode([id]): id for id in range(decoder.vocabulary_size)}
        self._lock = threading.Lock()

    def check(self, prompt: list[int], count: int, reply: Reply) -> list[int]:
        """Each token must be the likeliest, with the right probability. Return their ids."""
        if not (
            reply.usage.get("completion_tokens") == count == len(reply.tokens)
            and reply.text == "".join(reply.tokens)
        ):
            raise AssertionError(f"Not the {count} tokens that were asked for: {reply}")
        tokens = [self._ids[text] for text in reply.tokens]
        span = Span(prompt + tokens[:-1], 0, range(self._plan.kv_pages), count)
        with self._lock:
            rows = self._runner.step([span]).copy()
        rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
        chosen = rows[range(count), tokens]
        errors = np.maximum(abs(chosen - reply.logprobs), rows.max(axis=1) - chosen)
        if not errors.max() < ROUNDING:
            raise AssertionError(f"A wrong answer, off by {errors.max()}: {reply}")
        return tokens


class Soak:
    def __init__(self, server: Server, reference: Reference) -> None:
        self.server = server
        self.reference = reference
        self.over = threading.Event()
        self.last_outage = 0.0  # when the server last had no worker
        self.answered = 0
        self.memory: list[tuple[float, int]] = []

    def client(self, seed: int) -> Counter[str]:
        rng, conversation = random.Random(seed), list[int]()
        outcomes = Counter[str]()
        try:
            while not self.over.is_set():
                conversation = next_prompt(rng, conversation)
                outcomes[self._request(rng, conversation)] += 1
        finally:
            self.over.set()
        return outcomes

    def watch(self, seconds: float, kills: int) -> None:
        began, killed, answered = time.monotonic(), 0, 0
        while not self.over.wait(min(1, seconds / 50)):
            elapsed = (time.monotonic() - began) / seconds
            if killed < kills and elapsed > KILLS_END * (killed + 1) / kills:
                self._kill_a_worker(killed)
                killed, answered = killed + 1, self.answered
            front = psutil.Process(self.server.pid)
            with suppress(psutil.NoSuchProcess):
                family = front, *front.children()
                self.memory.append((elapsed, sum(each.memory_info().rss for each in family)))
            if elapsed > 1 and killed == kills and self.answered > answered:
                return

    def memory_mib(self, start: float, stop: float) -> float:
        sizes = [size for at, size in self.memory if start <= at <= stop]
        return statistics.median(sizes or [self.memory[-1][1]]) / MIB

    def _request(self, rng: random.Random, conversation: list[int]) -> str:
        body = {"prompt": conversation, "stream": rng.random() < 0.7, "logprobs": 0}
        if rng.random() < 0.3:
            self.server.abandon(rng.random() ** 3, max_tokens=CONTEXT - LONGEST_PROMPT, **body)
            return "abandoned"
        began, count = time.monotonic(), rng.randint(1, 150)
        reply = self.server.complete(max_tokens=count, **body)
        if reply.error is None:
            conversation += self.reference.check(conversation, count, reply)
            self.answered += 1
            return "right"
        if began > self.last_outage or "worker" not in reply.error or 200 < reply.status < 500:
            raise AssertionError(f"An error with no cause, or an unclear one: {reply}")
        return "clear errors"

    def _kill_a_worker(self, number: int) -> None:
        while not (status := self.server.get("/status")[1])["statistics"]["running"]:
            if self.over.wait(0.01):
                return
        self.last_outage, pids = float("inf"), status["pids"]
        psutil.Process(pids[number % len(pids)]).kill()
        while not self.over.wait(0.05) and self.server.get("/status")[1]["pids"] == pids:
            pass
        while not self.over.wait(0.05) and self.server.get("/health")[0] != 200:
            pass
        self.last_outage = time.monotonic()


def next_prompt(rng: random.Random, last: list[int]) -> list[int]:
    """A later turn, a retry, an edit, or a new conversation with one of a few system prompts."""
    new = [rng.randrange(40, 200) for _ in range(rng.randint(1, 120))]
    prompt = rng.choice([last + new, last + new, last, last[: rng.randint(0, len(last))] + new])
    if last and len(prompt) <= LONGEST_PROMPT:
        return prompt
    system = random.Random(rng.randrange(4))
    return [system.randrange(40, 200) for _ in range(system.randint(50, 300))] + new


def run(soak: Soak, clients: int, seconds: float, kills: int) -> Counter[str]:
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(soak.client, seed) for seed in range(clients)]
        try:
            soak.watch(seconds, kills)
        finally:
            soak.over.set()
    return sum((future.result() for future in futures), Counter[str]())


def main() -> None:
    from tests.tiny_models import tiny_model

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--allowed-growth-mib", type=float, default=16)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        model, cache = Path(folder, "tiny.gguf"), Path(folder, "cache")
        tiny_model(talkative=True).write_gguf(model)
        with serving(*WINDLASS, model, *SERVER_FLAGS, "--cache-dir", cache, *flags) as server:
            soak = Soak(server, Reference(model))
            outcomes = run(soak, args.clients, args.seconds, args.kills)
            deadline = time.monotonic() + 30
            while (status := server.get("/status")[1]["statistics"])["kv_used_tokens"]:
                if time.monotonic() > deadline:
                    raise SystemExit(f"Work goes on for clients that have left: {status}")
                time.sleep(0.05)
        disk_mib = sum(path.stat().st_size for path in cache.rglob("*.kv")) / MIB
    before, after = soak.memory_mib(*MEMORY_BASELINE), soak.memory_mib(0.9, 2)
    print(f"Requests: {dict(outcomes)}\nServer: {status['totals']}")
    print(f"Memory: {before:.1f} MiB, then {after:.1f} MiB. Disk: {disk_mib:.1f} MiB")
    if after > before + args.allowed_growth_mib or disk_mib > DISK_MIB:
        raise SystemExit("Memory or the cache folder grew.")
    if status["totals"]["restarts"] != args.kills:
        raise SystemExit("The server did not restart once for each kill.")


if __name__ == "__main__":
    main()

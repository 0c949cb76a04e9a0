"""Mean KL divergence from the float32 original, for Windlass and llama.cpp on one GGUF file."""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics

import llama_cpp as ll
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine.checkpoint import open_checkpoint
from engine.layers.deferral import defer_experts
from engine.models import build_decoder
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots, tokens_before

# A passage is this many tokens of prefill, then as many decoded one at a time.
HALF = 256

Logits = Callable[[list[int]], np.ndarray]


def passages(original: str, count: int) -> list[list[int]]:
    """The starts of the longest chapters of Python's own language reference."""
    tokenizer = AutoTokenizer.from_pretrained(original)
    chapters = sorted(set(topics.values()), key=len, reverse=True)[:count]
    return [tokenizer.encode(chapter[:8000])[: 2 * HALF] for chapter in chapters]


def windlass(path: str, threads: int, deferred: int = 0) -> Logits:
    decoder = defer_experts(build_decoder(open_checkpoint(path)), deferred)
    plan = Plan(2 * HALF, ThreadPlan(threads), step_outputs=HALF)
    runner, pages = ModelRunner(decoder, plan), range(plan.kv_pages)

    def logits(ids: list[int]) -> np.ndarray:
        spans = [Span(ids[:HALF], 0, pages, HALF)]
        spans += [
            Span(
                [ids[i]],
                i,
                pages,
                1,
                StateSlots.in_turn(i - HALF + 1),
                before=tokens_before(ids, i),
            )
            for i in range(HALF, len(ids))
        ]
        return np.vstack([runner.step([span]).copy() for span in spans])

    return logits


def llama_cpp(path: str, threads: int) -> Logits:
    model = ll.Llama(
        path,
        n_ctx=2 * HALF,
        n_threads=threads,
        n_threads_batch=threads,
        logits_all=True,
        verbose=False,
    )

    def logits(ids: list[int]) -> np.ndarray:
        model.reset()
        for step in (ids[:HALF], *([token] for token in ids[HALF:])):
            model.eval(step)
        return np.array(model.scores[: len(ids)])

    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", help="a Hugging Face name or folder")
    parser.add_argument("gguf")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument(
        "--deferred", type=int, nargs="+", default=[], help="also measure so many deferred experts"
    )
    args = parser.parse_args()

    original = AutoModelForCausalLM.from_pretrained(args.original, dtype=torch.float32)
    engines = {"Windlass": windlass, "llama.cpp": llama_cpp}
    loaded = {name: load(args.gguf, args.threads) for name, load in engines.items()}
    loaded |= {f"Deferring {n}": windlass(args.gguf, args.threads, n) for n in args.deferred}
    divergences: dict[str, list[np.ndarray]] = {name: [] for name in loaded}
    for ids in passages(args.original, args.passages):
        with torch.no_grad():
            truth = original(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        for name, logits in loaded.items():
            guess = torch.from_numpy(logits(ids)).double().log_softmax(-1)
            divergences[name].append((truth.exp() * (truth - guess)).sum(-1).numpy())

    for name, rows in divergences.items():
        values = np.stack(rows)
        print(
            f"{name}: {values.mean():.5f} over {values.size} tokens "
            f"(prefill {values[:, :HALF].mean():.5f}, decode {values[:, HALF:].mean():.5f})"
        )


if __name__ == "__main__":
    main()

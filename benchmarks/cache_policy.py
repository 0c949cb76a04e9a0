"""Replay a real model's routing of real text through cache policies, and print their hit rates.

python -m benchmarks.cache_policy granite-Q4_K_M.gguf
"""

import argparse
import inspect
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import numpy as np

from engine.checkpoint import open_checkpoint
from engine.kernels.cpu import CpuOps
from engine.kernels.gpu.cache import policy
from engine.kernels.ops import ExpertShare
from engine.kernels.paging import NEAR_MISS, ranked_experts
from engine.layers.base import Allotment
from engine.layers.feed_forward import MixtureOfExperts
from engine.models import build_decoder
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.inputs import StepShape
from engine.runtime.stages import MiddleStage
from engine.runtime.step import Span
from engine.text import load_tokenizer

PASSAGE, WARM_UP = 1024, 200
# Each gives, token by token, what every layer's experts are worth.
Policy = Callable[[np.ndarray, np.ndarray], Iterator[np.ndarray]]


class Recorder(CpuOps):
    """Keeps the input of every mixture."""

    inputs: list[np.ndarray]

    def mix_experts(self, x: np.ndarray, *arguments: object, **options: object) -> None:  # type: ignore[override]
        self.inputs.append(np.empty_like(x))
        self.download(x, self.inputs[-1])
        super().mix_experts(x, *arguments, **options)  # type: ignore[arg-type]


def record(path: str, threads: int) -> tuple[np.ndarray, np.ndarray, int]:
    """[tokens, layers, experts] logits; the same from the layer before's input; and top_k."""
    checkpoint = open_checkpoint(path)
    decoder, tokenizer = build_decoder(checkpoint), load_tokenizer(checkpoint)
    plan, cpu = (
        Plan(PASSAGE, ThreadPlan(threads), step_tokens=PASSAGE),
        Recorder(threads, (), PASSAGE),
    )
    stage, embed = (
        MiddleStage(cpu, decoder, plan),
        cpu.row_reader(decoder.embedding, decoder.embedding_scale),
    )
    for block in decoder.blocks:
        count = block.experts.count if block.experts else 0
        stage.load(block, Allotment(plan.kv_pages, ExpertShare(range(count))))
    layers = [
        b.feed_forward for b in decoder.blocks if isinstance(b.feed_forward, MixtureOfExperts)
    ]
    routers = [cpu.dequantise(layer.router).T for layer in layers][1:]
    true, early = [], []
    for text in topics["specialnames"], inspect.getsource(argparse)[4000:], topics["execmodel"]:
        ids = tokenizer.encode(text[: 9 * PASSAGE])[:PASSAGE]
        spans = [Span(ids, 0, range(plan.kv_pages), 0)]
        shape, cpu.inputs = StepShape.of(spans, plan), []
        embed(np.array(ids, np.int32), stage.inputs.hidden[: len(ids)])
        stage.inputs.describe(spans, shape)
        stage.run(shape)
        true.append(np.stack([x @ w for x, w in zip(cpu.inputs[1:], routers, strict=True)], 1))
        early.append(np.stack([x @ w for x, w in zip(cpu.inputs[:-1], routers, strict=True)], 1))
    return np.concatenate(true), np.concatenate(early), layers[0].top_k


def top(values: np.ndarray, count: int) -> np.ndarray:
    chosen = np.zeros(values.shape, bool)
    np.put_along_axis(chosen, np.argpartition(-values, count - 1)[..., :count], True, -1)
    return chosen


def least_recently_used(logits: np.ndarray, chosen: np.ndarray) -> Iterator[np.ndarray]:
    last = np.zeros(logits.shape[1:])
    for time, used in enumerate(chosen, 1):
        last[used] = time
        yield last


def averages(demands: np.ndarray) -> Iterator[np.ndarray]:
    fast = slow = np.zeros(demands.shape[1:])
    for demand in demands:
        fast = policy.FAST_FADE * fast + (1 - policy.FAST_FADE) * demand
        slow = policy.SLOW_FADE * slow + (1 - policy.SLOW_FADE) * demand
        yield policy.value(fast, slow)


def with_near_misses(logits: np.ndarray, chosen: np.ndarray) -> Iterator[np.ndarray]:
    above = logits - np.where(chosen, logits, np.inf).min(-1, keepdims=True)
    spread = (above * chosen).sum(-1, keepdims=True) / chosen.sum(-1, keepdims=True)
    return averages(0.5 + 0.5 * np.tanh(above / (2 * spread + 1e-9)))


def with_runners_up(logits: np.ndarray, chosen: np.ndarray) -> Iterator[np.ndarray]:
    top_k = int(chosen[0, 0].sum())
    ranked, ranks = ranked_experts(top_k, logits.shape[-1]), np.argsort(np.argsort(-logits))
    near = NEAR_MISS * np.maximum(ranked - ranks, 0) / (ranked - top_k + 1)
    return averages(np.where(chosen, 1, near))


POLICIES: dict[str, Policy] = {
    "LRU": least_recently_used,
    "Two averages of use": lambda logits, chosen: averages(chosen),
    "Windlass: of demand": with_near_misses,
    "From disk: of rank": with_runners_up,
}


def hit_rate(logits: np.ndarray, top_k: int, slots: int, worth: Policy) -> float:
    """Only an expert that a token chose can enter the cache."""
    chosen, hits = top(logits, top_k), []
    held = np.broadcast_to(np.arange(logits.shape[-1]) < slots, logits.shape[1:])
    for used, values in zip(chosen, worth(logits, chosen), strict=True):
        hits.append((held & used).sum() / used.sum())
        held = top(np.where(held | used, values, -1), slots)
    return float(np.mean(hits[WARM_UP:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    logits, early, own_k = record(args.model, args.threads)
    experts = logits.shape[-1]
    print(f"{len(logits):,} tokens, {experts} experts")
    print(f"| Chosen, slots | {' | '.join(POLICIES)} | Foreseen |")
    # Large models choose a far smaller share of their experts, so also replay only the best two.
    for top_k, share in ((own_k, 3 / 8), (2, 1 / 8), (2, 9 / 32), (2, 1 / 2)):
        slots, chosen = round(share * experts), top(logits, top_k)
        rates = [hit_rate(logits, top_k, slots, each) for each in POLICIES.values()]
        rates.append((top(early, top_k) & chosen).sum() / chosen.sum())
        print(f"| {top_k}, {slots} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")


if __name__ == "__main__":
    main()

"""Compare Windlass's logits with llama.cpp's on a file from make_model.py, and follow its walk.

    python benchmarks/make_model.py r1-iq1 r1.gguf --layers 3 --experts 16
    python -m benchmarks.agreement r1.gguf [--gpu-experts N]

llama.cpp runs on the CPU. Most of such a model's logits come from the embedding, so a control
shows how large a fault in attention would look: it is Windlass on the CPU, ignoring positions.
For a model with no rotary positions, it forgets all before each step.
"""

import argparse
from dataclasses import replace
from itertools import pairwise

import llama_cpp as ll
import numpy as np

from benchmarks import peer_context as peer
from benchmarks.peer_cases import Case
from engine.checkpoint import open_checkpoint
from engine.layers.decoder import Decoder
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots

# Tokens in each step: a prompt, more of it after a past, a small batch, and decoding.
STEPS = (12, 70, 4, *[1] * 10)
EDGES = np.cumsum((0, *STEPS)).tolist()
SPANS = [range(start, stop) for start, stop in pairwise(EDGES)]
# The two engines round activations differently, which alone gives 0.5 to 0.65 of the control.
SHARE_OF_CONTROL = 0.8


def windlass(
    decoder: Decoder, threads: int, gpu_experts: int | None, forgets: bool = False
) -> np.ndarray:
    gpu = None
    if gpu_experts is not None:
        gpu = GpuPlan(0, 0, tuple(gpu_experts if block.experts else 0 for block in decoder.blocks))
    plan = Plan(EDGES[-1], ThreadPlan(threads), gpu, step_tokens=max(STEPS))
    runner, pages = ModelRunner(decoder, plan), range(plan.kv_pages)
    spans = (
        Span(ids, ids.start, pages, 1, StateSlots.in_turn(i), before=range(ids.start))
        for i, ids in enumerate(SPANS)
    )
    if forgets:
        spans = (Span(ids, 0, pages, 1) for ids in SPANS)
    return np.vstack([runner.step([span]).copy() for span in spans])


def llama_cpp(path: str, threads: int) -> np.ndarray:
    ll.llama_log_set(peer.quiet, None)
    with (
        peer.load(path, gpu=False, repack=False) as model,
        peer.Context(model, Case(0, threads, ())) as context,
    ):
        return np.vstack([context.logits(ids).copy() for ids in SPANS])


def report(name: str, logits: np.ndarray, theirs: np.ndarray) -> float:
    """Return the median, since rounding sends a few tokens to another expert."""
    errors = np.linalg.norm(logits - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    print(f"{name}: relative difference {np.median(errors):.4f}; by step {errors.round(4)}")
    return float(np.median(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gguf")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--gpu-experts", type=int, help="use the GPU, with N experts of each layer")
    args = parser.parse_args()

    decoder = build_decoder(open_checkpoint(args.gguf))
    ours = windlass(decoder, args.threads, args.gpu_experts)
    theirs = llama_cpp(args.gguf, args.threads)
    difference = report("Windlass", ours, theirs)
    still = replace(decoder.rotary, frequencies=(0.0,) * len(decoder.rotary.frequencies))
    faulty = windlass(replace(decoder, rotary=still), args.threads, None, not still.frequencies)
    control = report("Control", faulty, theirs)
    if ours.argmax(axis=1).tolist() != EDGES[1:]:
        raise SystemExit("Windlass left the walk.")
    if not difference < SHARE_OF_CONTROL * control:
        raise SystemExit("The logits differ by more than rounding explains.")
    print("Windlass follows the walk, and agrees with llama.cpp.")


if __name__ == "__main__":
    main()

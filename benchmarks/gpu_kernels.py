"""Time the GPU's kernels inside graphs, or profile a model's steps. Run from the checkout:

python -m benchmarks.gpu_kernels [--sweep] [--only TEXT]
python -m benchmarks.gpu_kernels --model MODEL [--vram-gib N] [--threads N]
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import astuple, dataclass, field, is_dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from engine.checkpoint import open_checkpoint
from engine.formats import FORMATS
from engine.kernels.gpu.cuda_driver import CudaDriver
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.tiles import Tuning
from engine.kernels.ops import SMALL_STEP
from engine.models import build_decoder
from engine.placement.planner import Request, place
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots, tokens_before
from tests.gpu.catalogue import MODELS, POOL_BYTES, Catalogue, Work
from tests.gpu.offline import aim_at

QWEN = "qwen3-30b"


@dataclass(frozen=True)
class Case:
    op: str
    model: str
    tokens: int
    detail: str | int | tuple[int, int]  # a format, attention's length, or the bits of KV
    changes: dict[str, Any] = field(default_factory=dict)

    def work(self, catalogue: Catalogue) -> Work:
        tuning = Tuning(**self.changes)
        work = getattr(catalogue, self.op)(tuning, MODELS[self.model], self.tokens, self.detail)
        return replace(work, launches=[each for each in work.launches if all(each.grid)])

    def __str__(self) -> str:
        def brief(value: Any) -> str:
            if isinstance(value, tuple):
                return ",".join(map(brief, value))
            return "/".join(map(str, astuple(value)[:5])) if is_dataclass(value) else str(value)

        changes = " ".join(f"{name}={brief(value)}" for name, value in self.changes.items())
        return f"{self.model} {self.op} {self.detail} x{self.tokens} {changes}"


def usual_cases() -> Iterator[Case]:
    for model, tokens in itertools.product((QWEN, "r1"), (1, 4, 512)):
        yield Case("rows", model, tokens, "")
        yield Case("router", model, tokens, "F32")
        yield from (Case(op, model, tokens, "Q4_K") for op in ("qkv", "output", "gated"))
        attention = "attention" if model == QWEN else "latent_attention"
        yield from (Case(attention, model, tokens, length) for length in (1024, 32768))
        formats = ("Q4_K", "Q6_K") if model == QWEN else ("IQ1_S", "IQ2_XXS", "Q4_0")
        yield from (Case("experts", model, tokens, format) for format in formats)
    for model, tokens, bits in itertools.product((QWEN, "r1"), (1, 512), ((8, 8), (6, 4))):
        yield Case("quantised_attention", model, tokens, bits)
    for tokens in 1, 512:
        yield Case("windowed_attention", "gpt-oss", tokens, 128)
        yield Case("wide_attention", "gemma4", tokens, 32768)
    for tokens in 1, 512:
        yield Case("streams", "gemma4", tokens, 4)
        yield from (Case(op, QWEN, tokens, 128) for op in ("delta_rule", "column_decay"))
    sparse = "indexer", "pooled_indexer", "sparse_latent_attention", "sparse_attention"
    for op, tokens in itertools.product((*sparse, "compressed_attention"), (1, 512)):
        yield Case(op, QWEN if op == "sparse_attention" else "r1", tokens, 32768)
    yield from (Case("head", QWEN, 1, format) for format in FORMATS)
    for tokens, format in itertools.product((1, 4, 512), ("EXL3_4_MCG", "EXL3_4_MUL1")):
        yield from (
            Case(op, "qwen3-vl-32b", tokens, format) for op in ("qkv", "output", "gated", "down")
        )
        yield Case("experts", QWEN, tokens, format)
    yield from (Case("head", "qwen3-vl-32b", 1, f"EXL3_{bits}_MUL1") for bits in range(1, 9))


def swept_cases() -> Iterator[Case]:
    def grid(op: str, model: str, tokens: int, detail: str | int, **choices: Any) -> Iterator[Case]:
        for values in itertools.product(*choices.values()):
            yield Case(op, model, tokens, detail, dict(zip(choices, values, strict=True)))

    def varied(tile: Any, **choices: Any) -> list[Any]:
        every = itertools.product(*choices.values())
        return [replace(tile, **dict(zip(choices, each, strict=True))) for each in every]

    usual = Tuning()
    gemv = {"gemv_lanes": (32, 64, 128), "gemv_rows_per_thread": (1, 2)}
    for op, format in ("qkv", "Q4_K"), ("output", "Q4_K"), ("head", "Q8_0"), ("head", "IQ1_S"):
        yield from grid(op, QWEN, 1, format, **gemv)
    for model, format in (QWEN, "Q4_K"), ("r1", "IQ1_S"):
        yield from grid("experts", model, 1, format, gated_warps=(8, 16), gated_lanes=(16, 32))
        yield from grid("experts", model, 1, format, down_lanes=(16, 32), down_rows=(2, 4, 8))
    gemms = varied(usual.dense_gemm, tokens=(64, 128), rows=(64, 128), stages=(2, 3))
    yield from grid("output", "r1", 512, "Q4_K", dense_gemm=gemms)
    yield from grid("experts", QWEN, 512, "Q4_K", expert_gemms=[(each,) for each in gemms])
    for length in 1024, 32768:
        decode = varied(usual.decode, keys=(32, 64), stages=(2, 3))
        yield from grid("attention", QWEN, 1, length, decode=decode)
        decode = varied(usual.latent_decode, queries=(16, 32), stages=(2, 3))
        yield from grid("latent_attention", "r1", 1, length, latent_decode=decode)
    prefill = varied(usual.prefill, queries=(64, 128), keys=(32, 64), stages=(2, 3))
    yield from grid("attention", QWEN, 512, 8192, prefill=prefill)


@cache
def _offline_catalogue(capability: int) -> Catalogue:
    aim_at(capability)
    return Catalogue("meta")


def precompile(capability: int, case: Case) -> None:
    """Fill Triton's cache on disk. A failure shows again when the case is timed."""
    with suppress(Exception):
        for each in case.work(_offline_catalogue(capability)).launches:
            each.compile()


@triton.jit
def read_kernel(words: tl.tensor, out: tl.tensor) -> None:
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(words + at)))


class Timer:
    def __init__(self) -> None:
        self.driver = CudaDriver(0)
        self.catalogue = Catalogue("cuda")
        self._words = self.catalogue.allocate((POOL_BYTES // 4,), "int32")
        self._sums = self.catalogue.allocate((POOL_BYTES // 8192,), "int32")
        self._reads: dict[int, float] = {}

    def microseconds(self, launches: list[Launch]) -> float:
        replay, times = self.driver.capture(launches), []
        for _ in range(5):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            replay()  # keeps the GPU busy while the timed one is queued
            start.record()
            replay()
            end.record()
            self.driver.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / len(launches))
        return sorted(times)[2]

    def plain_read(self, size: int, copies: int) -> float:
        if size not in self._reads:
            programs = min(size, POOL_BYTES) // 8192
            parts = self._words[: len(self._words) // (programs * 2048) * programs * 2048]
            rows = itertools.islice(itertools.cycle(parts.view(-1, programs * 2048)), copies)
            reads = [launch(read_kernel, (programs,), row, self._sums) for row in rows]
            self.driver.launch(reads[:1])
            self._reads[size] = self.microseconds(reads) * size / (programs * 8192)
        return self._reads[size]

    def report(self, case: Case) -> str:
        first = case.work(self.catalogue)
        # Enough different weights that the L2 cache cannot hold them.
        copies = min(64, max(4, (200 << 20) // max(1, first.weight_bytes)))
        works = [case.work(self.catalogue) for _ in range(copies)]
        self.driver.launch(works[-1].launches)
        spent = Counter[str]()
        for stage in zip(*(work.launches for work in works), strict=True):
            spent[stage[0].kernel.__name__.removesuffix("_kernel")] += self.microseconds(
                list(stage)
            )
        times = spent.values()
        line = ", ".join(f"{name} {us:.1f}" for name, us in spent.items()) + " us"
        if first.weight_bytes:
            line += f"; {self.plain_read(first.weight_bytes, copies) / sum(times):.0%} of a read"
        if case.tokens > 8 and first.operations:
            line += f"; {first.operations / sum(times) / 1e6:.0f} TFLOPS"
        return line


def time_kernels(cases: list[Case], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    major, minor = torch.cuda.get_device_capability()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        compiled = pool.map(partial(precompile, 10 * major + minor), cases)
        timer = Timer()
        print(torch.cuda.get_device_name())
        for case, _ in zip(cases, compiled, strict=True):
            try:
                line = timer.report(case)
            except Exception as error:
                line = f"FAILED: {error!r:.300}"
            print(f"{case!s:50} {line}", flush=True)
            if time.monotonic() > deadline:
                print("Out of time.")
                pool.shutdown(cancel_futures=True)
                return


def profile_steps(title: str, runner: Any, spans: list[Span]) -> None:
    runner.step(spans[:1])
    start = time.perf_counter()
    for span in spans:
        runner.step([span])
    print(f"\n{title}: {(time.perf_counter() - start) / len(spans) * 1e6:.0f} us a step")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for span in spans:
            runner.step([span])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text(encoding="utf-8"))["traceEvents"]
    # Kernels may start early and wait, so each counts from the end of the one before it.
    kernels = [each for each in events if each.get("cat") == "kernel"]
    durations, previous = defaultdict(list), 0.0
    for event in sorted(kernels, key=lambda each: each["ts"] + each["dur"]):
        if event["name"] != "errand_kernel":  # which runs beside the others
            end = event["ts"] + event["dur"]
            durations[event["name"]].append(end - max(event["ts"], previous))
            previous = end
    for name, each in sorted(durations.items(), key=lambda item: -sum(item[1])):
        count, mean = len(each) / len(spans), sum(each) / len(each)
        print(f"  {name:26} {count:5.0f} x {mean:8.1f} us = {count * mean:9.0f} us")
    print(f"  {'all kernels':48}{sum(map(sum, durations.values())) / len(spans):9.0f} us")


def report_vram(when: str) -> None:
    free, total = torch.cuda.mem_get_info()
    held, used = torch.cuda.memory_reserved() >> 20, (total - free) >> 20
    listed = torch.cuda.device_memory_used() >> 20
    print(f"VRAM {when}: {held} MiB in torch, {used - held} besides; NVML lists {listed}")


def profile_model(model: str, vram_gib: float | None, threads: int | None) -> None:
    decoder = build_decoder(open_checkpoint(model))
    placement = place(decoder, Request("cuda:0", threads, vram_gib, 16384))
    print(placement.table())
    report_vram("with a bare context")
    start = time.perf_counter()
    runner = ModelRunner(decoder, placement.plan)
    report_vram(f"once loaded, in {time.perf_counter() - start:.1f} s")
    pages = list(range(placement.plan.kv_pages))
    for tokens in range(1, SMALL_STEP + 1):
        for outputs in range(tokens + 1):
            runner.step([Span(range(tokens), 0, pages, outputs)])
    report_vram("with every small step recorded")
    for tokens in placement.plan.step_tokens, 512:
        profile_steps(f"prefill of {tokens}", runner, [Span(range(tokens), 0, pages, 1)])
    replies = [
        Span([at], at, pages, 1, StateSlots.in_turn(at + 1), before=tokens_before(range(at), at))
        for at in range(512, 576)
    ]
    profile_steps("decode", runner, replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweep", action="store_true", help="also try other launch parameters")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="cases whose title holds one of these"
    )
    parser.add_argument("--seconds", type=float, default=90, help="stop after this long")
    parser.add_argument("--model", help="profile this model's steps instead")
    parser.add_argument("--vram-gib", type=float)
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    if flags.model:
        profile_model(flags.model, flags.vram_gib, flags.threads)
    else:
        cases = [*usual_cases(), *(swept_cases() if flags.sweep else ())]
        chosen = [case for case in cases if any(text in str(case) for text in flags.only)]
        time_kernels(chosen, flags.seconds)


if __name__ == "__main__":
    main()

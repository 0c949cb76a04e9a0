"""Time the CPU's kernels at real shapes. Run from the checkout:

python -m benchmarks.cpu_kernels [--threads N] [jobs] [kimi] [r1] [attention]
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.expert_layer import Layer, LoadedLayer, median_seconds, routings
from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.kernels.ops import Batch, Heads, LatentHeads, pages_for

STEP_TOKENS, CONTEXT = 2048, 16384


def time_layer(loaded: LoadedLayer, top_k: int, tokens: int) -> str:
    layer = loaded.layer
    chosen = routings(layer.experts, top_k, tokens)
    seconds = median_seconds(loaded.runner(chosen)[0]) / len(chosen)
    read = len(np.unique(chosen[0])) * layer.bytes_each / seconds / 1e9
    work = 2 * tokens * top_k * layer.weights_each / seconds / 1e12
    return (
        f"{layer.format.name}, {tokens} x {top_k} experts: "
        f"{seconds * 1e6:,.0f} us, {read:.1f} GB/s, {work:.2f} TOPS"
    )


def jobs(ops: CpuOps, folder: Path) -> Iterator[str]:
    """What a GPU hands over: one token and a few of Qwen3-30B's experts."""
    for name in "Q4_K", "Q6_K":
        loaded = LoadedLayer(ops, Layer(FORMATS[name], 2048, 768, 256), folder, 8)
        yield from (time_layer(loaded, top_k, 1) for top_k in (1, 2, 4, 8))


def kimi(ops: CpuOps, folder: Path) -> Iterator[str]:
    """KTransformers' AMXINT4, and Kimi's own INT4."""
    for format in replace(FORMATS["Q4_128"], shares_scales=True), FORMATS["Q4_0"]:
        loaded = LoadedLayer(ops, Layer(format, 7168, 2048, 64), folder, 8)
        yield from (time_layer(loaded, 8, tokens) for tokens in (1, 128, 2048))


def r1(ops: CpuOps, folder: Path) -> Iterator[str]:
    for name in "IQ1_S", "IQ2_XXS":
        loaded = LoadedLayer(ops, Layer(FORMATS[name], 7168, 2048, 64), folder, 8)
        yield from (time_layer(loaded, top_k, 1) for top_k in (1, 8))


def attention(ops: CpuOps, folder: Path) -> Iterator[str]:
    """The last tokens of a full context, with Qwen3-30B's heads and with Kimi's."""
    rng = np.random.default_rng(0)
    grouped = Heads(32, 4, 128, 128**-0.5, False)
    keys, values = (
        ops.matrix(reference.random_tensor(folder, FORMATS["Q8_0"], shape, rng)[0])
        for shape in ((64 * 512, 128), (64 * 128, 512))
    )
    norm = np.ones(512, np.float32)
    latent = LatentHeads(64, 128, 64, 128, 512, 192**-0.5, True, norm, 1e-6, keys, values)

    def time_op(
        op: Callable[..., None], heads: Heads | LatentHeads, widths: list[int], tokens: int
    ) -> str:
        pages, layers = pages_for(CONTEXT), 16 if tokens == 1 else 1
        caches = [ops.kv_pages(pages, heads) for _ in range(layers)]
        page = rng.standard_normal(caches[0].shape[1]).astype(np.float16).view(np.uint16)
        for cache in caches:
            cache[:] = page
        batch = Batch(
            np.arange(CONTEXT - tokens, CONTEXT, dtype=np.int32),
            np.zeros(tokens, np.int32),
            np.arange(pages, dtype=np.int32)[None],
            np.repeat(np.array([[1, 0]] * tokens, np.float32), 32, axis=1),
            [range(tokens)],
        )
        *inputs, out = (rng.standard_normal((tokens, width), np.float32) for width in widths)

        def step() -> None:
            for cache in caches:
                op(*inputs, heads, cache, batch, out)

        seconds = median_seconds(ops.record(step), least=1) / layers
        read = caches[0].nbytes / seconds / 1e9
        return f"{op.__name__}, {tokens} tokens: {seconds * 1e6:,.0f} us, {read:.1f} GB/s"

    for tokens in 1, 512:
        yield time_op(ops.attention, grouped, [40 * 128, 32 * 128], tokens)
        yield time_op(ops.latent_attention, latent, [64 * 192, 576, 64 * 128], tokens)


def main() -> None:
    cases = {case.__name__: case for case in (jobs, kimi, r1, attention)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--threads", type=int, default=8)
    args = parser.parse_args()
    for name in args.cases:
        ops = CpuOps(args.threads, step_tokens=STEP_TOKENS, copy_to_large_pages=True)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for line in cases[name](ops, Path(folder)):
                print(f"{name} on {ops.instruction_set}: {line}", flush=True)


if __name__ == "__main__":
    main()

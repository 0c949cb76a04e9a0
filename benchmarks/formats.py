"""Time an expert layer in each weight format beside llama.cpp's kernels. Run from the checkout:

LLAMA_CPP_LIB_PATH=FOLDER python -m benchmarks.formats [--device cuda] [FORMAT ...]

The layer has Qwen3-30B's shapes. Decode is one token through 8 experts that no cache holds, in GB/s
of weights. Prefill is a batch through 32 experts, in TOPS. llama.cpp gets the best of its weight
layouts for each. Formats that it lacks stand beside our own Q8_0 or Q4_0, by time.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.expert_layer import Layer, LoadedLayer, median_seconds, routings
from benchmarks.ggml_layer import Ggml, GgmlLayer
from engine.formats import FORMATS, TRELLIS_FORMATS
from engine.kernels.cpu import CpuOps
from engine.kernels.ops import Ops
from engine.kernels.reference import relative_error

HIDDEN, INNER, TOP_K, PREFILL_EXPERTS = 2048, 768, 8, 32
TRELLISES = {format.name: format for format in TRELLIS_FORMATS.values()}
STANDS_BESIDE = {"F8_128": "Q8_0", "Q4_128": "Q4_0"} | dict.fromkeys(TRELLISES, "Q4_0")


def back_end(device: str, threads: int, tokens: int) -> Ops:
    cpu = CpuOps(threads, step_tokens=tokens, copy_to_large_pages=True)
    if device == "cpu":
        return cpu
    from engine.kernels.gpu import GpuOps

    return GpuOps(0, cpu, tokens)


def in_turns(
    ours: LoadedLayer, other: LoadedLayer | GgmlLayer, workloads: list[np.ndarray], rounds: int
) -> np.ndarray:
    """Our seconds a call for each workload, and below them the other's over ours."""
    columns = []
    for chosen in workloads:
        runs, results = zip(ours.runner(chosen), other.runner(chosen), strict=True)
        if isinstance(other, GgmlLayer) and not relative_error(*results) < 0.1:
            name = ours.layer.format.name
            raise SystemExit(f"The results for {name} differ, so speed means nothing.")
        own, theirs = np.transpose([list(map(median_seconds, runs)) for _ in range(rounds)])
        columns.append((np.median(own) / len(chosen), np.median(theirs / own)))
    return np.transpose(columns)


def beside_peer(
    ggml: Ggml, ours: LoadedLayer, workloads: list[np.ndarray], rounds: int
) -> np.ndarray:
    figures = []
    for layout in ggml.layouts():
        with GgmlLayer(ggml, ours.layer, layout) as peer:
            if peer.load():
                figures.append(in_turns(ours, peer, workloads, rounds))
    seconds, ratios = np.transpose(figures, (1, 0, 2))
    return np.array([np.median(seconds, axis=0), ratios.min(axis=0)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=[*FORMATS, "EXL3_4_MCG", "EXL3_4_MUL1"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--tokens", type=int, help="of prefill (default: 128, or 2048 on a GPU)")
    parser.add_argument("--mib", type=int, default=320, help="of experts, well above the caches")
    parser.add_argument("--rounds", type=int, default=5, help="in which the two take turns")
    args = parser.parse_args()
    tokens = args.tokens or (128 if args.device == "cpu" else 2048)
    ggml = Ggml(args.device, args.threads)

    print("| Format | Decode, GB/s | Ratio | Prefill, TOPS | Ratio |\n|---|---|---|---|---|")
    for name in args.formats:
        format = (FORMATS | TRELLISES)[name]
        experts = max(PREFILL_EXPERTS, (args.mib << 20) // format.size(3 * HIDDEN * INNER))
        layer = Layer(format, HIDDEN, INNER, experts)
        workloads = [routings(experts, TOP_K, 1), routings(PREFILL_EXPERTS, TOP_K, tokens)]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            ops = back_end(args.device, args.threads, tokens)
            ours, beside = LoadedLayer(ops, layer, Path(folder), TOP_K), STANDS_BESIDE.get(name)
            if beside:
                other = LoadedLayer(
                    ops, replace(layer, format=FORMATS[beside]), Path(folder), TOP_K
                )
                seconds, ratios = in_turns(ours, other, workloads, args.rounds)
                del other
            else:
                seconds, ratios = beside_peer(ggml, ours, workloads, args.rounds)
            del ops, ours
        work = TOP_K * np.array([layer.bytes_each / 1e9, 2 * tokens * layer.weights_each / 1e12])
        rates = work / seconds
        label = f"{name}, beside {beside}" if beside else name
        print(
            f"| {label} | {rates[0]:.1f} | {ratios[0]:.2f} | {rates[1]:.2f} | {ratios[1]:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Time an expert layer in each weight format beside llama.cpp's kernels. Run from the checkout:

LLAMA_CPP_LIB_PATH=FOLDER python -m benchmarks.formats [--device cuda] [FORMAT ...]

The layer has Qwen3-30B's shapes. Decode is one token through 8 experts that no cache holds, in GB/s
of weights. Prefill is a batch through 32 experts, in TOPS. llama.cpp gets the best of its weight
layouts for each. Formats that it lacks stand beside our own Q8_0 or Q4_0, by time.
"""

import argparse
import tempfile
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


def measure(
    layer: LoadedLayer | GgmlLayer, workloads: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Each workload's seconds a call, and its result."""
    seconds, results = [], []
    for chosen in workloads:
        run, result = layer.runner(chosen)
        seconds.append(median_seconds(run) / len(chosen))
        results.append(result)
    return np.array(seconds), np.array(results)


def peer_seconds(
    ggml: Ggml, layer: Layer, workloads: list[np.ndarray], ours: np.ndarray
) -> np.ndarray:
    times = []
    for layout in ggml.layouts():
        with GgmlLayer(ggml, layer, layout) as peer:
            if not peer.load():
                continue
            seconds, results = measure(peer, workloads)
        if not relative_error(ours, results) < 0.1:
            raise SystemExit(f"The results for {layer.format.name} differ, so speed means nothing.")
        times.append(seconds)
    return np.asarray(np.min(times, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=[*FORMATS, "EXL3_4_MCG", "EXL3_4_MUL1"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--tokens", type=int, help="of prefill (default: 128, or 2048 on a GPU)")
    parser.add_argument("--mib", type=int, default=320, help="of experts, well above the caches")
    args = parser.parse_args()
    tokens = args.tokens or (128 if args.device == "cpu" else 2048)
    ggml, own = Ggml(args.device, args.threads), {}

    print("| Format | Decode, GB/s | Ratio | Prefill, TOPS | Ratio |\n|---|---|---|---|---|")
    for name in args.formats:
        format = (FORMATS | TRELLISES)[name]
        experts = max(PREFILL_EXPERTS, (args.mib << 20) // format.size(3 * HIDDEN * INNER))
        layer = Layer(format, HIDDEN, INNER, experts)
        workloads = [routings(experts, TOP_K, 1), routings(PREFILL_EXPERTS, TOP_K, tokens)]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            ops = back_end(args.device, args.threads, tokens)
            own[name], results = measure(LoadedLayer(ops, layer, Path(folder), TOP_K), workloads)
            del ops
        if beside := STANDS_BESIDE.get(name):
            other = own.get(beside, np.nan)
        else:
            other = peer_seconds(ggml, layer, workloads, results)
        work = TOP_K * np.array([layer.bytes_each / 1e9, 2 * tokens * layer.weights_each / 1e12])
        rates, ratios = work / own[name], other / own[name]
        label = f"{name}, beside {beside}" if beside else name
        print(
            f"| {label} | {rates[0]:.1f} | {ratios[0]:.2f} | {rates[1]:.2f} | {ratios[1]:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""How fast each layout is read into memory, and with how much RAM beside the result.

    python -m benchmarks.loading FOLDER [--gib 2] [--cold]

It writes a scratch file into FOLDER. `--cold` drops that from the page cache before every case,
which only Linux can do.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from engine.formats import FORMATS, RAW_TYPES
from engine.kernels.mapped_files import MappedFiles
from engine.native import native
from engine.weights import AmxTiles, PackedNibbles, ScaledFloats, StoredTensor

ROWS, COLUMNS, NUMA_PARTS = 2048, 7168, 4  # an expert's matrix in DeepSeek-R1 and Kimi K2
WEIGHTS = ROWS * COLUMNS
SCALE_BYTES = WEIGHTS // 16
TYPES = FORMATS | RAW_TYPES


def write_file(path: Path, matrices: int) -> None:
    """Scales, then random bfloat16 weights, which also pass for levels of every other kind."""
    weights = np.random.default_rng(0).normal(0, 0.02, WEIGHTS).astype(np.float32)
    data = (weights.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    data[data & 127 == 127] ^= 1  # FP8's NaN
    with path.open("wb") as file:
        file.write(np.full(SCALE_BYTES // 2, 0x3C00, np.uint16).data)  # about 0.008 as either type
        for _ in range(matrices):
            file.write(data.data)
        os.fsync(file.fileno())


def matrix(case: str, path: Path, index: int) -> StoredTensor:
    def tensor(offset: int, shape: tuple[int, int], kind: str) -> StoredTensor:
        return StoredTensor(case, path, offset, shape, TYPES[kind])

    source, _, target = case.partition(" to ")
    bits = BITS[source]
    offset, shape = SCALE_BYTES + index * WEIGHTS * bits // 8, (ROWS, COLUMNS)
    result = tensor(offset, shape, "BF16")
    if source == "FP8":
        scales = tensor(0, (ROWS // 128, COLUMNS // 128), "F32")
        floats = ScaledFloats(tensor(offset, shape, "F8_E4M3"), scales, 128, 128)
        result = result.derive(floats, shape, FORMATS["F8_128"])
    elif source == "INT4":
        words = tensor(offset, (ROWS, COLUMNS // 8), "I32")
        nibbles = PackedNibbles(words, tensor(0, (ROWS, COLUMNS // 32), "BF16"))
        result = result.derive(nibbles, shape, FORMATS["Q4_0"])
    elif source.startswith("AMX"):
        size = WEIGHTS * bits // 8 // NUMA_PARTS
        parts = tuple((path, offset + part * size, path, 0) for part in range(NUMA_PARTS))
        tiles = AmxTiles(bits, ROWS // NUMA_PARTS, COLUMNS, parts)
        result = result.derive(tiles, shape, tiles.format)
    return result.recoded(FORMATS[target]) if target else result


BITS = {"BF16": 16, "FP8": 8, "INT4": 4, "AMXINT4": 4, "AMXINT8": 8}
CASES = [*BITS, "BF16 to Q8_0", "BF16 to Q4_0", "BF16 to Q4_K", "FP8 to Q4_0", "FP8 to Q4_K"]


@contextmanager
def resident_sizes() -> Iterator[list[int]]:
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield sizes
    finally:
        done.set()
        watcher.join()
        sizes.append(process.memory_info().rss)


def measure(case: str, path: Path, matrices: int) -> str:
    count = matrices * 16 // BITS[case.split()[0]]
    tensors = [matrix(case, path, index) for index in range(count)]
    with resident_sizes() as sizes:
        start, busy = time.perf_counter(), time.process_time()
        out = native.allocate(count * tensors[0].nbytes, True).reshape(count, -1)
        MappedFiles().read(zip(tensors, out, strict=True))
        seconds, busy = time.perf_counter() - start, time.process_time() - busy
    read, extra = matrices * WEIGHTS * 2 / 1e9, (max(sizes) - sizes[0] - out.size) / 2**20
    return f"| {case} | {read / seconds:.2f} | {read / busy:.2f} | {extra:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gib", type=float, default=2)
    parser.add_argument("--cold", action="store_true")
    arguments = parser.parse_args()
    matrices = max(1, int(arguments.gib * 2**30) // (2 * WEIGHTS))
    print("| Weights | GB/s of file | GB per CPU second | Peak MiB beside the result |")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        path = Path(scratch, "weights")
        write_file(path, matrices)
        for case in CASES:
            if arguments.cold:
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            print(measure(case, path, matrices), flush=True)


if __name__ == "__main__":
    main()

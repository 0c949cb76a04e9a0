"""Write Qwen3-VL-32B's shapes in EXL3, with random weights. Run from the checkout:

python -m benchmarks.make_exl3_model FOLDER [--bits N]
"""

import argparse
from pathlib import Path

import numpy as np

from engine.checkpoint.safetensors_header import read_safetensors_header
from tests.full_size import write_qwen3_vl_exl3

_POOL = 1 << 22


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bits", type=int, choices=range(1, 9), default=4)
    args = parser.parse_args()
    path = write_qwen3_vl_exl3(args.folder, args.bits) / "model.safetensors"
    rng = np.random.default_rng(0)
    small = rng.normal(0, 0.1, _POOL).astype(np.float32)
    # Any bits are a trellis, and the product of two scales gives its weights a usual size.
    pools = {
        "I16": rng.bytes(2 * _POOL),
        "F16": small.astype(np.float16).tobytes(),
        "BF16": (small.view(np.uint32) >> 16).astype(np.uint16).tobytes(),
    }
    tensors = read_safetensors_header(path)
    with path.open("r+b") as file:
        for tensor in tensors:
            file.seek(tensor.offset)
            for left in range(tensor.nbytes, 0, -2 * _POOL):
                file.write(pools[tensor.format.name][:left])


if __name__ == "__main__":
    main()

"""Bandwidths and hand-off times, and the jobs that measure them."""

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from engine.formats import FORMATS, codebook
from engine.kernels.cpu import CpuOps
from engine.kernels.ops import ExpertShare, ExpertWeights
from engine.measurement.jobs import Job, Progress
from engine.native import native
from engine.placement.plan import ThreadPlan, only_card
from engine.placement.sizes import GIB, MIB
from engine.weights import StoredTensor

if TYPE_CHECKING:
    from engine.kernels.gpu import GpuOps

# Bytes a second under "ram", "vram", "to_gpu" and "from_gpu". Under the name of each wait method
# that works, the seconds of a round trip between GPU and CPU.
Figures: TypeAlias = dict[str, float]
WAIT_METHODS = ("spin", "host")

# Several times the last cache of a desktop's CPU, and of a card.
RAM_TEST_BYTES = GIB
VRAM_TEST_BYTES = 256 * MIB
REPEATS = 10
_ROW = 4096
_VRAM_COPIES = 8
_HIDDEN = 2048


def size_within(wanted: int, room: int) -> int:
    return max(1, min(wanted, room // 4) // MIB) * MIB


def card_environment(uuid: str) -> dict[str, str]:
    # A forced wait method would keep the back end from timing the two.
    return only_card(uuid) | {"WINDLASS_WAIT": ""}


def ram_job(threads: ThreadPlan, size: int) -> Job:
    return Job(partial(_ram_figures, threads, size))


def card_job(uuid: str, threads: ThreadPlan, size: int) -> Job:
    return Job(partial(_card_figures, threads, size), card_environment(uuid))


def _ram_figures(threads: ThreadPlan, size: int, folder: Path, progress: Progress) -> Figures:
    return measure_ram(CpuOps(threads.count, threads.processors), size)


def _card_figures(threads: ThreadPlan, size: int, folder: Path, progress: Progress) -> Figures:
    from engine.kernels.gpu import GpuOps

    step_tokens = 128
    cpu = CpuOps(threads.count, threads.processors, step_tokens)
    return measure_gpu(GpuOps(0, cpu, step_tokens), folder, size)


def measure_ram(cpu: CpuOps, size: int) -> Figures:
    """As decoding sees it: a product with a matrix of `size` bytes, too large for the caches."""
    floats = FORMATS["F32"]
    rows = size // floats.size(_ROW)
    weights, x = cpu.allocate((rows, _ROW), "float32"), cpu.allocate((1, _ROW), "float32")
    weights[...] = x[...] = 1  # untouched pages would all be one page of zeros
    data = weights.reshape(-1).view("uint8")
    matrix = native.Matrix(cpu.processor, floats.name, data, rows, _ROW, codebook(floats))
    out = cpu.allocate((1, rows), "float32")
    return {"ram": _rate(weights.nbytes, cpu.record(lambda: cpu.linear(x, [matrix], out)))}


def measure_gpu(ops: "GpuOps", folder: Path, size: int) -> Figures:
    shape = (size // (4 * _ROW), _ROW)
    host, host_rows = ops.host_array(shape, "float32"), ops.host_array(shape[:1], "int32")
    first, second = ops.allocate(shape, "float32"), ops.allocate(shape, "float32")
    host_rows[:] = np.arange(len(host_rows))
    rows = ops.allocate(shape[:1], "int32")

    def copy_within() -> None:
        ops.upload(host_rows, rows)
        for _ in range(_VRAM_COPIES):
            ops.take_rows(first, rows, second)

    upload = ops.record(lambda: ops.upload(host, first))
    figures = {
        # By a kernel or by the copy engine, whichever is faster.
        "to_gpu": max(_rate(host.nbytes, upload), ops.kit.ring.speed(first)),
        "from_gpu": _rate(host.nbytes, ops.record(lambda: ops.download(first, host))),
        # A copy both reads and writes.
        "vram": _rate(2 * _VRAM_COPIES * host.nbytes, ops.record(copy_within)),
    }
    # The back end times both wait methods when it first leaves experts to the CPU.
    ops.expert_bank(_zero_experts(folder / "experts"), 2, ExpertShare.first(1, 2))
    return figures | ops.hand_offs


def _zero_experts(path: Path) -> ExpertWeights:
    up, down = (
        StoredTensor("expert", path, 0, shape, FORMATS["Q8_0"])
        for shape in ((256, _HIDDEN), (_HIDDEN, 256))
    )
    path.write_bytes(bytes(up.nbytes))
    return ExpertWeights((up, up), (up, up), (down, down))


def _rate(size: int, move: Callable[[], None]) -> float:
    """Bytes a second, at best: a card or a core takes a moment to leave its idle clocks."""
    return size / min(timeit.repeat(move, number=1, repeat=REPEATS))

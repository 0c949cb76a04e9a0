"""The self-test's checks of results."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from engine.diagnosis.report import Finding, failure
from engine.diagnosis.trial import EXPERTS, Trial
from engine.formats import FORMATS, TRELLIS_FORMATS
from engine.kernels.cpu import CpuOps
from engine.kernels.ops import PAGE_TOKENS, SMALL_STEP, Ops
from engine.placement.obstacles import Obstacle

if TYPE_CHECKING:
    from engine.kernels.gpu import GpuOps

# Rounding stays several times below this, and a wrong bit in a decoder far above.
TOLERANCE = 0.02
# Where blocks of 256 are rounded to bytes, an MLP of random ones errs by up to 4%.
BYTES_TOLERANCE = 0.06
# One token, a few, and many each have kernels of their own.
TOKEN_COUNTS = (1, 3, 3 * SMALL_STEP)
HAND_OFF_LAYERS = 3
# EXL3's widths share their code, so one for each codebook stands for all.
_TRELLISES = TRELLIS_FORMATS[3, ""], TRELLIS_FORMATS[4, "mcg"], TRELLIS_FORMATS[6, "mul1"]
CHECKED_FORMATS = FORMATS | {format.name: format for format in _TRELLISES}
KERNELS = (*CHECKED_FORMATS, "attention", "latent attention")


def check_kernels(
    ops: Ops, folder: Path, on_progress: Callable[[str], None], names: Iterable[str] = KERNELS
) -> Finding:
    errors, wrong = {}, []
    for name in names:
        on_progress(name)
        trial = Trial(ops, folder)
        if name == "attention":
            trial.add_attention(PAGE_TOKENS + 3, 3, 1)
        elif name == "latent attention":
            trial.add_latent_attention(PAGE_TOKENS + 3, 3, 1)
        else:
            experts = trial.random_experts(CHECKED_FORMATS[name])
            for tokens in TOKEN_COUNTS:
                trial.add_mlp(experts, tokens)
                trial.add_mixture(experts, tokens)
        errors[name] = trial.error(partial(ops.run, trial.step))
        if _bad(errors[name], _tolerance(ops, name)):
            wrong.append(f"{name} (error {errors[name]:.2g})")
    if wrong:
        return failure("", f"Wrong results for {', '.join(wrong)}.")
    formats = len(errors.keys() & CHECKED_FORMATS.keys())
    summary = f"{formats} formats and attention match, within {max(errors.values()):.2%}"
    return Finding("", summary, {"errors": errors})


def check_hand_off(
    ops: "GpuOps", folder: Path, on_progress: Callable[[str], None], replays: int = 100
) -> Finding:
    """Replay a step whose experts are split between the GPU and the CPU."""
    trial = Trial(ops, folder)
    experts = trial.random_experts(FORMATS["Q8_0"])
    for _ in range(HAND_OFF_LAYERS):
        trial.add_mixture(experts, tokens=2, resident=EXPERTS // 2)
    replay = ops.record(trial.step)
    on_progress("replaying")
    errors = np.array([trial.error(replay) for _ in range(replays)])
    if wrong := sum(map(_bad, errors)):
        return failure("", f"{wrong} of {replays} steps gave wrong results.")
    data = {"error": float(errors.max()), "time_outs": ops.time_outs}
    finding = Finding("", f"{replays} steps match, within {errors.max():.2%}", data)
    slow = Obstacle(f"{ops.time_outs} steps timed out and were run again.")
    return finding.flagged(slow if ops.time_outs else None, "warning")


def _tolerance(ops: Ops, name: str) -> float:
    in_bytes = isinstance(ops, CpuOps) and name in FORMATS and ops.rounds_to_bytes(FORMATS[name])
    return BYTES_TOLERANCE if in_bytes else TOLERANCE


def _bad(error: float, tolerance: float = TOLERANCE) -> bool:
    return not error <= tolerance  # true for NaN

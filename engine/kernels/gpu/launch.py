"""A kernel launch as data, so that a step can be compiled, captured and cut after it is traced."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

OVERLAP_VARIABLE = "WINDLASS_OVERLAP"


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]  # and Triton's options

    def start(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants)

    def in_order(self) -> "Launch":
        """The same, but never `early`: for the places where a graph forks and joins."""
        return self._replace(constants=self.constants | {"launch_pdl": False})

    def compile(self) -> Any:
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.constants)


@cache
def _can_overlap() -> bool:
    """Programmatic dependent launch, which RTX 50 cards have and older ones lack."""
    if triton.knobs.runtime.interpret or os.environ.get(OVERLAP_VARIABLE) == "0":
        return False
    return bool(triton.language.target_info.cuda_capability_geq(9))


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    *arguments: Any,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
    fused: bool = True,
    early: bool = False,
    **constants: Any,
) -> Launch:
    """`fused` lets the compiler join multiplies and adds, which it may do differently by card.

    An `early` kernel calls `ptx.await_inputs`, and may start while the one before it still runs.
    """
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    return Launch(
        kernel,
        grid,
        arguments,
        constants | options | {"enable_fp_fusion": fused, "launch_pdl": early and _can_overlap()},
    )


@dataclass(frozen=True)
class Alias:
    """The device's address for pinned RAM. Triton takes it as a pointer."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address

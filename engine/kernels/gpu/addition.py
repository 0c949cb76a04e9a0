"""Adding rows that lie in pinned RAM."""

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import Alias, Launch, launch
from engine.kernels.gpu.tiles import ceil_div

_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["source", "out", "count"])
def add_kernel(source: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    added = tl.load(source + at, at < count, volatile=True)
    tl.store(out + at, tl.load(out + at, at < count) + added, at < count)


def add(source: torch.Tensor | Alias, out: torch.Tensor) -> Launch:
    return launch(add_kernel, (ceil_div(out.numel(), _BLOCK.value),), source, out, out.numel())

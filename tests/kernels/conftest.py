from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.cpu import INSTRUCTION_SETS, CpuOps
from engine.kernels.ops import SMALL_STEP, Ops
from engine.native import native

STEP_TOKENS = 320


@dataclass
class Bench:
    """A back end, with ways to get numpy arrays in and out of it."""

    ops: Ops
    on_gpu: bool
    interpreted: bool
    folder: Path
    rng: np.random.Generator

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def tensor(self, format, *shape):
        return reference.random_tensor(self.folder, FORMATS[format], shape, self.rng)

    def host(self, array):
        host = self.ops.host_array(array.shape, array.dtype.name)
        host[...] = array
        return host

    def put(self, array):
        host, buffer = self.host(array), self.ops.allocate(array.shape, array.dtype.name)
        self.ops.run(lambda: self.ops.upload(host, buffer))
        return buffer

    def get(self, buffer, dtype="float32"):
        host = self.ops.host_array(tuple(buffer.shape), dtype)
        self.ops.run(lambda: self.ops.download(buffer, host))
        return host.copy()

    def poisoned(self, *shape):
        return self.put(np.full(shape, np.nan, np.float32))

    def operand(self, tokens, width):
        """A random operand and its values. A norm is the only way to make one."""
        x, weight = self.normal(tokens, width), 1 + self.normal(width) / 4
        buffers = self.put(x), self.put(weight)
        operand = self.ops.operand("normed", tokens, width)
        self.ops.run(lambda: self.ops.rms_norm(*buffers, 1e-5, operand))
        return operand, reference.rms_norm(x, weight, 1e-5)

    def product(self, operand, tokens, stored):
        out, matrix = self.poisoned(tokens, stored.shape[0]), self.ops.matrix(stored)
        self.ops.run(lambda: self.ops.linear(operand, [matrix], out))
        return self.get(out)

    @property
    def on_amx(self):
        return not self.on_gpu and self.ops.instruction_set.endswith("amx")

    @property
    def in_bfloat16(self):
        """Whether attention over many rows is."""
        return self.on_amx or (not self.on_gpu and self.ops.instruction_set == "avx512_bf16")

    def in_bytes(self, format, tokens):
        return not self.on_gpu and tokens > SMALL_STEP and self.ops.rounds_to_bytes(FORMATS[format])

    def rounds(self, format, tokens):
        narrow_floats = (self.on_gpu or self.on_amx) and tokens > SMALL_STEP
        return FORMATS[format].quantised and not (narrow_floats or self.in_bytes(format, tokens))

    def tolerance(self, format, tokens):
        if self.on_gpu and tokens > SMALL_STEP:
            return 3e-3  # float16 operands
        if self.on_amx and tokens > SMALL_STEP and FORMATS[format].quantised:
            return 8e-3  # bfloat16 operands, or int8 for an expert with few tokens
        if self.in_bytes(format, tokens):
            return 2e-2  # test_rounding.py takes this error apart
        # An activation halfway between two levels may go either way.
        return 2e-3 if FORMATS[format].quantised else 1e-5


@pytest.fixture(
    params=[*INSTRUCTION_SETS, "plain_amx", pytest.param("triton", marks=pytest.mark.triton)]
)
def bench(request, tmp_path):
    rng = np.random.default_rng(0)
    if request.param == "triton":
        pytest.importorskip("torch")
        from tests.gpu.backend import HAS_CUDA, make_gpu_ops

        ops = make_gpu_ops(CpuOps(2, step_tokens=STEP_TOKENS), STEP_TOKENS)
        return Bench(ops, True, not HAS_CUDA, tmp_path, rng)
    if request.param not in (*native.instruction_sets(), "plain_amx"):
        pytest.skip(f"this CPU has no {request.param}")
    ops = CpuOps(3, step_tokens=STEP_TOKENS, instruction_set=request.param)
    return Bench(ops, False, False, tmp_path, rng)

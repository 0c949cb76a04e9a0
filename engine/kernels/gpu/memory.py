"""VRAM, handed out at fixed addresses and never given back."""

import math

import torch

from engine.errors import EngineError
from engine.kernels.gpu.driver import Driver
from engine.kernels.gpu.operands import GROUP, Operand
from engine.kernels.gpu.workspace import ALIGNMENT
from engine.kernels.ops import SMALL_STEP

# torch takes exactly what is asked for in multiples of 2 MiB from 10 MiB up.
_GRANULE, _LEAST_PIECE = 2 << 20, 10 << 20


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def out_of_vram(detail: str = "") -> EngineError:
    return EngineError(
        f"The GPU is out of memory{detail}. Close other programs that use it, "
        "or lower --vram-gib or --context."
    )


class Arena:
    """Takes `reserve` bytes at once, and further pieces only if those run out."""

    def __init__(self, driver: Driver, reserve: int) -> None:
        self._driver = driver
        self._unused: list[torch.Tensor] = []
        self.used = 0
        if reserve:
            self._grow(reserve)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        kind: torch.dtype = getattr(torch, dtype)
        size = math.prod(shape) * kind.itemsize
        taken = round_up(size, ALIGNMENT)
        # Decoders read a few bytes past a matrix, so the end of a piece stays unused.
        if not any(len(piece) > taken for piece in self._unused):
            self._grow(taken + ALIGNMENT)
        _, best = min((len(piece), i) for i, piece in enumerate(self._unused) if len(piece) > taken)
        piece = self._unused[best]
        self._unused[best] = piece[taken:]
        self.used += taken
        return piece[:size].view(kind).view(shape)

    def _grow(self, least: int) -> None:
        size, free = round_up(max(least, _LEAST_PIECE), _GRANULE), self._driver.free_bytes()
        # Windows would grant it anyway, from RAM, and run ten times slower.
        if size > free:
            raise out_of_vram(f": {size >> 20} MiB more are needed, and {free >> 20} MiB are free")
        self._unused.append(self._driver.allocate(size))


class Workspace:
    """Working memory by name, sized for the largest step."""

    def __init__(self, arena: Arena, step_tokens: int) -> None:
        self._arena = arena
        self._step_tokens = step_tokens
        self._arrays: dict[tuple[str, tuple[int, ...], str], torch.Tensor] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        key = name, shape, dtype
        if key not in self._arrays:
            self._arrays[key] = self._arena.allocate(shape, dtype)
        return self._arrays[key]

    scratch = array

    def buffer(self, name: str, tokens: int, width: int, dtype: str = "float32") -> torch.Tensor:
        if tokens > self._step_tokens:
            raise ValueError(f"{tokens} tokens do not fit a step of {self._step_tokens}")
        if dtype == "narrow":
            if tokens <= SMALL_STEP:
                return self.small_buffer(name, tokens, width)
            dtype = "float16"
        return self.array(name, (self._step_tokens, width), dtype)[:tokens]

    def small_buffer(
        self, name: str, tokens: int, width: int, dtype: str = "float32"
    ) -> torch.Tensor:
        return self.array(name, (min(SMALL_STEP, self._step_tokens), width), dtype)[:tokens]

    def operand(self, name: str, tokens: int, width: int) -> Operand:
        if tokens > SMALL_STEP:
            return Operand(None, self.buffer(name, tokens, width, "float16"), None, None)
        floats = self.small_buffer(f"{name}.floats", tokens, width)
        quants = self.small_buffer(name, tokens, width, "int8")
        scales = self.small_buffer(f"{name}.scales", tokens, width // GROUP.value)
        return Operand(floats, None, quants, scales)

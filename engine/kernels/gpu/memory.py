"""VRAM, handed out at fixed addresses and never given back."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from engine.errors import EngineError
from engine.kernels.gpu.driver import Driver
from engine.kernels.gpu.operands import GROUP, Operand
from engine.kernels.gpu.workspace import ALIGNMENT
from engine.kernels.ops import SMALL_STEP

# torch takes exactly what is asked for in multiples of 2 MiB from 10 MiB up.
_GRANULE, _LEAST_PIECE = 2 << 20, 10 << 20

_Key = tuple[str, tuple[int, ...], str]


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
    """Working memory by name.

    Large steps take theirs from the start of one region of `transient` bytes, and only as much as
    their size needs. With no region, every name has memory of its own.
    """

    def __init__(self, arena: Arena, step_tokens: int, transient: int = 0) -> None:
        self._arena = arena
        self._step_tokens = step_tokens
        self._arrays: dict[_Key, torch.Tensor] = {}
        self._growing: dict[str, torch.Tensor] = {}
        self.region = arena.allocate((transient,), "uint8") if transient else None
        self.begin_step()

    def begin_step(self) -> None:
        self._named: dict[_Key, torch.Tensor] = {}
        self._lasting: dict[_Key, torch.Tensor] = {}
        self._views: dict[tuple[int, _Key], torch.Tensor] = {}
        self._top = self._floor = 0
        self.peak = 0  # how much of the region the step uses

    @contextmanager
    def layer(self) -> Iterator[None]:
        named, top = dict(self._named), self._top
        yield
        self._named, self._top = named | self._lasting, max(top, self._floor)

    def array(self, name: str, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        """It starts as zeros, and keeps its contents."""
        key = name, shape, dtype
        if key not in self._arrays:
            self._arrays[key] = self._arena.allocate(shape, dtype)
        return self._arrays[key]

    def scratch(
        self, name: str, shape: tuple[int, ...], dtype: str, lasting: bool = False
    ) -> torch.Tensor:
        """It starts as anything, and lasts to the end of the layer, or if `lasting` of the step."""
        key = name, shape, dtype
        if key in self._named:
            return self._named[key]
        kind: torch.dtype = getattr(torch, dtype)
        size = math.prod(shape) * kind.itemsize
        if self.region is None:
            if name not in self._growing or len(self._growing[name]) < size:
                self._growing[name] = self._arena.allocate((size,), "uint8")
            return self._growing[name][:size].view(kind).view(shape)
        start, self._top = self._top, self._top + round_up(size, ALIGNMENT)
        if self._top > len(self.region):
            raise out_of_vram(": a step needs more working memory than was planned")
        if (start, key) not in self._views:
            self._views[start, key] = self.region[start : start + size].view(kind).view(shape)
        self._named[key], self.peak = self._views[start, key], max(self.peak, self._top)
        if lasting:
            self._lasting[key], self._floor = self._named[key], self._top
        return self._named[key]

    def buffer(
        self, name: str, tokens: int, width: int, dtype: str = "float32", lasting: bool = False
    ) -> torch.Tensor:
        if tokens > self._step_tokens:
            raise ValueError(f"{tokens} tokens do not fit a step of {self._step_tokens}")
        if dtype == "narrow":
            dtype = "float16" if tokens > SMALL_STEP else "float32"
        if self.region is None:
            return self.array(name, (self._step_tokens, width), dtype)[:tokens]
        if tokens <= SMALL_STEP:
            return self.small_buffer(name, tokens, width, dtype)
        return self.scratch(name, (tokens, width), dtype, lasting)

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

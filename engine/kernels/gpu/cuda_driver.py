"""The real driver: torch, with cuda-bindings for the device addresses of pinned RAM."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from subprocess import CalledProcessError
from typing import Any

import numpy as np
import torch
import triton
from cuda.bindings import driver as cuda

from engine.errors import EngineError
from engine.kernels.gpu.driver import Mark
from engine.kernels.gpu.launch import Launch
from engine.kernels.gpu.launcher import Launcher
from engine.kernels.gpu.memory import out_of_vram
from engine.kernels.gpu.order import Aside, Joining

_COMPILER_THREADS = 8


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, triton.TritonError, CalledProcessError) as error:
        reason = str(error).partition("\n")[0]
        if "out of memory" in reason:
            raise out_of_vram() from error
        raise EngineError(
            f"The GPU failed ({reason}). Check it with `python -m engine.doctor --self-test`, "
            "or run without it with --devices cpu."
        ) from error


def _result(reply: tuple[Any, ...]) -> Any:
    if reply[0] != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(reply[0].name)
    return reply[-1]


class _Event:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self.event.record(stream)
        stream.query()  # Windows would hold the work back

    def __call__(self) -> bool:
        try:
            return bool(self.event.query())  # type: ignore[no-untyped-call]
        except RuntimeError:
            with _explained():
                raise


def _await(stream: torch.cuda.Stream, mark: Mark) -> None:
    assert isinstance(mark, _Event)
    mark.event.wait(stream)


def _unregister(pinned: list[np.ndarray]) -> None:
    with suppress(RuntimeError):  # after a fault nothing runs any more
        torch.cuda.synchronize()
    for memory in pinned:
        cuda.cuMemHostUnregister(memory.ctypes.data)


class CudaDriver:
    def __init__(self, index: int) -> None:
        if index >= torch.cuda.device_count():
            raise EngineError(
                f"torch {torch.__version__} finds no GPU cuda:{index}. "
                "`python -m engine.doctor` tells why."
            )
        with _explained():
            torch.cuda.set_device(index)
            torch.cuda.synchronize()  # makes the context current for cuda-bindings too
            self._stream = torch.cuda.current_stream()
            self._capture_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            self._sending_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            self._fetching_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            self._side_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
            device = _result(cuda.cuDeviceGet(index))
            self._can_register = bool(_result(cuda.cuDeviceGetAttribute(attribute, device)))
        self._launcher = Launcher()
        self._prepared: set[tuple[Any, ...]] = set()
        # Graphs hold only addresses, so what they point to lives as long as the driver.
        self._vram: list[torch.Tensor] = []
        self._pinned: list[np.ndarray] = []
        weakref.finalize(self, _unregister, self._pinned).atexit = False

    @_explained()
    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    @_explained()
    def allocate(self, size: int) -> torch.Tensor:
        self._vram.append(torch.zeros(size, dtype=torch.uint8, device="cuda"))
        return self._vram[-1]

    @_explained()
    def register(self, memory: np.ndarray) -> int | None:
        if not self._can_register:
            return None
        flags = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP
        (status,) = cuda.cuMemHostRegister(memory.ctypes.data, memory.nbytes, flags)
        if status != cuda.CUresult.CUDA_SUCCESS:
            return None
        self._pinned.append(memory)
        return int(_result(cuda.cuMemHostGetDevicePointer(memory.ctypes.data, 0)))

    @_explained()
    def copy(self, source: torch.Tensor, out: torch.Tensor) -> None:
        ends = out.data_ptr(), source.data_ptr()
        _result(cuda.cuMemcpyHtoDAsync(*ends, out.nbytes, self._stream.cuda_stream))

    @_explained()
    def send(self, source: torch.Tensor, out: torch.Tensor) -> Callable[[], bool]:
        stream, ends = self._sending_stream, (out.data_ptr(), source.data_ptr())
        _result(cuda.cuMemcpyDtoHAsync(*ends, source.nbytes, stream.cuda_stream))
        return _Event(stream)

    @_explained()
    def fetch(self, copies: Sequence[tuple[int, int, int]], after: Mark | None) -> Mark:
        stream = self._fetching_stream
        if after:
            _await(stream, after)
        handle = cuda.CUstream(stream.cuda_stream)
        for each in copies:
            _result(cuda.cuMemcpyHtoDAsync(*each, handle))
        return _Event(stream)

    @_explained()
    def mark(self) -> Mark:
        return _Event(self._stream)

    @_explained()
    def follow(self, mark: Mark) -> None:
        _await(self._stream, mark)

    @_explained()
    def prepare(self, launches: Sequence[Launch]) -> None:
        kinds = {(each.kernel, *each.constants.values()): each for each in launches}
        new = [each for kind, each in kinds.items() if kind not in self._prepared]
        self._prepared.update(kinds)
        if len(new) > 1:
            threads = min(_COMPILER_THREADS, os.cpu_count() or 1)
            with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool):
                for each in new:
                    each.compile()

    @_explained()
    def launch(self, launches: Sequence[Launch]) -> None:
        side, forked = self._side_stream, False
        for each in launches:
            if isinstance(each, Aside):
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    self._launcher.start(each)
                forked = True
                continue
            if forked and isinstance(each, Joining):
                torch.cuda.current_stream().wait_stream(side)
                forked = False
            self._launcher.start(each)
        if forked:
            torch.cuda.current_stream().wait_stream(side)

    @_explained()
    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also synchronise and empty the cache for each of many segments.
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                self.launch(launches)
            finally:
                graph.capture_end()
        return _explained()(graph.replay)

    @_explained()
    def idle(self) -> bool:
        return self._stream.query()

    @_explained()
    def synchronize(self) -> None:
        self._stream.synchronize()

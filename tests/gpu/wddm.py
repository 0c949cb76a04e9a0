"""A driver with no GPU that is as strict as Windows': kernels run in Triton's interpreter."""

import ctypes
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import torch

from engine.errors import EngineError
from engine.kernels.gpu.launch import Alias

ALIAS_SHIFT = 1 << 52


class _Mark:
    def __init__(self, driver):
        self._driver, self.passed, self.then = driver, False, []

    def reach(self):
        with _Fetch.lock:
            for work in self.then:
                work()
            self.passed = True

    def __call__(self):
        return self._driver.idle() or self.passed


class _Fetch:
    """Copies that happen as late as they may. Their targets hold NaNs from as early as they may."""

    lock = threading.RLock()

    def __init__(self, driver, copies, after, earlier):
        self._copies, self._after, self._earlier = copies, after, earlier
        with self.lock:
            if after is None or after.passed:
                self._spoil()
            else:
                after.then.append(self._spoil)

    def __call__(self):
        waiting = (each._after for each in self._unfinished())
        if not all(after is None or after() for after in waiting):
            return False
        self.finish()
        return True

    def finish(self):
        with self.lock:
            for each in self._unfinished():
                assert each._after is None or each._after.passed, "the stream waits for itself"
                for target, source, size in each._copies:
                    ctypes.memmove(target, source, size)
                each._copies = each._earlier = None

    def _unfinished(self):
        chain, each = [], self
        while each and each._copies is not None:
            chain, each = [each, *chain], each._earlier
        return chain

    def _spoil(self):
        for target, _, size in self._copies or ():
            ctypes.memset(target, 255, size)


class WddmDouble:
    """- Pinned memory has another address on the device, and its host address faults.
    - Pinning has a cap, and one refusal spoils all later attempts.
    - Read-only mappings cannot be pinned.
    - Nothing starts until the stream is queried; then it runs beside the host.
    - A copy beside the stream happens only when the host asks for its end.
    - Allocations past the end of VRAM succeed.
    """

    def __init__(self, vram=1 << 30, pinning_cap=1 << 30):
        self.vram, self.pinning_cap = vram, pinning_cap
        self.allocations, self.pinned = [], []
        self.refusals = 0
        self.graphs = 0
        self._device = ThreadPoolExecutor(1)
        self._batched, self._running = [], None
        self._fault = None
        self._loaded = set()
        self._last_fetch = None

    def free_bytes(self):
        return max(0, self.vram - sum(len(piece) for piece in self.allocations))

    def allocate(self, size):
        self.allocations.append(torch.from_numpy(np.zeros(size + 256, np.uint8)))
        piece = self.allocations[-1]
        self.allocations[-1] = piece[-piece.data_ptr() % 256 :][:size]
        return self.allocations[-1]

    def register(self, memory):
        total = memory.nbytes + sum(each.nbytes for each in self.pinned)
        if self.refusals or total > self.pinning_cap or not memory.flags.writeable:
            self.refusals += 1
            return None
        assert memory.ctypes.data % mmap.PAGESIZE == 0
        self.pinned.append(memory)
        return memory.ctypes.data + ALIAS_SHIFT

    def copy(self, source, out):
        assert self._pinned_from(source.data_ptr()) is not None, "a slow, pageable copy"
        self._batched.append(partial(out.copy_, source))

    def send(self, source, out):
        assert self._pinned_from(out.data_ptr()) is not None, "a slow, pageable copy"
        return lambda: out.copy_(source) is not None

    def fetch(self, copies, after):
        for target, source, size in copies:
            assert len(self._pinned_from(source)) >= size, "a slow, pageable copy"
            assert any(0 <= target - p.data_ptr() <= len(p) - size for p in self.allocations)
        self._last_fetch = _Fetch(self, copies, after, self._last_fetch)
        return self._last_fetch

    def mark(self):
        mark = _Mark(self)
        self._batched.append(mark.reach)
        return mark

    def follow(self, mark):
        self._batched.append(mark.finish)

    def occupy(self, work):
        """Queue a function, to stand for a kernel that takes long."""
        self._batched.append(work)

    def prepare(self, launches):
        pass

    def launch(self, launches):
        self._loaded.update(each.kernel for each in launches)
        self._batched += [partial(self._execute, each) for each in launches]

    def capture(self, launches):
        assert all(each.kernel in self._loaded for each in launches), "loading inside a capture"
        self.graphs += 1
        return partial(self.launch, list(launches))

    def idle(self):
        if self._batched:
            self._running, self._batched = self._device.submit(self._work, self._batched), []
        # A host that polled without pause would starve the interpreter of the GIL.
        done = self._running is None or bool(wait([self._running], 0.005).done)
        if self._fault:
            raise EngineError(f"The GPU failed ({self._fault}).") from self._fault
        return done

    def synchronize(self):
        if not self.idle():
            self._running.result()
        self.idle()

    def _work(self, batch):
        try:
            for item in batch:
                if not self._fault:
                    item()
        except Exception as error:
            self._fault = error

    def _execute(self, launch):
        assert all(0 <= size <= 65535 for size in launch.grid[1:])
        with np.errstate(all="ignore"):
            launch._replace(arguments=self._translate(launch.arguments)).start()

    def _translate(self, argument):
        if isinstance(argument, tuple):
            items = map(self._translate, argument)
            return type(argument)(*items) if hasattr(argument, "_fields") else tuple(items)
        if isinstance(argument, Alias):
            memory = self._pinned_from(argument.address - ALIAS_SHIFT)
            assert memory is not None, "an illegal memory access"
            return torch.from_numpy(memory[: argument.dtype.itemsize]).view(argument.dtype)
        if isinstance(argument, torch.Tensor):
            storages = {piece.untyped_storage().data_ptr() for piece in self.allocations}
            assert argument.untyped_storage().data_ptr() in storages, "an illegal memory access"
        return argument

    def _pinned_from(self, address):
        for memory in self.pinned:
            if 0 <= address - memory.ctypes.data < memory.nbytes:
                return memory[address - memory.ctypes.data :]
        return None

"""How fast a model's disk gives experts, when it is read as the pager reads it."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from engine.kernels.paging import READERS
from engine.native import native
from engine.placement.sizes import MIB


def measure_disk(path: Path, seconds: float = 0.4) -> float:
    """Bytes a second."""
    file, file_bytes = native.UnbufferedFile(path), path.stat().st_size
    size = min(MIB, file_bytes)
    started = time.perf_counter()

    def read(_: int) -> int:
        room, done = native.allocate(native.UnbufferedFile.room_for(size), True), 0
        while not done or time.perf_counter() < started + seconds:
            file.read(random.randint(0, file_bytes - size), size, room)
            done += size
        return done

    with ThreadPoolExecutor(READERS) as readers:
        total = sum(readers.map(read, range(READERS)))
    return total / (time.perf_counter() - started)

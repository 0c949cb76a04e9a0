"""Checkpoint files: mapped once and read-only, or read into memory in parallel."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

from engine.kernels.conversion import fill, shrunk, trellis_pieces
from engine.native import native
from engine.weights import Recoded, StoredTensor, Trellis

# Of the file. Small enough for all threads' pieces to be no burden on RAM, and large enough
# to hide Python's share of the work.
PIECE_BYTES = 4 << 20
# A multiple of the rows that any recipe stores together.
_PIECE_ROWS = 128
# A disk needs many requests at once, however few the cores are.
_THREADS = min(max(os.cpu_count() or 1, 8), 32)
_QUEUED = 4 * _THREADS

Part = tuple[StoredTensor, np.ndarray]


class MappedFiles:
    def __init__(self) -> None:
        self._mappings: dict[Path, native.FileMapping] = {}
        self._readers = ThreadPoolExecutor(_THREADS, "reader")

    def bytes(self, stored: StoredTensor) -> np.ndarray:
        """A view of the file if the tensor is in place there, or else a copy."""
        if stored.in_place:
            return self._mapping(stored).view(stored.offset, stored.nbytes)
        out = np.empty(stored.nbytes, np.uint8)
        self.read([(stored, out)])
        return out

    def read(self, parts: Iterable[Part], on_progress: Callable[[int], None] | None = None) -> None:
        """Fill each uint8 array with its tensor's `nbytes`. No file page enters the process.

        `on_progress` is called on this thread, with the bytes filled since its last call.
        """
        running: deque[tuple[Future[None], int]] = deque()

        def finish_oldest() -> None:
            future, size = running[0]
            future.result()
            running.popleft()
            if on_progress:
                on_progress(size)

        try:
            for piece, out in pieces(parts):
                if len(running) == _QUEUED:
                    finish_oldest()
                running.append((self._readers.submit(fill, piece, out), out.size))
            while running:
                finish_oldest()
        finally:
            # The caller may free the arrays next.
            wait([future for future, _ in running if not future.cancel()])

    def prefetch(self, stored: StoredTensor) -> None:
        if stored.in_place:
            self._mapping(stored).prefetch(stored.offset, stored.nbytes)

    def release(self, stored: StoredTensor) -> None:
        """Drop the pages of a view from this process, once it has been copied elsewhere."""
        if stored.in_place:
            self._mapping(stored).release(stored.offset, stored.nbytes)

    def _mapping(self, stored: StoredTensor) -> native.FileMapping:
        if stored.path not in self._mappings:
            self._mappings[stored.path] = native.FileMapping(stored.path)
        mapping = self._mappings[stored.path]
        if stored.offset + stored.nbytes > mapping.size:
            raise shrunk(stored.path)
        return mapping


def pieces(parts: Iterable[Part]) -> Iterator[Part]:
    """Cut tensors and their arrays into pieces for `fill`."""
    for stored, out in parts:
        if out.dtype != np.uint8 or out.size != stored.nbytes or not out.flags.c_contiguous:
            raise ValueError(f"{stored.name} needs {stored.nbytes} contiguous bytes")
        if not out.size:
            continue
        if isinstance(stored.recipe, Trellis):
            yield from trellis_pieces(stored, out, PIECE_BYTES)
            continue
        matrix = stored.as_matrix()
        rows = matrix.shape[0]
        out = out.reshape(rows, -1)
        source = matrix.recipe.source if isinstance(matrix.recipe, Recoded) else matrix
        row_bytes = source.row_stride or source.format.size(source.shape[-1])
        step = max(PIECE_BYTES // row_bytes // _PIECE_ROWS, 1) * _PIECE_ROWS
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            yield matrix.rows(start, stop), out[start:stop]

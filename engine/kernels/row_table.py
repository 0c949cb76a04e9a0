"""Rows of a table that may be larger than RAM, read from the mappings of its files."""

from collections.abc import Sequence

import numpy as np

from engine.errors import EngineError
from engine.formats import FORMATS, codebook, decode_own
from engine.kernels.conversion import shrunk
from engine.native import native
from engine.weights import StoredTensor


class RowTable:
    """Its parts have one format and width, and lie in their files as they are."""

    def __init__(
        self, processor: native.Processor, parts: Sequence[StoredTensor], scale: float
    ) -> None:
        self._processor, self._first, self._scale = processor, parts[0], scale
        files = {path: native.FileMapping(path) for path in {part.path for part in parts}}
        for part in parts:
            if part.offset + part.nbytes > files[part.path].size:
                raise shrunk(part.path)
        self._files = list(files.values())
        self._file_of = np.array([list(files).index(part.path) for part in parts], np.int32)
        self._row_bytes = parts[0].format.size(parts[0].shape[1])
        edges = np.cumsum([0, *(part.shape[0] for part in parts)], dtype=np.int64)
        self._stops = edges[1:]
        # Where the table's row 0 would be, if each part's file held it.
        self._origins = np.array([part.offset for part in parts]) - edges[:-1] * self._row_bytes
        self._levels = scale * _e4m3_values() if parts[0].format.name == "F8_E4M3" else None

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """int64 `rows`, into contiguous float32 with room for them all."""
        rows, format = rows.ravel(), self._first.format
        parts = self._stops.searchsorted(rows, "right")
        data, out = np.empty((len(rows), self._row_bytes), np.uint8), out.reshape(len(rows), -1)
        offsets = self._origins[parts] + rows * self._row_bytes
        native.gather_rows(self._processor, self._files, self._file_of[parts], offsets, data)
        if self._levels is not None:
            self._levels.take(data, out=out, mode="clip")
            return
        columns = out.shape[1]
        if not native.recode(format.name, codebook(format), data, columns, "F32", out.view("u1")):
            raise EngineError(
                f"{self._first.path} is damaged: tensor {self._first.name!r} holds numbers that "
                "are infinite or undefined. Download or convert the model again."
            )
        if self._scale != 1:
            out *= self._scale


def _e4m3_values() -> np.ndarray:
    codes = np.arange(256, dtype=np.uint8).reshape(2, -1)
    blocks = np.hstack([np.ones((2, 1), np.float32).view(np.uint8), codes])
    return decode_own(blocks, FORMATS["F8_128"]).ravel()

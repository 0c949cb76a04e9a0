"""Rows of a table that may be larger than RAM, read from the mappings of its files."""

from collections.abc import Sequence

import numpy as np

from engine.formats import FORMATS, cpu_codebook, decode_own
from engine.kernels.conversion import shrunk
from engine.native import native
from engine.weights import StoredTensor


class RowTable:
    """Its parts have one format and width, and lie in their files as they are."""

    def __init__(
        self, processor: native.Processor, parts: Sequence[StoredTensor], scale: float
    ) -> None:
        self._processor, self._format, self._scale = processor, parts[0].format, scale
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
        offsets = np.array([part.offset for part in parts], np.int64)
        self._origins = offsets - edges[:-1] * self._row_bytes
        self._levels = scale * _e4m3_values() if parts[0].format.name == "F8_E4M3" else None

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """int64 `rows`, into contiguous float32 with room for them all."""
        rows, format = rows.ravel(), self._format
        parts = self._stops.searchsorted(rows, "right")
        data, out = np.empty((len(rows), self._row_bytes), np.uint8), out.reshape(len(rows), -1)
        offsets = self._origins[parts] + rows * self._row_bytes
        native.gather_rows(self._processor, self._files, self._file_of[parts], offsets, data)
        if self._levels is not None:
            self._levels.take(data, out=out, mode="clip")
            return
        matrix = native.Matrix(
            self._processor, format.name, data.ravel(), *out.shape, cpu_codebook(format)
        )
        self._processor.dequantise_rows(
            matrix, np.arange(len(out), dtype=np.int32), self._scale, out
        )


def _e4m3_values() -> np.ndarray:
    codes = np.arange(256, dtype=np.uint8).reshape(2, -1)
    blocks = np.hstack([np.ones((2, 1), np.float32).view(np.uint8), codes])
    return decode_own(blocks, FORMATS["F8_128"]).ravel()

"""Experts as KTransformers' converter writes them for AMXINT4 and AMXINT8.

Each matrix is cut into one part for each NUMA node: gate and up by rows, down by columns. Parts are
flat, so their sizes alone tell their number and their bits.
"""

import numpy as np

from engine.checkpoint import Checkpoint
from engine.errors import EngineError
from engine.kernels.conversion import read_floats
from engine.kernels.ops import ExpertWeights
from engine.native import native
from engine.weights import AmxTiles, StoredTensor

PART_MARK = ".numa."
# Transposed copies, which the converter can add for training.
BACKWARD_MARK = "_bwd_exps."
ANOTHER_MODEL = "Check that the expert folder was converted from this model, and is complete."

_Shape = tuple[int, int]
_STRIP_ROWS, _TILE_BITS = 32, 512
# What a row's largest weight becomes, as a multiple of its scale.
_TOP_LEVEL = {4: 7 * 16, 8: 127}


class AmxExperts:
    def __init__(self, checkpoint: Checkpoint, unused: set[str]) -> None:
        """It takes the names that it accounts for out of `unused`."""
        self._stored = checkpoint.tensors
        self._unused = unused
        self._example = next((t for name, t in self._stored.items() if PART_MARK in name), None)
        self._order_checked = False

    @property
    def present(self) -> bool:
        return self._example is not None

    def layer(self, layer: int, count: int, width: int, hidden: int) -> ExpertWeights:
        first = f"blk.{layer}.ffn_gate_exps.0{PART_MARK}0"
        levels, scales = self._find(f"{first}.weight"), self._find(f"{first}.scale")
        rows = scales.nbytes // 4
        if not rows or width % rows or rows % _STRIP_ROWS:
            raise _foreign(scales, f"{rows:,} rows, which is no part of an expert's {width:,}")
        bits = levels.nbytes * 8 / (rows * hidden)
        if bits not in _TOP_LEVEL or hidden * bits % _TILE_BITS or rows * bits % _TILE_BITS:
            shape = f"{rows:,} x {hidden:,}"
            raise _foreign(levels, f"{levels.nbytes:,} bytes, not tiles of {shape} at 4 or 8 bits")

        def projection(role: str, shape: _Shape, part: _Shape) -> tuple[StoredTensor, ...]:
            return tuple(
                self._matrix(f"blk.{layer}.ffn_{role}_exps.{expert}", shape, part, int(bits))
                for expert in range(count)
            )

        gate, up = (projection(role, (width, hidden), (rows, hidden)) for role in ("gate", "up"))
        down = projection("down", (hidden, width), (hidden, rows))
        if not self._order_checked:
            _check_tile_order(gate[0], scales, int(bits))
            self._order_checked = True
        return ExpertWeights(gate, up, down)

    def _matrix(self, stem: str, shape: _Shape, part: _Shape, bits: int) -> StoredTensor:
        rows, columns = part
        places = []
        for number in range(shape[0] * shape[1] // (rows * columns)):
            levels = self._take(
                f"{stem}{PART_MARK}{number}.weight", "I8", rows * columns * bits // 8
            )
            scales = self._take(f"{stem}{PART_MARK}{number}.scale", "F32", rows)
            places.append((levels.path, levels.offset, scales.path, scales.offset))
        recipe = AmxTiles(bits, rows, columns, tuple(places))
        return StoredTensor(stem, places[0][0], 0, shape, recipe.format, None, recipe)

    def _take(self, name: str, kind: str, count: int) -> StoredTensor:
        tensor = self._find(name)
        if tensor.shape != (count,) or tensor.format.name != kind:
            found = f"{tensor.format.name} {list(tensor.shape)}"
            raise _foreign(tensor, f"{found}, where this model calls for {kind} [{count}]")
        self._unused.discard(name)
        return tensor

    def _find(self, name: str) -> StoredTensor:
        tensor = self._stored.get(name)
        if tensor is None:
            assert self._example is not None
            raise EngineError(
                f"The experts in {self._example.path.parent} lack {name}. {ANOTHER_MODEL}"
            )
        return tensor


def _foreign(tensor: StoredTensor, found: str) -> EngineError:
    return EngineError(f"{tensor.path}: tensor {tensor.name} has {found}. {ANOTHER_MODEL}")


def _check_tile_order(gate: StoredTensor, scales: StoredTensor, bits: int) -> None:
    """Other methods use the same names and sizes. Read in their order, rows lose their peaks."""
    rows = min(native.amx_band_rows(bits), scales.shape[0])
    peaks = np.abs(read_floats(gate.rows(0, rows))).max(axis=1)
    expected = read_floats(scales.rows(0, rows).as_matrix())[0] * _TOP_LEVEL[bits]
    if (peaks < 0.995 * expected - 1e-5).any():  # Scales were rounded to float16.
        raise EngineError(
            f"{gate.path}: tensor {gate.name} is not in the tile order of AMXINT{bits}. Convert "
            "the experts with --quant-method int4 or int8, or use the base model's own."
        )

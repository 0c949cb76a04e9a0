"""A tensor where it lies in a checkpoint file, or how it is derived from what lies there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from engine.formats import FORMATS, Format, TrellisFormat

_SHARED_SCALES = replace(FORMATS["Q4_128"], shares_scales=True)

# A recipe describes a whole matrix. They are tuples, as a model may need a million of them.


class ScaledFloats(NamedTuple):
    """Bytes of e4m3, with a matrix of scales that each cover a rectangle of them."""

    values: "StoredTensor"
    scales: "StoredTensor"
    rows_per_scale: int
    columns_per_scale: int


class PackedNibbles(NamedTuple):
    """Rows of nibbles that lie 8 above their levels, with scales for equal runs of each row."""

    values: "StoredTensor"
    scales: "StoredTensor"


class ScaledNibbles(NamedTuple):
    """Bytes of two e2m1 floats, the first one low, with a byte of e8m0 for each 32 floats."""

    values: "StoredTensor"
    scales: "StoredTensor"


class AmxTiles(NamedTuple):
    """Equal parts, stacked or side by side, in KTransformers' tile order with a scale a row."""

    bits: int
    part_rows: int
    part_columns: int
    # The file and offset of each part's levels, then those of its scales.
    parts: tuple[tuple[Path, int, Path, int], ...]

    @property
    def format(self) -> Format:
        if self.bits == 8:
            return FORMATS["Q8_0"]
        return _SHARED_SCALES if self.part_columns % 512 == 0 else FORMATS["Q4_128"]


class Trellis(NamedTuple):
    """EXL3's tiles, with scales that are float16, or else signs packed into words."""

    tiles: "StoredTensor"
    input_scales: "StoredTensor"
    output_scales: "StoredTensor"
    bands: Sequence[int]  # the file's, in this matrix's order


class TrellisScales(NamedTuple):
    """Some blocks of a Trellis's scales, as rows of float16."""

    source: "StoredTensor"
    blocks: Sequence[int]


class Recoded(NamedTuple):
    """Another tensor's weights, rounded to this one's format."""

    source: "StoredTensor"


class HeadRows(NamedTuple):
    """The same range of rows from each head of another matrix."""

    source: "StoredTensor"
    rows_per_head: int
    start: int
    stop: int
    transposed: bool  # each head's by itself


class HeadColumns(NamedTuple):
    """The same range of columns from each head of another matrix, cut between blocks."""

    source: "StoredTensor"
    columns_per_head: int
    start: int
    stop: int


# n is the length of a row.
Function: TypeAlias = Literal["1 + x", "-exp(x)", "x / sqrt(n)"]


class Mapped(NamedTuple):
    """A function of each of another tensor's weights, as float32."""

    source: "StoredTensor"
    function: Function


class Stacked(NamedTuple):
    """A row of float32 for each of some vectors."""

    vectors: tuple["StoredTensor", ...]


Recipe: TypeAlias = (
    ScaledFloats
    | PackedNibbles
    | ScaledNibbles
    | AmxTiles
    | Trellis
    | TrellisScales
    | Recoded
    | HeadRows
    | HeadColumns
    | Mapped
    | Stacked
)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Row-major, with blocks along the last axis. It holds no open file, so it can be pickled."""

    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    format: Format
    # For a range of a matrix's columns: the bytes from one row to the next.
    row_stride: int | None = None
    # With a recipe, the tensor is the part of its matrix that starts at the row and column
    # `corner`, where all axes but the last count as rows. `path` then only serves messages.
    recipe: Recipe | None = None
    corner: tuple[int, int] = (0, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        # Several times faster than the way of dataclasses.
        place = self.name, self.path, self.offset, self.shape, self.format
        return StoredTensor, (*place, self.row_stride, self.recipe, self.corner)

    @property
    def in_place(self) -> bool:
        """Whether kernels can use it from the file's mapping. If not, it needs `nbytes` of RAM."""
        return self.row_stride is None and self.recipe is None

    @property
    def lead(self) -> int:
        """The rows before its first one that are loaded with it, as they share a band."""
        return self.corner[0] % self.format.band_rows

    @property
    def bands(self) -> range:
        """Of its recipe's bands, those that it has rows of."""
        top, size = self.corner[0], self.format.band_rows
        return range(top // size, -(-(top + self.shape[0]) // size))

    @property
    def nbytes(self) -> int:
        if isinstance(self.format, TrellisFormat) and all(self.shape):
            scales, band = self.format.part_bytes(self.shape[1])
            return scales + len(self.bands) * band
        return self.format.size(math.prod(self.shape))

    @property
    def extent(self) -> int:
        """The bytes of the file from its first to its last, if it has no recipe."""
        if self.row_stride is None or not self.nbytes:
            return self.nbytes
        return (self.shape[0] - 1) * self.row_stride + self.format.size(self.shape[1])

    def rows(self, start: int, stop: int) -> "StoredTensor":
        """A range of the first axis."""
        return self._from(start, (stop - start, *self.shape[1:]))

    def columns(self, start: int, stop: int) -> "StoredTensor":
        """A range of a matrix's columns, cut between blocks."""
        rows, columns = self.shape
        if stop - start == columns:
            return self
        if isinstance(self.recipe, Trellis) and start % self.format.block_weights and start < stop:
            return self.recoded(FORMATS["BF16"]).columns(start, stop)
        if self.recipe is not None:
            corner = self.corner[0], self.corner[1] + start
            format = replace(self.format, shares_scales=False) if start % 512 else self.format
            return replace(self, shape=(rows, stop - start), corner=corner, format=format)
        return replace(
            self,
            offset=self.offset + self.format.size(start),
            shape=(rows, stop - start),
            row_stride=self.row_stride or self.format.size(columns),
        )

    def unstack(self) -> tuple["StoredTensor", ...]:
        """One tensor for each index of the first axis."""
        shape = self.shape[1:]
        return tuple(self._from(index, shape) for index in range(self.shape[0]))

    def split(self, count: int) -> tuple["StoredTensor", ...]:
        """Equal ranges of the first axis."""
        each = self.shape[0] // count
        return tuple(self.rows(start, start + each) for start in range(0, self.shape[0], each))

    def as_matrix(self) -> "StoredTensor":
        """With all axes but the last as its rows."""
        if len(self.shape) == 2:
            return self
        return self._from(0, (math.prod(self.shape[:-1]), self.shape[-1]))

    def derive(self, recipe: Recipe, shape: tuple[int, ...], format: Format) -> "StoredTensor":
        return StoredTensor(self.name, self.path, 0, shape, format, None, recipe)

    def recoded(self, format: Format, shape: tuple[int, ...] | None = None) -> "StoredTensor":
        """`shape` may leave out the last columns."""
        return self.derive(Recoded(self), shape or self.shape, format)

    def head_rows(self, heads: int, start: int, stop: int) -> "StoredTensor":
        """Those rows of each of a matrix's heads: [heads * (stop - start), columns]."""
        rows, columns = self.shape
        each, shape = rows // heads, (heads * (stop - start), columns)
        if not isinstance(self.recipe, Trellis):
            return self.derive(HeadRows(self, each, start, stop, False), shape, self.format)
        if (self.lead | each | start | stop) % self.format.band_rows:
            return self.recoded(FORMATS["BF16"]).head_rows(heads, start, stop)
        firsts = enumerate(range(0, rows, self.format.band_rows), self.bands.start)
        bands = tuple(self.recipe.bands[band] for band, row in firsts if start <= row % each < stop)
        recipe = self.recipe._replace(bands=bands)
        return replace(self, shape=shape, recipe=recipe, corner=(0, self.corner[1]))

    def head_rows_transposed(self, heads: int, start: int, stop: int) -> "StoredTensor":
        """The same, as floats: [heads * columns, stop - start]."""
        # Rounding on the way would gain nothing.
        source = self
        if isinstance(self.recipe, Recoded) and self.recipe.source.shape == self.shape:
            source = self.recipe.source
        rows, columns = self.shape
        format = source.format if source.format.block_weights == 1 else FORMATS["F16"]
        recipe = HeadRows(source, rows // heads, start, stop, transposed=True)
        return self.derive(recipe, (heads * columns, stop - start), format)

    def head_columns(self, heads: int, start: int, stop: int) -> "StoredTensor":
        """Those columns of each of a matrix's heads: [rows, heads * (stop - start)]."""
        if heads == 1 or start == stop:
            return self.columns(start, stop)
        if isinstance(self.recipe, Trellis):
            return self.recoded(FORMATS["BF16"]).head_columns(heads, start, stop)
        rows, columns = self.shape
        recipe = HeadColumns(self, columns // heads, start, stop)
        return self.derive(recipe, (rows, heads * (stop - start)), self.format)

    def mapped(self, function: Function) -> "StoredTensor":
        return self.derive(Mapped(self, function), self.shape, FORMATS["F32"])

    def _from(self, index: int, shape: tuple[int, ...]) -> "StoredTensor":
        """The tensor of that shape which starts at an index of the first axis."""
        offset, corner = self.offset, self.corner
        if self.recipe is None:
            offset += index * (self.row_stride or self.format.size(math.prod(self.shape[1:])))
        elif index:
            corner = corner[0] + index * math.prod(self.shape[1:-1]), corner[1]
        return StoredTensor(
            self.name, self.path, offset, shape, self.format, self.row_stride, self.recipe, corner
        )

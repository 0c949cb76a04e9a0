"""Reading a piece of a tensor on one thread, in the format that the kernels are to see."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import assert_never

import numpy as np

from engine.errors import EngineError
from engine.formats import FORMATS, TRELLIS_BLOCK, TrellisFormat, cpu_codebook
from engine.kernels import trellis
from engine.native import native
from engine.weights import (
    AmxTiles,
    HeadColumns,
    HeadRows,
    Mapped,
    PackedNibbles,
    Recoded,
    ScaledFloats,
    ScaledNibbles,
    Stacked,
    StoredTensor,
    Trellis,
    TrellisScales,
)

_F32, _F8 = FORMATS["F32"], FORMATS["F8_128"]


def fill(matrix: StoredTensor, out: np.ndarray) -> None:
    """`out` has a row of bytes for each of the matrix's, or for each band of a trellis."""
    recipe = matrix.recipe
    top, left = matrix.corner
    rows, columns = range(top, top + matrix.shape[0]), range(left, left + matrix.shape[1])
    match recipe:
        case None:
            _copy(matrix, out)
        case ScaledFloats():
            _check(matrix, _scaled_floats(recipe, rows, columns, out))
        case PackedNibbles():
            _check(matrix, _packed_nibbles(recipe, rows, columns, matrix.format.name, out))
        case ScaledNibbles():
            _check(matrix, _scaled_nibbles(recipe, rows, columns, out))
        case AmxTiles():
            _check(matrix, _amx_tiles(recipe, rows, columns, out))
        case Trellis():
            planes = trellis.to_planes(_tiles(matrix))
            out.view(np.uint32).reshape(planes.shape)[:] = planes
        case TrellisScales():
            out.view(np.float16)[:] = _trellis_scales(*recipe)
        case Recoded():
            _recode(_part(recipe.source, rows, columns), matrix.format.name, out)
        case HeadRows():
            _head_rows(recipe, rows, columns, out)
        case HeadColumns():
            _head_columns(recipe, rows, columns, out)
        case Mapped():
            out.view(np.float32)[:] = _mapped(recipe, rows, columns)
        case Stacked():
            for row, vector in zip(out, recipe.vectors[top:], strict=False):
                row.view(np.float32)[:] = read_floats(_window(vector, range(1), columns))
        case _:
            assert_never(recipe)


def read_bytes(matrix: StoredTensor) -> np.ndarray:
    out = np.empty((matrix.shape[0], matrix.format.size(matrix.shape[1])), np.uint8)
    fill(matrix, out)
    return out


def read_floats(matrix: StoredTensor) -> np.ndarray:
    out = np.empty(matrix.shape, np.float32)
    _recode(matrix, _F32.name, out.view(np.uint8))
    return out


def trellis_pieces(
    matrix: StoredTensor, out: np.ndarray, piece_bytes: int
) -> Iterator[tuple[StoredTensor, np.ndarray]]:
    """Its scales, and then runs of columns, which lie together in the file. Each is for `fill`."""
    assert isinstance(matrix.recipe, Trellis) and isinstance(matrix.format, TrellisFormat)
    head, band = matrix.format.part_bytes(columns := matrix.shape[1])
    bands, scale_bytes = out[head:].reshape(-1, band), 2 * TRELLIS_BLOCK
    places = out[:head].reshape(-1, scale_bytes), bands[:, :scale_bytes]
    for scales, place in zip(_scales_of(matrix), places, strict=True):
        yield matrix.derive(scales, (len(place), TRELLIS_BLOCK), FORMATS["F16"]), place
    tiles, size = matrix.recipe.tiles, matrix.format.size
    step = max(piece_bytes * tiles.shape[0] // (8 * tiles.nbytes), 1) * TRELLIS_BLOCK
    for start in range(0, columns, step):
        place = bands[:, scale_bytes + size(start * TRELLIS_BLOCK) :][
            :, : size(step * TRELLIS_BLOCK)
        ]
        yield matrix.columns(start, min(start + step, columns)), place


def shrunk(path: Path) -> EngineError:
    return EngineError(f"{path} has shrunk since it was opened. Start again.")


def _read_buffered(path: Path, offset: int, rest: memoryview) -> None:
    # Unlike a mapping, this takes no page faults, and a failing disk is an error and no crash.
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            while rest:
                if not (count := file.readinto(rest)):
                    raise shrunk(path)
                rest = rest[count:]
    except OSError as error:
        raise EngineError(
            f"Cannot read {path}: {error.strerror}. Check the file and its disk, and start again."
        ) from None


# How this thread reads. Those that page experts in keep clear of the file cache.
reader: ContextVar[Callable[[Path, int, memoryview], None]] = ContextVar(
    "reader", default=_read_buffered
)


def _read_into(path: Path, offset: int, out: np.ndarray) -> np.ndarray:
    reader.get()(path, offset, out.data.cast("B"))
    return out


def _copy(matrix: StoredTensor, out: np.ndarray) -> None:
    if matrix.row_stride is None:
        _read_into(matrix.path, matrix.offset, out)
    else:
        whole_rows = np.empty((len(out), matrix.row_stride), np.uint8)
        _read_into(matrix.path, matrix.offset, whole_rows.ravel()[: matrix.extent])
        out[:] = whole_rows[:, : out.shape[1]]


def _window(tensor: StoredTensor, rows: range, columns: range) -> StoredTensor:
    return tensor.as_matrix().rows(rows.start, rows.stop).columns(columns.start, columns.stop)


def _part(tensor: StoredTensor, rows: range, columns: range) -> StoredTensor:
    """A window that is only to be decoded, and so may start inside a trellis's block."""
    if not isinstance(tensor.recipe, Trellis):
        return _window(tensor, rows, columns)
    corner = tensor.corner[0] + rows.start, tensor.corner[1] + columns.start
    return replace(tensor, shape=(len(rows), len(columns)), corner=corner)


def _runs(span: range, size: int) -> Iterator[tuple[int, range, slice]]:
    """Cut at multiples of `size`: each run's number, its place in that run, and in the span."""
    for number in range(span.start // size, -(-span.stop // size)):
        base = number * size
        start, stop = max(span.start, base), min(span.stop, base + size)
        yield number, range(start - base, stop - base), slice(start - span.start, stop - span.start)


def _mapped(recipe: Mapped, rows: range, columns: range) -> np.ndarray:
    values = read_floats(_window(recipe.source, rows, columns))
    if recipe.function == "x / sqrt(n)":
        return np.asarray(values / np.float32(recipe.source.shape[-1] ** 0.5))
    return np.asarray(1 + values if recipe.function == "1 + x" else -np.exp(values))


def _check(matrix: StoredTensor, in_range: bool) -> None:
    if not in_range:
        raise EngineError(
            f"{matrix.path} is damaged: tensor {matrix.name!r} holds numbers that are infinite, "
            "undefined or far too large for weights. Download or convert the model again."
        )


def _recode(source: StoredTensor, format: str, out: np.ndarray) -> None:
    columns = source.shape[1]
    unit = source.format.block_weights
    if isinstance(source.recipe, Trellis):
        data, kind = _trellis_floats(source).view(np.uint8), _F32
    elif columns % unit or source.corner[1] % unit:
        # Only derived tensors get here: a finer format was cut inside one of their blocks.
        lead = source.corner[1] % unit
        whole = source.columns(-lead, -(-(lead + columns) // unit) * unit - lead)
        data = np.ascontiguousarray(read_floats(whole)[:, lead : lead + columns]).view(np.uint8)
        kind = _F32
    else:
        data, kind = read_bytes(source), source.format
    _check(source, native.recode(kind.name, cpu_codebook(kind), data, columns, format, out))


def _block_scales(
    scales: StoredTensor, rows: np.ndarray, columns: range, block: int, columns_per_scale: int
) -> np.ndarray:
    """A float32 for each block of the columns, from each of those rows of the scales."""
    scales = scales.as_matrix().rows(int(rows[0]), int(rows[-1]) + 1)
    if scales.format.name == "F8_E8M0":
        exponents = read_bytes(scales).astype(np.uint32)
        table = np.maximum(exponents << 23, 1 << 22).view(np.float32)
    else:
        table = read_floats(scales)
    starts = np.arange(columns.start, columns.stop, block)
    each_row: np.ndarray = table.take(starts // columns_per_scale, axis=1).take(rows - rows[0], 0)
    return each_row


def _scaled_floats(recipe: ScaledFloats, rows: range, columns: range, out: np.ndarray) -> bool:
    scale_rows = np.arange(rows.start, rows.stop) // recipe.rows_per_scale
    scales = _block_scales(
        recipe.scales, scale_rows, columns, _F8.block_weights, recipe.columns_per_scale
    )
    # The last block of a row may be partial.
    present = range(columns.start, min(columns.stop, recipe.values.shape[-1]))
    return native.join_floats(read_bytes(_window(recipe.values, rows, present)), scales, out)


def _packed_nibbles(
    recipe: PackedNibbles, rows: range, columns: range, format: str, out: np.ndarray
) -> bool:
    group = recipe.values.shape[-1] * 8 // recipe.scales.shape[-1]
    block = FORMATS[format].block_weights
    scales = _block_scales(recipe.scales, np.arange(rows.start, rows.stop), columns, block, group)
    words = _window(recipe.values, rows, range(columns.start // 8, columns.stop // 8))
    return native.join_nibbles(read_bytes(words), scales, out)


def _scaled_nibbles(recipe: ScaledNibbles, rows: range, columns: range, out: np.ndarray) -> bool:
    values, scales = (
        read_bytes(_window(part, rows, range(columns.start // each, columns.stop // each)))
        for part, each in ((recipe.values, 2), (recipe.scales, 32))
    )
    return native.join_mxfp4(values, scales, out)


def _amx_tiles(recipe: AmxTiles, rows: range, columns: range, out: np.ndarray) -> bool:
    format = recipe.format
    band = native.amx_band_rows(recipe.bits)
    row_bytes = recipe.part_columns * recipe.bits // 8
    in_range = True
    for below, part_rows, out_rows in _runs(rows, recipe.part_rows):
        # Tile order mixes the rows of a band.
        start = part_rows.start // band * band
        count = min(-(-part_rows.stop // band) * band, recipe.part_rows) - start
        for beside, part_columns, out_columns in _runs(columns, recipe.part_columns):
            path, offset, scale_path, scale_offset = recipe.parts[below + beside]
            tiles = np.empty((count, row_bytes), np.uint8)
            scales = np.empty(count, np.float32)
            in_range &= native.untile(
                _read_into(path, offset + start * row_bytes, tiles),
                _read_into(scale_path, scale_offset + start * 4, scales),
                recipe.bits,
                part_rows.start - start,
                part_columns.start,
                out[out_rows, format.size(out_columns.start) : format.size(out_columns.stop)],
            )
    return in_range


def _scales_of(matrix: StoredTensor) -> tuple[TrellisScales, TrellisScales]:
    """Those of all the blocks of columns, and of all the bands, that a trellis's window touches."""
    assert isinstance(matrix.recipe, Trellis)
    left, bands = matrix.corner[1], matrix.bands
    blocks = range(left // TRELLIS_BLOCK, -(-(left + matrix.shape[1]) // TRELLIS_BLOCK))
    return (
        TrellisScales(matrix.recipe.input_scales, blocks),
        TrellisScales(matrix.recipe.output_scales, matrix.recipe.bands[bands.start : bands.stop]),
    )


def _trellis_scales(source: StoredTensor, blocks: Sequence[int]) -> np.ndarray:
    data = read_bytes(source.as_matrix())
    if source.format.name == "F16":
        scales = data.view(np.float16)
    else:
        scales = 1 - 2 * np.unpackbits(data, bitorder="little").astype(np.float16)
    _check(source, bool(np.isfinite(scales).all()))
    return scales.reshape(-1, TRELLIS_BLOCK).take(blocks, 0)


def _tiles(matrix: StoredTensor) -> np.ndarray:
    """Those that go with its scales."""
    assert isinstance(matrix.recipe, Trellis)
    (_, blocks), (_, bands) = _scales_of(matrix)
    steps, count, shorts = matrix.recipe.tiles.shape
    flat = replace(matrix.recipe.tiles, shape=(steps, count * shorts))
    words = read_bytes(flat.rows(8 * blocks[0], 8 * blocks[-1] + 8)).view(np.uint32)
    words = words.reshape(len(words), -1, 4 * shorts)
    chosen = (
        words[:, bands.start : bands.stop] if isinstance(bands, range) else words.take(bands, 1)
    )
    return chosen.reshape(len(words), -1, shorts // 2)


def _trellis_floats(matrix: StoredTensor) -> np.ndarray:
    assert isinstance(matrix.format, TrellisFormat)
    inputs, outputs = (_trellis_scales(*each).ravel() for each in _scales_of(matrix))
    weights = trellis.decode(_tiles(matrix), inputs, outputs, matrix.format)
    (rows, columns), left = matrix.shape, matrix.corner[1] % TRELLIS_BLOCK
    return weights[matrix.lead : matrix.lead + rows, left : left + columns].copy()


def _head_columns(recipe: HeadColumns, rows: range, columns: range, out: np.ndarray) -> None:
    size = recipe.source.format.size
    for head, wanted, places in _runs(columns, recipe.stop - recipe.start):
        first = head * recipe.columns_per_head + recipe.start
        taken = _window(recipe.source, rows, range(first + wanted.start, first + wanted.stop))
        out[:, size(places.start) : size(places.stop)] = read_bytes(taken)


def _head_rows(recipe: HeadRows, rows: range, columns: range, out: np.ndarray) -> None:
    source = recipe.source
    if recipe.rows_per_head == 2 and recipe.stop - recipe.start == 1 and not recipe.transposed:
        # Every other row: too many heads to read one by one.
        both = _window(source, range(2 * rows.start, 2 * rows.stop), columns)
        out[:] = read_bytes(both)[recipe.start :: 2]
        return
    rows_each = source.shape[1] if recipe.transposed else recipe.stop - recipe.start
    for head, wanted, out_rows in _runs(rows, rows_each):
        first = head * recipe.rows_per_head + recipe.start
        if not recipe.transposed:
            taken = range(first + wanted.start, first + wanted.stop)
            fill(_window(source, taken, columns), out[out_rows])
            continue
        part = source.rows(first + columns.start, first + columns.stop)
        if source.format.block_weights == 1:
            weights = read_bytes(part).view(f"u{source.format.block_bytes}")
        else:
            weights = read_floats(part).astype(np.float16)
        out[out_rows].view(weights.dtype)[:] = weights[:, wanted.start : wanted.stop].T

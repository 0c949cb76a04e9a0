"""The header of one safetensors file.

The safetensors package gives no offsets, and maps the whole file to read one.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from engine.checkpoint.fields import Fields
from engine.checkpoint.files import (
    MAX_HEADER_BYTES,
    check_extents,
    cut_off,
    damaged,
    opened,
    parse_fields,
)
from engine.errors import EngineError
from engine.formats import FORMATS, RAW_TYPES, Format
from engine.weights import StoredTensor

MAX_AXES = 8
_TAIL_BYTES = 1024
_DATA_END = re.compile(rb'"data_offsets": ?\[\d+, ?(\d{1,19})\]')


def check_at_a_glance(path: Path) -> None:
    """Find a file that is cut off or of another kind, without parsing the header of a sound one.

    Writers list the last tensor last. Any other fault is left to `read_safetensors_header`.
    """
    with opened(path) as (file, size):
        start = _data_start(path, file, size)
        file.seek(max(8, start - _TAIL_BYTES))
        ends = _DATA_END.findall(file.read(start - file.tell()))
    if ends and start + int(ends[-1]) > size:
        read_safetensors_header(path)


def read_safetensors_header(
    path: Path, unwanted: Callable[[str], object] | None = None
) -> list[StoredTensor]:
    with opened(path) as (file, size):
        start = _data_start(path, file, size)
        header = parse_fields(file.read(start - 8), path)
    # A set may have over half a million tensors, but of a few kinds, so each kind is checked once.
    kinds: dict[tuple[Any, ...], StoredTensor] = {}
    tensors, extents = [], []
    for name, entry in header.values.items():
        if name == "__metadata__" or (unwanted and unwanted(name)):
            continue
        try:
            first, end = entry["data_offsets"]
            key = entry["dtype"], end - first, *entry["shape"]
            kind = kinds.get(key) if type(first) is int and 0 <= first < 1 << 63 else None
        except (LookupError, TypeError, ValueError, OverflowError):
            key, kind = (), None
        if kind is None:
            kind = kinds[key] = _checked_tensor(path, name, header.section(name))
        tensors.append(StoredTensor(name, path, start + first, kind.shape, kind.format))
        extents.append((start + first, start + int(end), name))
    check_extents(path, size, extents)
    return tensors


def _data_start(path: Path, file: BinaryIO, size: int) -> int:
    if size < 8:
        raise cut_off(path, 8, size)
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise EngineError(
            f"{path} is not a safetensors file: its header would have {length:,} bytes. "
            "Download it again."
        )
    if 8 + length > size:
        raise cut_off(path, 8 + length, size)
    return 8 + length


def _checked_tensor(path: Path, name: str, entry: Fields) -> StoredTensor:
    dtype = entry.text("dtype")
    shape, offsets = entry.list_of(int, "shape"), entry.list_of(int, "data_offsets")
    if (
        len(shape) > MAX_AXES
        or len(offsets) != 2
        or not all(0 <= number < 1 << 63 for number in (*shape, *offsets, offsets[1] - offsets[0]))
    ):
        raise damaged(path, f"tensor {name!r} has an impossible shape or place")
    weights, nbytes = math.prod(shape), offsets[1] - offsets[0]
    # A type that no kernel decodes needs only its name and its extent.
    format = FORMATS.get(dtype) or RAW_TYPES.get(dtype) or Format(dtype, max(weights, 1), nbytes)
    if format.size(weights) != nbytes or (dtype in FORMATS and format.block_weights > 1):
        raise damaged(path, f"tensor {name!r} has {nbytes:,} bytes for {weights:,} {dtype} values")
    return StoredTensor(name, path, offsets[0], tuple(shape), format)

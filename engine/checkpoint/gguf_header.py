"""The header of one GGUF file.

The gguf package's reader makes arrays for every token, which takes seconds, and trusts all counts.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf.constants import GGML_QUANT_SIZES

from engine.checkpoint.fields import Fields
from engine.checkpoint.files import MAX_HEADER_BYTES, check_extents, cut_off, damaged, opened
from engine.errors import EngineError
from engine.formats import FORMATS, OWN_FORMATS, Format
from engine.weights import StoredTensor

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_ARRAY_ITEMS = 1 << 23  # in all of a file's arrays together
MAX_AXES = 4
PEEK_BYTES = 128

_STRING, _ARRAY = 8, 9
# struct's code for each other type of value.
_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_FORMATS = {
    int(kind): FORMATS.get(kind.name, Format(kind.name, *sizes))
    for kind, sizes in GGML_QUANT_SIZES.items()
}
_SUPPORTED = [name for name in FORMATS if name not in OWN_FORMATS]


@dataclass(frozen=True)
class GgufHeader:
    metadata: Fields
    tensors: list[StoredTensor]


def read_gguf_header(path: Path) -> GgufHeader:
    with opened(path) as (file, size):
        magic = file.read(4)
        if not b"GGUF".startswith(magic):
            raise EngineError(
                f"{path} is not a GGUF file: it starts with {magic!r}. "
                "Give a GGUF file, a safetensors folder or a Hugging Face name."
            )
        if size < 24:
            raise cut_off(path, 24, size)
        with mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
            header = _Parser(path, data, size).header()
    check_extents(path, size, ((t.offset, t.offset + t.nbytes, t.name) for t in header.tensors))
    return header


def peek_architecture(start: bytes) -> str | None:
    """From a file's first PEEK_BYTES, if it is the first setting, as all common writers have it."""
    key = b"general.architecture"
    lead = struct.pack("<Q", len(key)) + key + struct.pack("<I", _STRING)
    if not start.startswith(lead, 24):
        return None
    rest = start[24 + len(lead) :]
    end = 8 + int.from_bytes(rest[:8], "little")
    return rest[8:end].decode(errors="replace") if end <= len(rest) else None


def peek_tensors(path: Path, start: bytes, size: int) -> list[StoredTensor] | None:
    """From the first bytes of a file of `size`. None if the header goes on beyond them."""
    if not start.startswith(b"GGUF"):
        return []
    parser = _Parser(path, start, size)
    try:
        return parser.header().tensors
    except EngineError:
        if parser.ran_out:
            return None
        raise


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap | bytes, file_size: int) -> None:
        self._path = path
        self._data = data
        self._file_size = file_size
        self._at = 4
        self._items_left = MAX_ARRAY_ITEMS
        self.ran_out = False

    def header(self) -> GgufHeader:
        version = self._integer("I")
        if version not in (2, 3):
            kind = "big-endian GGUF" if version >> 24 in (2, 3) else f"GGUF version {version}"
            raise EngineError(
                f"{self._path} is {kind}; Windlass reads little-endian versions 2 and 3. "
                "Download or convert the model again."
            )
        tensor_count = self._count("Q", MAX_TENSORS, "tensors")
        key_count = self._count("Q", MAX_KEYS, "settings")
        values = {self._strings(1)[0]: self._value() for _ in range(key_count)}
        metadata = Fields(values, str(self._path))
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        start = self._at + -self._at % metadata.integer("general.alignment", 32)
        if len({name for name, *_ in entries}) < len(entries):
            raise damaged(self._path, "two tensors have the same name")
        tensors = [
            StoredTensor(name, self._path, start + offset, shape, format)
            for name, shape, format, offset in entries
        ]
        return GgufHeader(metadata, tensors)

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], Format, int]:
        name = self._strings(1)[0]
        shape = self._unpack("Q", self._count("I", MAX_AXES, "axes in a tensor"))[::-1]
        kind, offset = self._integer("I"), self._integer("Q")
        format = _FORMATS.get(kind)
        if format is None:
            raise EngineError(
                f"{self._path}: tensor {name!r} has a type that standard GGUF does not define "
                f"(number {kind}), perhaps from a fork or a newer release of llama.cpp. "
                f"Use a quantisation made of {', '.join(_SUPPORTED)}."
            )
        if (shape[-1] if shape else 1) % format.block_weights:
            raise damaged(self._path, f"tensor {name!r} has rows of partial {format.name} blocks")
        return name, shape, format, offset

    def _value(self) -> Any:
        kind = self._integer("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        kind = self._integer("I")
        count = self._count("Q", self._items_left, "items in an array")
        self._items_left -= count
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            raise damaged(self._path, f"a setting has a nested or unknown type (number {kind})")
        return list(self._unpack(_SCALARS[kind], count))

    def _strings(self, count: int) -> list[str]:
        # Vocabularies make this the hot loop, hence the local names.
        data, at, limit = self._data, self._at, len(self._data)
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            if start > limit:
                raise self._past_end(start)
            at = start + length_at(data, at)[0]
            if at > limit:
                raise self._past_end(at)
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _count(self, code: str, limit: int, what: str) -> int:
        count = self._integer(code)
        if count > limit:
            raise damaged(self._path, f"it claims {count:,} {what}, over the limit of {limit:,}")
        return count

    def _integer(self, code: str) -> int:
        return int(self._unpack(code, 1)[0])

    def _unpack(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        start = self._at
        self._at += struct.calcsize(layout)
        if self._at > len(self._data):
            raise self._past_end(self._at)
        return struct.unpack_from(layout, self._data, start)

    def _past_end(self, needed: int) -> EngineError:
        self.ran_out = True
        if needed > MAX_HEADER_BYTES:
            return damaged(self._path, f"its header claims over {MAX_HEADER_BYTES:,} bytes")
        return cut_off(self._path, needed, self._file_size)

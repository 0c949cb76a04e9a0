"""Reading a checkpoint's files, with a message for each way in which that fails."""

import gc
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from engine.checkpoint.fields import Fields
from engine.errors import EngineError

MAX_HEADER_BYTES = 64 << 20  # and the limit for any file that is read whole
MAX_JSON_VALUES = 1 << 22  # A byte of JSON can take fifty of memory.
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """The file and its size."""
    try:
        with path.open("rb") as file:
            if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                raise EngineError(
                    f"{path} is a Git LFS pointer, not the file itself. "
                    "Run `git lfs pull` in its folder, or give the model's Hugging Face name."
                )
            yield file, os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        raise EngineError(f"{path} does not exist. Check the path, or download the file.") from None
    except OSError as error:
        raise EngineError(f"Cannot read {path}: {error.strerror or error}.") from None


def read_bytes(path: Path) -> bytes:
    with opened(path) as (file, size):
        if size > MAX_HEADER_BYTES:
            raise EngineError(
                f"{path} has {size:,} bytes, and the limit for such a file is "
                f"{MAX_HEADER_BYTES:,}. Check that it is the right file."
            )
        return file.read(size or MAX_HEADER_BYTES)  # A pipe has no size.


def read_text(path: Path) -> str:
    """Line ends stay as they are: JSON and Jinja take any."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
        if "\0" not in text:
            return text
    except UnicodeDecodeError:
        pass
    raise EngineError(f"{path} is not UTF-8 text. Save it as UTF-8.")


def read_fields(path: Path) -> Fields:
    """A JSON object, empty if there is no such file."""
    if not os.path.lexists(path):
        return Fields({}, str(path))
    return parse_fields(read_text(path), path)


def parse_fields(text: str | bytes, path: Path) -> Fields:
    try:
        text = text.decode() if isinstance(text, bytes) else text
        if len(text) > MAX_JSON_VALUES and sum(map(text.count, ",[{")) > MAX_JSON_VALUES:
            raise damaged(path, f"its JSON has over {MAX_JSON_VALUES:,} values")
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"invalid JSON ({error})") from None
    if not isinstance(values, dict):
        raise damaged(path, "its JSON is not an object")
    return Fields(values, str(path))


def damaged(path: Path | str, cause: str) -> EngineError:
    return EngineError(f"{path} is damaged: {cause}. Replace it with a fresh copy.")


def cut_off(path: Path, needed: int, size: int) -> EngineError:
    return EngineError(
        f"{path} is cut off: it should have at least {needed:,} bytes, but has {size:,}. "
        "Finish the download, or delete the file and download it again."
    )


def check_extents(path: Path, size: int, extents: Iterable[tuple[int, int, str]]) -> None:
    """Each tensor's start and end must lie inside the file, apart from the others."""
    reached = 0
    for start, end, name in sorted(extents):
        if start < reached:
            raise damaged(path, f"tensor {name!r} overlaps another")
        reached = end
    if reached > size:
        raise cut_off(path, reached, size)


@contextmanager
def without_collection() -> Iterator[None]:
    """Python's cycle collector doubles the time to make a million objects that all stay."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

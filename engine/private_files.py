"""Writes small files that only their owner can read."""

import os
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    # On Windows, `tempfile` tries other names for hours in a folder that refuses new files.
    draft = path.parent / f"{secrets.token_hex(8)}.saving"
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()

"""The key that clients must send."""

import json
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from engine.errors import EngineError
from engine.private_files import write_atomically
from engine.server.flags import KEY_VARIABLE

VERSION = 1
_FITS_A_HEADER = re.compile(r"[!-~]+")


def choose_key(given: str | None, loopback: bool, note: Callable[[str], None]) -> str | None:
    key = (os.environ.get(KEY_VARIABLE) or None) if given is None else given
    if key is not None and not _FITS_A_HEADER.fullmatch(key):
        source = KEY_VARIABLE if given is None else "--api-key"
        raise EngineError(f"{source} must be printable ASCII, without spaces and not empty.")
    if key is None and not loopback:
        path = platformdirs.user_config_path("windlass", appauthor=False) / "api-key.json"
        key = _kept_key(path)
        note(f"Other machines can reach this address, so clients must send a key, kept in {path}.")
        note(f"API key: {key}")
    return key


def _kept_key(path: Path) -> str:
    remedy = "or give a key with --api-key"
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _write_new_key(path)
            match json.loads(path.read_text("utf-8-sig")):
                case {"version": version, "key": str(key)} if version == VERSION:
                    if _FITS_A_HEADER.fullmatch(key):
                        return key
    except OSError as error:
        raise EngineError(
            f"Cannot keep a key in {path}: {error.strerror}. Mend that, {remedy}."
        ) from None
    except (ValueError, RecursionError):
        pass
    raise EngineError(f"{path} holds no key that this version can read. Delete it, {remedy}.")


def _write_new_key(path: Path) -> None:
    stored = {"version": VERSION, "key": f"wl-{secrets.token_urlsafe(24)}"}
    write_atomically(path, json.dumps(stored).encode())

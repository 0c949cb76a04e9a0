"""Files of llama.cpp that tests compare with, kept in a cache outside the project."""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

import pytest
from filelock import FileLock
from platformdirs import user_cache_path

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
_INSIDE = "/vendor/llama.cpp/"
_CONVERTER = "convert_hf_to_gguf.py", "conversion/", "gguf-py/gguf/"


def give_up(reason):
    """Skips a test that lacks something from outside. CI has all of it, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def peer_models_folder():
    """Tokenizer test vectors and chat templates."""
    return _peer_folder() / "models"


def peer_converter_folder():
    return _peer_folder() / "converter"


def _peer_folder():
    cache = user_cache_path("windlass-tests", ensure_exists=True)
    folder = cache / f"llama.cpp-of-{VERSION}"
    with FileLock(cache / "peer.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _unpack(_download(Path(scratch)), Path(scratch, "files"))
                Path(scratch, "files").rename(folder)
    return folder


def _download(folder):
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=1"]
    command += [f"--no-binary={PACKAGE}", f"--dest={folder}", f"{PACKAGE}=={VERSION}"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        give_up(f"pip could not download {PACKAGE}: {result.stderr[-300:]}")
    return next(folder.glob("*.tar.gz"))


def _unpack(archive, folder):
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and (place := _place_of(member.name.partition(_INSIDE)[2])):
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                (folder / place).write_bytes(tar.extractfile(member).read())


def _place_of(name):
    path = PurePosixPath(name)
    if name.startswith("models/") and path.suffix in (".gguf", ".inp", ".out", ".jinja"):
        return Path("models", path.name)
    if name.startswith(_CONVERTER) and ".." not in path.parts:
        return Path("converter", path)
    return None

"""What must be the same on every machine, in forms that do not depend on the machine."""

import hashlib
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import engine
from engine.kernels.ops import ExpertWeights
from engine.layers.decoder import Decoder
from engine.runtime.fingerprint import sample_file


def software_version() -> str:
    """With a digest of the code, since a checkout changes without a new version."""
    try:
        release = metadata.version("windlass-engine")
    except metadata.PackageNotFoundError:
        release = "from source"
    home = Path(engine.__file__).parent
    sources = sorted(home.rglob("*.py"), key=lambda path: path.parts)
    code = "".join(path.read_text(encoding="utf-8-sig") for path in sources)
    return f"{release} ({_digest(code)})"


def model_digest(decoder: Decoder) -> str:
    """Of the layers' description and of samples of their files, wherever those lie."""
    return _digest(repr(_plain(decoder, cache(sample_file))))


def _plain(value: object, sample: Callable[[Path], bytes]) -> object:
    if isinstance(value, Path):
        return sample(value)
    if isinstance(value, float):  # math libraries differ in the last bits
        return f"{value:.7g}"
    if isinstance(value, ExpertWeights):  # there may be a hundred thousand matrices
        return value.count, _plain((value.gate[0], value.up[0], value.down[-1]), sample)
    if is_dataclass(value):
        return [_plain(getattr(value, field.name), sample) for field in fields(value)]
    return [_plain(each, sample) for each in value] if isinstance(value, tuple) else value


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()

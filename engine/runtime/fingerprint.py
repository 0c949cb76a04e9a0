"""A digest of all that decides the bytes of a KV page, apart from its tokens."""

import hashlib
import pickle
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import engine
from engine.kernels.cpu import best_instruction_set
from engine.layers.decoder import Decoder
from engine.native import native
from engine.placement.team import Team

_SAMPLES, _SAMPLE_BYTES = 8, 4096


def fingerprint(decoder: Decoder, team: Team) -> bytes:
    """It covers the model's whole description, so a field that a layer gains is covered too.

    Where the experts run is left out: that changes only rounding, and differs from start to start.
    """
    ranks = [
        (plan.gpu and plan.gpu.first_block, [b.attention for b in team.part(decoder, rank).blocks])
        for rank, plan in enumerate(team.plans)
    ]
    digest = hashlib.blake2b(digest_size=16)
    _Describer(digest).dump((decoder, ranks, best_instruction_set(), _code()))
    return digest.digest()


def joined(own: bytes, elsewhere: bytes) -> bytes:
    return hashlib.blake2b(own + elsewhere, digest_size=16).digest() if elsewhere else own


class _Describer(pickle.Pickler):
    """Hashes a pickle in which files stand for their contents, wherever they lie."""

    def __init__(self, digest: hashlib.blake2b) -> None:
        super().__init__(SimpleNamespace(write=digest.update), protocol=5)
        self.fast = True  # else equal objects and identical ones would differ
        self._identify = cache(_file_identity)

    def reducer_override(self, value: object) -> Any:
        return (bytes, (self._identify(value),)) if isinstance(value, Path) else NotImplemented


def _file_identity(path: Path) -> bytes:
    return sample_file(path) + str(path.stat().st_mtime_ns).encode()


def sample_file(path: Path) -> bytes:
    """A digest that every copy shares. Reading all of it would take minutes."""
    status = path.stat()
    digest = hashlib.blake2b(str(status.st_size).encode(), digest_size=16)
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(status.st_size * sample // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


def _code() -> list[bytes]:
    """The kernels decide a page's layout, and a checkout changes them without a new version."""
    home = Path(engine.__file__).parent
    parts = "kernels", "layers", "vision"
    sources = sorted(path for part in parts for path in (home / part).rglob("*.py"))
    return [path.read_bytes() for path in (Path(native.__file__), *sources)]

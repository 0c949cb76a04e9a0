"""Digests of a model's description, which stay the same from one release to the next."""

import hashlib
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path

from engine.formats import Format
from engine.kernels.cpu import best_instruction_set
from engine.layers.decoder import Decoder
from engine.placement.team import Team
from engine.weights import StoredTensor

_SAMPLES, _SAMPLE_BYTES = 8, 4096


def fingerprint(decoder: Decoder, team: Team) -> bytes:
    """Of all that decides the bytes of a KV page, apart from its tokens and the file format.

    Where the experts run is left out: that changes only rounding, and differs from start to start.
    """
    ranks = [
        (plan.gpu and plan.gpu.first_block, [b.attention for b in team.part(decoder, rank).blocks])
        for rank, plan in enumerate(team.plans)
    ]
    return digest_of((decoder, ranks, best_instruction_set()), _file_identity)


def joined(own: bytes, elsewhere: bytes) -> bytes:
    return _hash(own + elsewhere) if elsewhere else own


def digest_of(description: object, identify: Callable[[Path], bytes]) -> bytes:
    """Every field counts, except at its default: so a layer can gain one and keep its digest."""
    file = cache(lambda path: identify(path).hex())

    def spell(value: object) -> str:
        if isinstance(value, StoredTensor):  # first, as there may be a hundred thousand
            recipe = spell(value.recipe) if value.recipe else ""
            return f"{value.name} {value.shape} {value.format.name} {file(value.path)} {recipe}"
        if isinstance(value, tuple | list):
            return f"[{','.join(map(spell, value))}]"
        if isinstance(value, Path):
            return file(value)
        if isinstance(value, Format):
            return value.name
        if isinstance(value, float):  # math libraries differ in the last bits
            return f"{value:.7g}"
        if is_dataclass(value):
            given = {field.name: field.default for field in fields(value)}
            set_apart = sorted(name for name in given if getattr(value, name) != given[name])
            return spell([f"{name}={spell(getattr(value, name))}" for name in set_apart])
        if value is None or isinstance(value, str | int | range):
            return str(value)
        raise TypeError(f"A {type(value).__name__} has no lasting description.")

    return _hash(spell(description).encode())


def sample_file(path: Path) -> bytes:
    """A digest that every copy shares. Reading all of it would take minutes."""
    status = path.stat()
    digest = hashlib.blake2b(str(status.st_size).encode(), digest_size=16)
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(status.st_size * sample // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


def _file_identity(path: Path) -> bytes:
    return sample_file(path) + str(path.stat().st_mtime_ns).encode()


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()

"""Sets of files named like `model-00002-of-00005.gguf`, or like `model-00002.safetensors`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from engine.errors import EngineError
from engine.weights import StoredTensor

MAX_SET_TENSORS = 1 << 21
_SHARD = re.compile(r"(.*-)(\d{5,6})(-of-0?(\d{5})\.\w+)", re.ASCII)
_UNCOUNTED = re.compile(r"(.*-)(\d{5})(\.safetensors)", re.ASCII)


def shard_names(name: str) -> list[str]:
    """The whole set that a file belongs to, in order, if its name tells."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[4]):
        return [name]
    return [_numbered(match, number) for number in range(1, int(match[4]) + 1)]


def first_shard(name: str) -> str:
    match = _SHARD.fullmatch(name)
    return _numbered(match, 1) if match and 1 <= int(match[2]) <= int(match[4]) else name


def shard_sets(names: Iterable[str]) -> list[list[str]]:
    """The sets that files belong to. One whose names give no count ends at the last on offer."""
    last: dict[str, str] = {}
    for name in sorted(names):
        match = _uncounted(name)
        last[_numbered(match, 1) if match else first_shard(name)] = name
    return [_up_to(name) or shard_names(name) for name in last.values()]


def next_shard(name: str) -> str | None:
    """In a set whose names give no count."""
    match = _uncounted(name)
    return _numbered(match, int(match[2]) + 1) if match else None


def _uncounted(name: str) -> re.Match[str] | None:
    match = _UNCOUNTED.fullmatch(name)
    return match if match and int(match[2]) and not match[1].endswith("-of-") else None


def _up_to(name: str) -> list[str]:
    match = _uncounted(name)
    return [_numbered(match, number + 1) for number in range(int(match[2]))] if match else []


def _numbered(match: re.Match[str], number: int) -> str:
    return f"{match[1]}{number:0{len(match[2])}}{match[3]}"


def listing(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def require_all(folder: Path, names: Sequence[str]) -> list[Path]:
    if absent := [name for name in names if not (folder / name).exists()]:
        raise missing(folder, absent, f"{len(names):,}")
    return [folder / name for name in names]


def missing(folder: Path, names: Sequence[str], count: str) -> EngineError:
    return EngineError(
        f"The model has {count} weight files, but {folder} lacks {listing(names)}. "
        "Download what is missing into that folder."
    )


def foreign(path: Path, cause: str) -> EngineError:
    return EngineError(
        f"{path} does not belong with the other shards: {cause}. "
        "Download all shards from one model and quantisation."
    )


def several(folder: Path, models: Sequence[str]) -> EngineError:
    return EngineError(
        f"{folder} holds several models or quantisations. "
        f"Give the path of one: {listing(models, 30)}."
    )


def by_name(shards: Iterable[Iterable[StoredTensor]]) -> dict[str, StoredTensor]:
    named: dict[str, StoredTensor] = {}
    for tensors in shards:
        for tensor in tensors:
            first = named.setdefault(tensor.name, tensor)
            if first is not tensor:
                raise foreign(tensor.path, f"tensor {tensor.name!r} is also in {first.path.name}")
        if len(named) > MAX_SET_TENSORS:
            raise foreign(tensor.path, f"it takes their tensors past {MAX_SET_TENSORS:,}")
    return named

"""The models that the server offers, by name. A client's name for one never becomes a path."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from engine.checkpoint.quantisations import gguf_models
from engine.checkpoint.safetensors_set import CONFIG, is_weight_file
from engine.checkpoint.shards import listing
from engine.errors import EngineError
from engine.settings import DEFAULT_MODEL

# Deep enough for OWNER/REPO/QUANTISATION/FILE.
_FOLDER_LEVELS = 3
_FILE_ENDING = re.compile(r"(-\d{5,6}-of-\d{5,6})?\.gguf$", re.IGNORECASE)


class Entry(NamedTuple):
    name: str
    source: str  # what `Engine` opens


@dataclass(frozen=True)
class Catalog:
    first: Entry | None  # the one to start with
    folder: Path | None = None
    switches: bool = False

    @classmethod
    def from_flags(
        cls,
        model: str | None,
        served_name: str | None,
        folder: str | None,
        name_in_folder: str | None,
        switches: bool,
    ) -> "Catalog":
        if folder is None and (switches or name_in_folder is not None):
            raise EngineError("--model-name and --inline-model-loading need --model-dir FOLDER.")
        if model is not None and name_in_folder is not None:
            raise EngineError("The model is given twice, as MODEL and --model-name. Give only one.")
        path = None if folder is None else Path(folder).expanduser().absolute()
        if path is not None and not path.is_dir():
            raise EngineError(f"--model-dir {path} is not a folder. Check the path.")
        catalog = cls(None, path, switches)
        if model is not None or path is None:
            source = DEFAULT_MODEL if model is None else model
            first = Entry(_name_of(source), source)
        elif switches and name_in_folder is None and served_name is None:
            return catalog
        else:
            first = catalog._choose(name_in_folder)
        return replace(catalog, first=Entry(served_name or first.name, first.source))

    def entries(self) -> dict[str, Entry]:
        """The folder is read each time, so models can be added while the server runs."""
        entries = {self.first.name: self.first} if self.first else {}
        for entry in _scan(self.folder, "", _FOLDER_LEVELS) if self.folder else ():
            same = self.first and _real(entry.source) == _real(self.first.source)
            entries.setdefault(entry.name, self.first if self.first and same else entry)
        return entries

    def _choose(self, name: str | None) -> Entry:
        entries = self.entries()
        if not entries:
            raise EngineError(f"{self.folder} holds no GGUF or safetensors model. Check the path.")
        if name is None and len(entries) == 1:
            (name,) = entries
        if name is not None and (entry := entries.get(name) or entries.get(_stem(name))):
            return entry
        problem = "holds several models" if name is None else f"holds no model named {name}"
        raise EngineError(
            f"{self.folder} {problem}. Give --model-name with one of: {listing([*entries], 30)}."
        )


def _scan(folder: Path, name: str, levels: int) -> Iterator[Entry]:
    try:
        children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
        inner = [child for child in children if child.is_dir()] if levels else []
    except OSError:  # such as a folder of the system's on the same drive
        return
    names = [child.name for child in children]
    if CONFIG in names and any(map(is_weight_file, names)):
        yield Entry(_printable(name or folder.name), str(folder))
        name, inner = name or folder.name, []
    prefix, models = f"{name}/" if name else "", gguf_models(names)
    alone = name and len(models) == 1 and not any(map(is_weight_file, names))
    for model in models:
        yield Entry(_printable(name if alone else prefix + _stem(model)), str(folder / model))
    for child in inner:
        yield from _scan(child, prefix + child.name, levels - 1)


def _name_of(source: str) -> str:
    """A hub name stays as it is. Of a path, clients see only the last part."""
    path = _real(source)
    if not path.exists():
        return _printable(source)
    given = Path(source).name
    if path.is_file() and not given.lower().endswith(".gguf"):
        return _printable(Path(source).absolute().parent.name)
    return _printable(_stem(given if given not in ("", "..") else path.name))


def _real(source: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(source)))  # noqa: PTH111 (Path's can raise)


def _stem(file_name: str) -> str:
    return _FILE_ENDING.sub("", file_name)


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()

"""The safetensors files of a folder, and the sets that they form."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from engine.checkpoint.files import damaged, read_fields
from engine.checkpoint.safetensors_header import check_at_a_glance, read_safetensors_header
from engine.checkpoint.shards import by_name, foreign, require_all, several, shard_sets
from engine.weights import StoredTensor

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
# Copies in Mistral's own layout, and LoRA adapters.
_OTHER_WEIGHTS = ("consolidated", "adapter", ".")


@dataclass(frozen=True)
class WeightSet:
    folder: Path
    names: list[str]
    converted: bool = False  # by KTransformers, for its CPU kernels
    index: Mapping[str, str] = field(default_factory=dict, compare=False)

    def check_files(self) -> None:
        """Quick, however many tensors there are."""
        for path in require_all(self.folder, self.names):
            check_at_a_glance(path)

    def read(self, unwanted: Callable[[str], object] | None = None) -> dict[str, StoredTensor]:
        paths = (self.folder / name for name in self.names)
        tensors = by_name(read_safetensors_header(path, unwanted) for path in paths)
        files = set(self.names)
        for name, file in self.index.items():
            if name not in tensors and file in files and not (unwanted and unwanted(name)):
                cause = f"it lacks tensor {name!r}, which {INDEX} puts there"
                raise foreign(self.folder / file, cause)
        return tensors


def is_weight_file(name: str) -> bool:
    return name.endswith(".safetensors") and "/" not in name and not name.startswith(_OTHER_WEIGHTS)


def weight_files(present: Collection[str], index: Mapping[str, str]) -> list[str]:
    """The files that the model needs, given those on offer."""
    if _SINGLE in present:
        return [_SINGLE]
    if index:
        return sorted(set(index.values()))
    return [name for names in shard_sets(filter(is_weight_file, present)) for name in names]


def find_sets(folder: Path, any_shard: str | None = None) -> list[WeightSet]:
    """The set as transformers saves it, then a converted one, as far as the folder has them.

    Where there are several of a kind, `any_shard` chooses.
    """
    index = read_index(folder)
    present = {path.name for path in folder.iterdir()}
    sets = shard_sets(name for name in present if is_weight_file(name) or name == any_shard)
    converted = [names for names in sets if any(_is_converted(folder / name) for name in names)]
    present.difference_update(*converted)
    listed = set(index.values())
    # An index may be the converter's, or a copy of the original's without its files.
    own = weight_files(present, index if listed & present or not converted else {})
    named = next((names for names in sets if any_shard in names), [])
    if named in converted:
        converted = [named]
    elif named and not (any_shard in own and (listed or len(named) == 1)):
        own = named
    unlisted = [names for names in sets if len(names) > 1 and names[0] in own and not listed]
    for choices in (converted, unlisted):
        if len(choices) > 1:
            raise several(folder, [names[0] for names in choices])
    own = sorted(set(own).difference(*converted))
    found = [WeightSet(folder, own, False, index)] if own else []
    return found + [WeightSet(folder, names, True, index) for names in converted]


def read_index(folder: Path) -> Mapping[str, str]:
    """Each tensor's file."""
    weight_map = read_fields(folder / INDEX).section("weight_map")
    if not set(map(type, weight_map.values.values())) <= {str}:
        raise damaged(folder / INDEX, "its weight_map holds more than file names")
    for file in set(weight_map.values.values()):
        if not file.endswith(".safetensors") or set(file) & set("/\\:\0"):
            raise damaged(folder / INDEX, f"{file!r} is not a safetensors file in its folder")
    return weight_map.values


def _is_converted(path: Path) -> bool:
    """The converter names a layer's tensors as GGUF does."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return b'"blk.' in file.read(2048)
    return False

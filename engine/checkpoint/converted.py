"""Folders that KTransformers' converter wrote: routed experts, then a copy of the other tensors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from engine.checkpoint import same_model
from engine.checkpoint.fields import Fields
from engine.checkpoint.files import read_fields
from engine.checkpoint.safetensors_set import CONFIG, WeightSet, find_sets
from engine.checkpoint.shards import missing, next_shard
from engine.errors import EngineError
from engine.weights import StoredTensor

# Where shards' names do not give their number, all but the last hold this many tensors.
FULL_SHARD = 3000
_ENDS = ("model.embed_tokens.weight", "model.norm.weight")

# Whether a tensor's name, in any container, is that of routed experts.
is_routed = re.compile(r"_exps\.|\.experts\.|_moe\.(?:in|out)put_linear").search


def find_experts(path: Path) -> WeightSet:
    """From a folder, or any shard in it."""
    folder, shard = (path, None) if path.is_dir() else (path.parent, path.name)
    sets = find_sets(folder, shard) if shard is None or path.suffix == ".safetensors" else []
    if not sets:
        raise EngineError(
            f"{path} holds no safetensors experts. Give the folder that KTransformers' converter "
            "wrote, with merged files. A GGUF model is run whole: give it as the model."
        )
    return next((each for each in sets if shard in each.names), sets[-1])


def check_config(experts: WeightSet, config: Fields, model: Path) -> None:
    """The converter copies config.json, so most mix-ups show before any header is read."""
    if cause := same_model.difference(read_fields(experts.folder / CONFIG), config):
        raise _from_another_model(experts, model, f"its {CONFIG} has {cause}")


def read_whole(files: WeightSet) -> dict[str, StoredTensor]:
    """As a model of its own."""
    routed, dense = _read(files)
    if not all(name in dense for name in _ENDS):
        _check_last_shard(files, routed, dense)
    return routed | dense


def with_experts(base: Mapping[str, StoredTensor], experts: WeightSet) -> dict[str, StoredTensor]:
    routed, copies = _read(experts)
    if not copies:
        _check_last_shard(experts, routed, copies)
    if not routed:
        raise EngineError(f"{experts.folder} holds no routed experts. Check --expert-path.")
    # Fine-tunes of one model share all shapes, but not their routers.
    for name in copies.keys() & base.keys():
        if name.endswith(".gate.weight") and same_model.differ(copies[name], base[name]):
            cause = f"its copy of {name} has other weights"
            raise _from_another_model(experts, base[name].path.parent, cause)
    return routed | {name: tensor for name, tensor in base.items() if not is_routed(name)}


def _read(files: WeightSet) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
    """The routed experts, and the rest under the names that it had before the conversion."""
    routed = files.read()
    others = [name for name in routed if "_exps." not in name and not is_routed(name)]
    dense = (replace(routed.pop(name), name=_original_name(name)) for name in others)
    return routed, {tensor.name: tensor for tensor in dense}


def _original_name(name: str) -> str:
    if name.startswith("blk."):
        return f"model.layers.{name.removeprefix('blk.')}"
    return f"model.{name}" if f"model.{name}" in _ENDS else name


def _check_last_shard(files: WeightSet, *parts: Mapping[str, StoredTensor]) -> None:
    following = next_shard(files.names[-1])
    if following and sum(map(len, parts)) == FULL_SHARD * len(files.names):
        raise missing(files.folder, [following], f"over {len(files.names):,}")


def _from_another_model(experts: WeightSet, model: Path, cause: str) -> EngineError:
    return EngineError(
        f"The experts in {experts.folder} come from another model than {model}: {cause}. "
        "Give the folder that was converted from this model."
    )

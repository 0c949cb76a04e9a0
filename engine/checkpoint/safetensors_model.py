"""A safetensors checkpoint: a folder as transformers, KTransformers or exllamav3 writes it."""

from pathlib import Path

from engine.checkpoint import converted
from engine.checkpoint.checkpoint import Checkpoint
from engine.checkpoint.exl3 import join_trellises
from engine.checkpoint.fields import Fields
from engine.checkpoint.files import read_fields
from engine.checkpoint.safetensors_set import CONFIG, GENERATION_CONFIG, WeightSet, find_sets
from engine.checkpoint.same_model import check_config
from engine.errors import EngineError
from engine.weights import StoredTensor


def open_safetensors(
    folder: Path, any_shard: str | None, config: Fields | None, experts: WeightSet | None
) -> Checkpoint:
    """`config` and `experts` replace the folder's own."""
    if config is None and not (folder / CONFIG).exists():
        raise EngineError(
            f"{folder} has safetensors weights but no {CONFIG}. Download the model's JSON files "
            "into that folder too, or name the folder that has them with --config-path."
        )
    own_config = read_fields(folder / CONFIG)
    if config is not None:
        check_config(config, own_config, folder)
    config = config or own_config
    architecture = config.text("model_type")
    sets = find_sets(folder, any_shard)
    if not sets:
        raise EngineError(f"{folder} holds no safetensors weights. Download them into it.")
    base, beside = sets[0], sets[-1]
    if experts is None and any_shard in beside.names and beside is not base:
        experts = beside
    if experts is not None:
        converted.check_config(experts, config, folder)
    tensors = _read(base, experts)
    if beside is not base and experts is None and not any(map(converted.is_routed, tensors)):
        tensors = _read(base, beside)
    return Checkpoint(
        path=folder,
        is_gguf=False,
        architecture=architecture,
        config=config,
        generation=read_fields(folder / GENERATION_CONFIG),
        tensors=join_trellises(tensors),
        text_folders=(folder,),
    )


def _read(base: WeightSet, experts: WeightSet | None) -> dict[str, StoredTensor]:
    base.check_files()
    if experts is None or experts == base:
        return converted.read_whole(base) if base.converted else base.read()
    experts.check_files()
    dense = converted.read_whole(base) if base.converted else base.read(converted.is_routed)
    return converted.with_experts(dense, experts)

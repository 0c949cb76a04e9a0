"""Adding a configuration or a tokenizer from other folders to a checkpoint."""

from dataclasses import replace
from pathlib import Path

from engine.checkpoint.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.checkpoint.files import read_fields
from engine.checkpoint.safetensors_set import CONFIG, GENERATION_CONFIG
from engine.checkpoint.same_model import check_config
from engine.errors import EngineError

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tiktoken.model")  # in order of preference
_ROTATION = ("rope_scaling", "rope_parameters")


def read_config(folder: Path) -> Fields:
    if not (folder / CONFIG).exists():
        raise EngineError(f"{folder} has no {CONFIG}. Give the folder of the original model.")
    return read_fields(folder / CONFIG)


def find_vocabulary(folder: Path) -> Path | None:
    return next((folder / name for name in VOCABULARIES if (folder / name).exists()), None)


def no_vocabulary(folder: Path) -> EngineError:
    return EngineError(
        f"{folder} has no {' or '.join(VOCABULARIES)}. Copy the tokenizer's files there from the "
        "original model, or name the folder that has them with --tokenizer."
    )


def with_config(checkpoint: Checkpoint, config: Fields, folder: Path) -> Checkpoint:
    """Older GGUF files lack some settings, such as DeepSeek's groups of experts."""
    if checkpoint.is_gguf:
        own = checkpoint.config
        check_config(config, own, checkpoint.path)
        # That tensor holds the scaling already.
        dropped = _ROTATION if "rope_freqs.weight" in checkpoint.tensors else ()
        added = {key: value for key, value in config.values.items() if key not in dropped}
        config = Fields({**added, **own.values}, f"{own.source} with {config.source}")
    generation = read_fields(folder / GENERATION_CONFIG)
    return replace(
        checkpoint,
        config=config,
        generation=generation if generation.values else checkpoint.generation,
        text_folders=(folder, *checkpoint.text_folders),
    )


def with_tokenizer(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    if find_vocabulary(folder) is None:
        raise no_vocabulary(folder)
    return replace(checkpoint, text_folders=(folder, *checkpoint.text_folders))

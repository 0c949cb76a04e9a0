"""The mmproj file, which holds a GGUF model's vision tower."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from engine.checkpoint.checkpoint import Checkpoint
from engine.checkpoint.gguf_set import open_gguf
from engine.checkpoint.quantisations import label
from engine.checkpoint.shards import listing
from engine.errors import EngineError

PREPROCESSOR_CONFIG, PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"
# The type of projector that each architecture takes.
PROJECTOR_TYPES = dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), "qwen3vl_merger")
_TYPE = ("projector_type", "vision.projector_type")
_BEST_FIRST = ("BF16", "F16", "F32")


def projectors_among(names: Iterable[str]) -> list[str]:
    """The best format first. Paths have forward slashes."""

    def is_projector(name: str) -> bool:
        return "mmproj" in name and name.endswith(".gguf") and not name.startswith(".")

    def rank(name: str) -> tuple[int, str]:
        return (*_BEST_FIRST, label(name)).index(label(name)), name

    return sorted((n for n in names if is_projector(PurePosixPath(n.lower()).name)), key=rank)


def open_projector(model: Checkpoint, path: Path) -> Checkpoint:
    if model.architecture not in PROJECTOR_TYPES:
        raise EngineError(
            f"--mmproj goes with a GGUF of Qwen3-VL or Qwen3.5, and {model.path} is none."
        )
    projector = open_gguf(path)
    width = projector.config.get("vision.projection_dim")
    is_right_type = projector.config.get(_TYPE) == PROJECTOR_TYPES[model.architecture]
    if not (is_right_type and width == model.config.get("embedding_length")):
        raise EngineError(
            f"{path} is not the vision tower of {model.path}. Give --mmproj the file that was "
            "published with the model."
        )
    return projector


def find_projector(model: Checkpoint) -> Checkpoint | None:
    """Beside the model, or above the folder that has only its quantisation."""
    if model.architecture not in PROJECTOR_TYPES:
        return None
    folder = model.path.parent
    in_own_folder = label(folder.name) == label(model.path.name)
    found = _fitting(model, folder) or (_fitting(model, folder.parent) if in_own_folder else [])
    found = [each for each in found if _name(each) == _name(model)] or found
    if len(set(map(_name, found))) > 1:
        raise EngineError(
            f"Several vision towers fit {model.path}: {listing([e.path.name for e in found])}. "
            "Choose one with --mmproj, give each model a folder, or pass --vision False."
        )
    return found[0] if found else None


def _fitting(model: Checkpoint, folder: Path) -> list[Checkpoint]:
    found = []
    for name in projectors_among(path.name for path in folder.glob("*")):
        with suppress(EngineError):  # another model's, or still being downloaded
            found.append(open_projector(model, folder / name))
    return found


def _name(file: Checkpoint) -> str:
    return str(file.config.get("general.name")).lower()

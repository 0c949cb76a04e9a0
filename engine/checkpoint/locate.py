"""From what the user typed to an opened checkpoint."""

import difflib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from engine.checkpoint import companions, converted
from engine.checkpoint.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.checkpoint.files import without_collection
from engine.checkpoint.gguf_set import open_gguf
from engine.checkpoint.quantisations import gguf_models
from engine.checkpoint.safetensors_model import open_safetensors
from engine.checkpoint.safetensors_set import CONFIG, INDEX, WeightSet, is_weight_file
from engine.checkpoint.shards import listing, several
from engine.errors import EngineError
from engine.native import native

_HUB_NAME = re.compile(
    r"(?P<site>hf://|(?:https://)?(?:huggingface|hf)\.co/)?"
    r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<quant>.+))?",
    re.ASCII,
)
_WEIGHT_SUFFIXES = (".gguf", ".safetensors")
_PICKLES = (".bin", ".pt", ".pth")


def open_checkpoint(
    name: str,
    on_status: Callable[[str], None] | None = None,
    *,
    download: bool = True,
    check_architecture: Callable[[str, str], None] = lambda architecture, model: None,
    config: str | None = None,
    tokenizer: str | None = None,
    experts: str | None = None,
) -> Checkpoint:
    """Open a file, a folder, `OWNER/REPO` or `OWNER/REPO:QUANT`, downloading it if need be.

    `on_status` gets a line about a download a few times a second, each replacing the last.
    `check_architecture` can spare the user a useless download by raising before it starts.
    `config`, `tokenizer` and `experts` name other places to take those parts from.
    """
    finder = _Finder(download, on_status or (lambda line: None), check_architecture)
    try:
        with without_collection():
            config_folder = None if config is None else finder.settings(config)
            text_folder = None if tokenizer in (None, name) else finder.settings(str(tokenizer))
            fields = companions.read_config(config_folder) if config_folder else None
            expert_set = None if experts is None else converted.find_experts(_existing(experts))
            checkpoint = _open(_weights_in(finder.model(name)), fields, expert_set)
        if fields and config_folder:
            checkpoint = companions.with_config(checkpoint, fields, config_folder)
        return companions.with_tokenizer(checkpoint, text_folder) if text_folder else checkpoint
    except OSError as error:
        raise EngineError(
            f"Cannot use {error.filename or name}: {error.strerror or error}."
        ) from None


@dataclass(frozen=True)
class _Finder:
    may_download: bool
    on_status: Callable[[str], None]
    check_architecture: Callable[[str, str], None]

    def model(self, name: str) -> Path:
        if not (match := _hub_name(name)):
            return _existing(name)
        from engine.checkpoint import hub

        repo, quant = match["repo"], match["quant"]
        if cached := hub.find_cached(repo, quant):
            return cached
        self._check_download(name, match, f"python -m engine.chat {name}")
        return hub.download(repo, quant, self.on_status, self.check_architecture)

    def settings(self, name: str) -> Path:
        """The folder of a model's small files, which any of them names too."""
        if not (match := _hub_name(name)):
            path = _existing(name)
            return path if path.is_dir() else path.parent
        from engine.checkpoint import hub

        if cached := hub.find_cached_settings(match["repo"]):
            return cached
        self._check_download(name, match, "python -m engine.chat with the same flags")
        return hub.download_settings(match["repo"], self.on_status)

    def _check_download(self, name: str, match: re.Match[str], command: str) -> None:
        may_be_path = Path(match["owner"]).is_dir() or name.lower().endswith(_WEIGHT_SUFFIXES)
        if may_be_path and not (match["site"] or match["quant"]):
            raise _no_such_path(name, _as_path(name))
        if not self.may_download:
            raise EngineError(
                f"{name} is neither a local path nor complete in the Hugging Face cache. "
                f"To download it, run: {command}"
            )


def _as_path(name: str) -> Path:
    path = Path(name)
    with suppress(RuntimeError):  # no such user
        path = path.expanduser()
    with suppress(TypeError):  # characters that no path can hold
        path = native.without_length_limit(path)
    return path.absolute()


def _hub_name(name: str) -> re.Match[str] | None:
    return None if os.path.lexists(_as_path(name)) else _HUB_NAME.fullmatch(name)


def _existing(name: str) -> Path:
    path = _as_path(name)
    if not (name and os.path.lexists(path)):
        raise _no_such_path(name, path)
    if not (path.is_dir() or path.is_file()):
        raise EngineError(f"{path} is a broken link or a special file. Give a model's own path.")
    return path


def _open(path: Path, config: Fields | None, experts: WeightSet | None) -> Checkpoint:
    if path.is_dir():
        return open_safetensors(path, None, config, experts)
    if path.suffix == ".safetensors":
        return open_safetensors(path.parent, path.name, config, experts)
    if experts is not None:
        raise EngineError(
            f"The experts in {experts.folder} go with a safetensors model, but {path} is GGUF "
            "and has its own. Drop --expert-path, or give the model that they were made from."
        )
    return open_gguf(path)


def _weights_in(path: Path) -> Path:
    """A file of weights, or a folder of safetensors."""
    if path.suffix in _PICKLES and not path.is_dir():
        raise _pickled(path)
    if not path.is_dir() and path.name not in (CONFIG, INDEX):
        return path
    folder = path if path.is_dir() else path.parent
    names = [path.name for path in folder.iterdir()]
    has_safetensors = any(map(is_weight_file, names))
    if has_safetensors and CONFIG in names:
        return folder
    # Repositories keep each sharded quantisation in a folder of its own.
    nested = [path.relative_to(folder).as_posix() for path in folder.glob("*/*.gguf")]
    models = gguf_models(names + nested)
    if len(models) > 1:
        raise several(folder, models)
    if models:
        return folder / models[0]
    if has_safetensors or INDEX in names:
        return folder
    if CONFIG in names and any(name.endswith(_PICKLES) for name in names):
        raise _pickled(folder)
    inner = sorted(path.parent.name for path in folder.glob(f"*/{CONFIG}"))
    remedy = f"Try one of its folders: {listing(inner, 30)}" if inner else "Check the path"
    raise EngineError(f"{folder} holds no .gguf or .safetensors weights. {remedy}.")


def _pickled(path: Path) -> EngineError:
    return EngineError(
        f"{path} seems to hold PyTorch pickles, which can run code and are not read. "
        "Use the model's safetensors or GGUF version."
    )


def _no_such_path(name: str, path: Path) -> EngineError:
    neighbours = {other.name for other in path.parent.glob("*")} - {path.name}
    close = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.8)
    hint = f" Did you mean {path.with_name(close[0])}?" if close else ""
    return EngineError(
        f"There is no file or folder {path if name else repr(name)}.{hint} Give the path of a "
        "GGUF file or a safetensors folder, or a Hugging Face name such as hf.co/OWNER/REPO."
    )

"""Models by Hugging Face name: which files are needed, and whether the cache has them."""

import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from huggingface_hub import constants

from engine.checkpoint import quantisations
from engine.checkpoint.checkpoint import check_formats
from engine.checkpoint.companions import VOCABULARIES, find_vocabulary
from engine.checkpoint.files import MAX_HEADER_BYTES, read_fields
from engine.checkpoint.gguf_header import PEEK_BYTES, peek_architecture, peek_tensors
from engine.checkpoint.projectors import (
    PREPROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    PROJECTOR_TYPES,
    projectors_among,
)
from engine.checkpoint.safetensors_set import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    is_weight_file,
    read_index,
    weight_files,
)
from engine.checkpoint.shards import listing, shard_names
from engine.checkpoint.transfer import Progress, RemoteFile, hub_failure, size_text, snapshot_in
from engine.errors import EngineError
from engine.native import native
from engine.weights import StoredTensor

_SETTINGS = (
    CONFIG,
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    PREPROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
)
_HASH = re.compile(r"[0-9a-f]{40,64}")
# A smaller model is downloaded as soon as its header would be.
WORTH_A_LOOK = 16 << 20
_FIRST_LOOK = 1 << 16


def find_cached(repo: str, quant: str | None) -> Path | None:
    """A complete copy in Hugging Face's cache. The network is not asked for a newer one."""
    for snapshot in _snapshots(repo):
        files = (path for path in snapshot.rglob("*") if path.is_file())
        present = {path.relative_to(snapshot).as_posix() for path in files}
        if quant is None and _is_safetensors(present):
            weights = weight_files(present, read_index(snapshot))
            if present & set(VOCABULARIES) and present >= set(weights):
                return snapshot
            continue
        models = quantisations.gguf_models(present)
        models = quantisations.select(models, quant) if quant else models
        if len(models) == 1 and present >= set(shard_names(models[0])):
            return snapshot / models[0]
    return None


def find_cached_settings(repo: str) -> Path | None:
    return next(filter(find_vocabulary, _snapshots(repo)), None)


def download_settings(repo: str, on_status: Callable[[str], None]) -> Path:
    """Fetch a model's configuration and tokenizer without its weights."""
    on_status(f"Looking up {repo} on Hugging Face")
    commit, files = _list_files(repo)
    _fetch_all([files[name] for name in _settings_among(files)], _storage(repo), on_status)
    return snapshot_in(_storage(repo), commit)


def download(
    repo: str,
    quant: str | None,
    on_status: Callable[[str], None],
    check_architecture: Callable[[str, str], None],
) -> Path:
    """Fetch what the cache lacks, and return the path that names the model there."""
    on_status(f"Looking up {repo} on Hugging Face")
    commit, files = _list_files(repo)
    storage = _storage(repo)
    snapshot = snapshot_in(storage, commit)

    def fetch(names: list[str]) -> None:
        if absent := [name for name in names if name not in files]:
            raise EngineError(f"{repo} is incomplete: it lacks {listing(absent)}. Use another.")
        _fetch_all([files[name] for name in names], storage, on_status)

    if quant is None and _is_safetensors(files):
        # Weights come last, so that a cache which has them has everything.
        fetch([INDEX] * (INDEX in files) + _settings_among(files))
        check_architecture(read_fields(snapshot / CONFIG).text("model_type"), repo)
        fetch(weight_files(files, read_index(snapshot)))
        path = snapshot
    else:
        model = _choose_gguf(repo, quant, files)
        architecture = model in files and peek_architecture(files[model].peek(0, PEEK_BYTES))
        if architecture:
            check_architecture(architecture, repo)
        shards = [files[name] for name in shard_names(model) if name in files]
        if sum(shard.size for shard in shards) > WORTH_A_LOOK:
            for shard in shards:
                on_status(f"Reading the header of {shard.name}")
                check_formats(f"{shard.name} of {repo}", _remote_tensors(shard))
        if architecture in PROJECTOR_TYPES:
            fetch(projectors_among(files)[:1])
        fetch(shard_names(model))
        path = snapshot / model
    (storage / "refs").mkdir(exist_ok=True)
    (storage / "refs" / "main").write_text(commit)
    return path


def _snapshots(repo: str) -> list[Path]:
    """The main branch's, then the newest first."""
    storage = _storage(repo)
    ref = storage / "refs" / "main"
    main = ref.read_text(errors="replace").strip() if ref.is_file() else None
    snapshots = (snapshot_in(storage, path.name) for path in storage.glob("snapshots/*"))
    return sorted(snapshots, key=lambda path: (path.name != main, -path.stat().st_mtime))


def _settings_among(names: Collection[str]) -> list[str]:
    """The vocabulary comes last, so that a cache which has it has them all."""
    vocabulary = [name for name in VOCABULARIES if name in names][:1]
    return [name for name in _SETTINGS if name in names] + vocabulary


def _remote_tensors(file: RemoteFile) -> list[StoredTensor]:
    """None of them if the header cannot be had: the download then finds out why."""
    start = b""
    while len(start) < min(file.size, MAX_HEADER_BYTES):
        if not (more := file.peek(len(start), max(len(start), _FIRST_LOOK))):
            break
        start += more
        if (tensors := peek_tensors(Path(file.name), start, file.size)) is not None:
            return tensors
    return []


def _storage(repo: str) -> Path:
    folder = Path(constants.HF_HUB_CACHE).absolute() / f"models--{repo.replace('/', '--')}"
    return native.without_length_limit(folder)


def _is_safetensors(names: Collection[str]) -> bool:
    return CONFIG in names and any(map(is_weight_file, names))


def _list_files(repo: str) -> tuple[str, dict[str, RemoteFile]]:
    from huggingface_hub.hf_api import HfApi, RepoFile

    try:
        api = HfApi()
        commit = api.model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha or ""
        if not _HASH.fullmatch(commit):
            raise ValueError("the reply names no commit")
        # Some mirrors give sizes only here, and not in the model's information.
        entries = list(api.list_repo_tree(repo, recursive=True, revision=commit))
    except Exception as error:  # The HTTP library, and so its errors, vary with the hub's version.
        raise hub_failure(repo, error) from None
    files = {}
    for entry in entries:
        if isinstance(entry, RepoFile):
            name, sha256 = entry.path, entry.lfs.sha256 if entry.lfs else None
            # Names and hashes become paths, which must stay inside the cache.
            escapes = {"", ".."} & set(name.split("/")) or set(name) & set("\\:\0")
            if not escapes and (sha256 is None or _HASH.fullmatch(sha256)):
                files[name] = RemoteFile(repo, commit, name, entry.size, sha256)
    return commit, files


def _choose_gguf(repo: str, quant: str | None, names: Collection[str]) -> str:
    models = quantisations.gguf_models(names)
    if not models and _is_safetensors(names):
        raise EngineError(
            f"{repo} has no GGUF files. Leave out :{quant} to use its safetensors weights, "
            "or name a repository of GGUF files."
        )
    if not models:
        raise EngineError(
            f"{repo} has neither GGUF files nor safetensors weights with a {CONFIG}. "
            "Name a repository that has."
        )
    matches = quantisations.select(models, quant) if quant else models
    if len(matches) == 1:
        return matches[0]
    problem = "several quantisations" if matches else f"no quantisation {quant}"
    choices = listing(quantisations.choices(matches or models), 60)
    raise EngineError(f"{repo} has {problem}. Choose one as {repo}:QUANT, from {choices}.")


def _fetch_all(files: list[RemoteFile], storage: Path, on_status: Callable[[str], None]) -> None:
    storage.mkdir(parents=True, exist_ok=True)
    held = sum(file.bytes_held(storage) for file in files)
    total = sum(file.size for file in files)
    free = shutil.disk_usage(storage).free
    if total - held > free:
        raise EngineError(
            f"Downloading {files[0].repo} needs {size_text(total - held)}, but the disk of "
            f"{storage} has {size_text(free)} free. Free some space, choose a smaller "
            "quantisation, or set HF_HOME to a folder on a larger disk."
        )
    progress = Progress(held, total, on_status)
    for file in files:
        file.fetch(storage, progress)

"""A GGUF checkpoint: one file, or a set of shards."""

from itertools import starmap
from pathlib import Path

from engine.checkpoint.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.checkpoint.gguf_header import read_gguf_header
from engine.checkpoint.shards import by_name, foreign, require_all, shard_names
from engine.errors import EngineError
from engine.weights import StoredTensor

_SAMPLING = "general.sampling."


def open_gguf(any_shard: Path) -> Checkpoint:
    paths = require_all(any_shard.parent, shard_names(any_shard.name))
    first = read_gguf_header(paths[0])
    metadata = first.metadata

    def read(number: int, path: Path) -> list[StoredTensor]:
        header = read_gguf_header(path) if number else first
        _check_place(path, header.metadata, number, len(paths), metadata)
        return header.tensors

    tensors = by_name(starmap(read, enumerate(paths)))
    declared = metadata.integer("split.tensors.count", len(tensors), least=0)
    if len(paths) > 1 and declared != len(tensors):
        raise EngineError(
            f"The shards of {paths[0]} should hold {declared:,} tensors, but hold "
            f"{len(tensors):,}. Download all shards from one model and quantisation."
        )

    architecture = metadata.text("general.architecture")
    items = metadata.values.items()
    config = {key.removeprefix(f"{architecture}."): value for key, value in items}
    sampling = {key.removeprefix(_SAMPLING): v for key, v in items if key.startswith(_SAMPLING)}
    return Checkpoint(
        path=paths[0],
        is_gguf=True,
        architecture=architecture,
        config=Fields(config, metadata.source),
        generation=Fields(sampling, metadata.source),
        tensors=tensors,
    )


def _check_place(path: Path, own: Fields, number: int, count: int, first: Fields) -> None:
    # A file that was merged from shards keeps the keys, with a count of 0.
    own_count = own.integer("split.count", 1, least=0) or 1
    own_number = own.integer("split.no", 0, least=0)
    if count == 1 and own_count > 1:
        raise EngineError(
            f"{path} is shard {own_number + 1} of {own_count}. Put all shards in one folder, "
            f"under their original names, which end like -00001-of-{own_count:05}.gguf."
        )
    if count > 1 and (own_number, own_count) != (number, count):
        raise foreign(path, f"its header says that it is shard {own_number + 1} of {own_count}")
    if own.get("split.tensors.count") != first.get("split.tensors.count"):
        raise foreign(path, "it comes from a model with another number of tensors")

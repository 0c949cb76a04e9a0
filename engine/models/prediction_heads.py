"""Multi-token prediction heads. A checkpoint keeps one as the layer after its last."""

import re
from collections.abc import Callable
from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.errors import EngineError
from engine.layers.base import Connection
from engine.layers.decoder import Block
from engine.layers.predictor import Predictor
from engine.layers.sharding import input_unit
from engine.models.parts import Parts, layer_count
from engine.weights import StoredTensor

# Qwen keeps its head apart, under names of its own.
_QWEN_NAMES = {
    "layers.0": "",
    "fc": ".eh_proj",
    "fc_embedding": ".e_proj",
    "fc_hidden": ".h_proj",
    "hyper_connection_mixer": ".hyper_connection_mixer",
    "pre_fc_norm_embedding": ".enorm",
    "pre_fc_norm_hidden": ".hnorm",
    "norm": ".shared_head.norm",
}
_QWEN_PREFIX = re.compile(rf"^(?:model\.)?mtp\.({'|'.join(map(re.escape, _QWEN_NAMES))})(?=\.)")


def with_head_as_layer(checkpoint: Checkpoint) -> Checkpoint:
    """With Qwen's head named as DeepSeek's is."""
    layer = f"model.layers.{layer_count(checkpoint.config)}"
    tensors = dict(checkpoint.tensors)
    for name in [name for name in tensors if name.startswith(("mtp.", "model.mtp."))]:
        new = _QWEN_PREFIX.sub(lambda match: layer + _QWEN_NAMES[match[1]], name)
        tensors[new] = replace(tensors.pop(name), name=new)
    return replace(checkpoint, tensors=tensors)


def read_head(
    parts: Parts,
    make_block: Callable[[int], Block],
    streams: int = 1,
    make_ending: Callable[[int], Connection] | None = None,
) -> Block | None:
    """The model runs without its head, so one that is partial or of another kind is left out."""
    layer, size = parts.layers.stop, parts.hidden
    try:
        token_weight, hidden_weight = _joining(parts, layer)
        norms = [parts.norm(f"nextn.{role}", layer, size) for role in ("enorm", "hnorm")]
        has_norm = streams > 1 or parts.tensors.has("nextn.shared_head_norm.weight", layer)
        role, place = ("nextn.shared_head_norm", layer) if has_norm else ("output_norm", None)
        ending = parts.norm(role, place, size), streams, make_ending(layer) if make_ending else None
        predictor = Predictor(norms[0], token_weight, norms[1], hidden_weight, *ending)
        return replace(make_block(layer), predictor=predictor)
    except EngineError:
        return None


def _joining(parts: Parts, layer: int) -> list[StoredTensor]:
    """The matrices for the embedding and for the hidden state."""
    take, size = parts.tensors.take, parts.hidden
    if parts.tensors.has("nextn.e_proj.weight", layer):
        return [take(f"nextn.{role}_proj.weight", layer, (size, size)) for role in "eh"]
    both = take("nextn.eh_proj.weight", layer, (size, 2 * size))
    if size % input_unit(both):
        raise EngineError(f"{both.name} cannot be cut in two between its blocks.")
    return [both.columns(0, size), both.columns(size, 2 * size)]

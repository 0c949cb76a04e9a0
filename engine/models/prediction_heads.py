"""Multi-token prediction heads. A checkpoint keeps one as the layer after its last."""

import re
from collections.abc import Callable
from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.errors import EngineError
from engine.layers.decoder import Block
from engine.layers.predictor import Predictor
from engine.layers.sharding import input_unit
from engine.models.parts import Parts, layer_count

# Qwen keeps its head apart, under names of its own.
_QWEN_NAMES = {
    "layers.0": "",
    "fc": ".eh_proj",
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


def read_head(parts: Parts, make_block: Callable[[int], Block]) -> Block | None:
    """The model runs without its head, so one that is partial or of another kind is left out."""
    layer, size = parts.layers.stop, parts.hidden
    try:
        joining = parts.tensors.take("nextn.eh_proj.weight", layer, (size, 2 * size))
        norms = [parts.norm(f"nextn.{role}", layer, size) for role in ("enorm", "hnorm")]
        has_norm = parts.tensors.has("nextn.shared_head_norm.weight", layer)
        role, place = ("nextn.shared_head_norm", layer) if has_norm else ("output_norm", None)
        output_norm, block = parts.norm(role, place, size), make_block(layer)
    except EngineError:
        return None
    if block.state_bytes or size % input_unit(joining):
        return None
    halves = joining.columns(0, size), joining.columns(size, 2 * size)
    return replace(
        block, predictor=Predictor(norms[0], halves[0], norms[1], halves[1], output_norm)
    )

"""Qwen3-VL: a Qwen3, dense or with experts, beside a vision tower."""

from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.errors import EngineError
from engine.layers.decoder import Decoder
from engine.models import qwen3
from engine.models.parts import EXPERT_WIDTH, text_part
from engine.models.qwen_tower import SAVED_PREFIXES, read_tower
from engine.weights import StoredTensor

_FUSED, _DOWN = ".experts.gate_up_proj", ".experts.down_proj"


def build(checkpoint: Checkpoint) -> Decoder:
    text = checkpoint if checkpoint.is_gguf else _language_model(checkpoint)
    decoder = qwen3.build(text)
    return replace(decoder, vision=read_tower(checkpoint, text.config, decoder))


def _language_model(checkpoint: Checkpoint) -> Checkpoint:
    part = text_part(checkpoint, *SAVED_PREFIXES)
    text, tensors = part.config.with_defaults({"rope_theta": 500000.0}), dict(part.tensors)
    tied = any(each.flag("tie_word_embeddings", False) for each in (checkpoint.config, text))
    settled = {"tie_word_embeddings": tied, "norm_topk_prob": True}
    config = Fields({**text.values, **settled}, text.source)
    if checkpoint.architecture == "qwen3_vl":
        config = config.with_defaults({"head_dim": 128})
    return replace(checkpoint, config=config, tensors=tensors | _turned_experts(tensors, config))


def _turned_experts(tensors: dict[str, StoredTensor], config: Fields) -> dict[str, StoredTensor]:
    """The published checkpoints stack experts as [experts, inputs, outputs]."""
    stacks = {
        name: tensor
        for name, tensor in tensors.items()
        if name.endswith((_FUSED, _DOWN)) and len(tensor.shape) == 3
    }
    hidden, width = config.integer("hidden_size"), config.integer(EXPERT_WIDTH)
    # One of the two may be square, and so tell nothing.
    if all(t.shape[2] == (width if n.endswith(_DOWN) else hidden) for n, t in stacks.items()):
        return {}
    return {name: _turned(stack) for name, stack in stacks.items()}


def _turned(stack: StoredTensor) -> StoredTensor:
    if stack.format.name not in ("F32", "F16", "BF16"):
        raise EngineError(
            f"{stack.path}: Qwen3-VL's transposed experts are not supported in "
            f"{stack.format.name}. Use the model's BF16 or GGUF version."
        )
    experts, inputs, outputs = stack.shape
    turned = stack.as_matrix().head_rows_transposed(experts, 0, inputs)
    return replace(turned, shape=(experts, outputs, inputs))

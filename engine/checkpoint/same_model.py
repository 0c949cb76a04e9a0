"""Whether files from different folders belong to one model."""

from pathlib import Path

from engine.checkpoint.fields import Fields
from engine.checkpoint.files import opened
from engine.errors import EngineError
from engine.weights import StoredTensor

# Each under its names in config.json and in GGUF.
_SIZES = {
    "a hidden size of {}": ("hidden_size", "embedding_length"),
    "{} attention heads": ("num_attention_heads", "attention.head_count"),
    "{} experts": ("n_routed_experts", "num_local_experts", "num_experts", "expert_count"),
    "experts {} wide": ("moe_intermediate_size", "expert_feed_forward_length"),
    "{} tokens": ("vocab_size",),
}
_SAMPLE_BYTES = 4096


def difference(one: Fields, other: Fields) -> str | None:
    """The first size that both configurations give, and differently."""
    for (text, mine), theirs in zip(_sizes(one).items(), _sizes(other).values(), strict=True):
        if mine and theirs and mine != theirs:
            return f"{text.format(f'{mine:,}')}, not {theirs:,}"
    return None


def check_config(config: Fields, own: Fields, model: Path) -> None:
    """`own` is what lies with the weights."""
    if cause := difference(config, own):
        raise EngineError(
            f"{config.source} comes from another model than {model}: it has {cause}. "
            "Give the folder of the model that these weights were made from."
        )


def differ(one: StoredTensor, other: StoredTensor) -> bool:
    """By their shapes and first bytes. Of two formats, only the shapes can tell."""
    return one.shape != other.shape or (one.format == other.format and _start(one) != _start(other))


def _sizes(config: Fields) -> dict[str, int]:
    sizes = {text: config.integer(keys, 0, least=0) for text, keys in _SIZES.items()}
    # Only GGUF counts the layers that predict further tokens.
    blocks = config.integer("block_count", 0, least=0)
    blocks -= config.integer("nextn_predict_layers", 0, least=0)
    return sizes | {"{} layers": config.integer("num_hidden_layers", max(blocks, 0), least=0)}


def _start(tensor: StoredTensor) -> bytes:
    with opened(tensor.path) as (file, _):
        file.seek(tensor.offset)
        return file.read(min(tensor.nbytes, _SAMPLE_BYTES))

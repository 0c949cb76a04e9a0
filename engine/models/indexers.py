"""DeepSeek's indexer, which GLM has taken up, and which of a model's layers have one."""

from engine.checkpoint.fields import Fields
from engine.kernels.ops import PAGE_TOKENS
from engine.layers.base import Norm
from engine.layers.indexer import Indexer
from engine.layers.pooled_keys import PooledKeys
from engine.models.parts import Parts

TOP_K = ("index_topk", "indexer_budget", "attention.indexer.top_k")
_HEADS = ("index_n_heads", "indexer_n_heads", "attention.indexer.head_count")
_SIZE = ("index_head_dim", "indexer_head_dim", "attention.indexer.key_length")
_KINDS = {"full": True, "F": True, "shared": False, "S": False}
_KEY_EPS = 1e-6  # whatever rms_norm_eps says


def indexer_sizes(config: Fields, rotated: int) -> tuple[int, int]:
    """How many heads there are, and their size."""
    heads, size = config.integer(_HEADS), config.integer(_SIZE)
    if heads > 128:
        raise config.error(_HEADS, "is not supported; the kernels take up to 128 heads")
    if size % 32 or not rotated <= size <= 256:
        complaint = f"is not supported; the kernels need a multiple of 32, from {rotated} to 256"
        raise config.error(_SIZE, complaint)
    return heads, size


def kept_groups(config: Fields, group_keys: tuple[str, ...]) -> tuple[int, int]:
    """How many groups an indexer keeps, and the tokens of each."""
    if isinstance(config.get(group_keys), list):  # with 0 for the layers that have no indexer
        sizes = set(config.list_of(int, group_keys)) - {0}
    else:
        sizes = {config.integer(group_keys)}
    tokens, group = config.integer(TOP_K), min(sizes, default=0)
    if len(sizes) != 1 or group < 1 or PAGE_TOKENS % group or tokens % group:
        raise config.error(
            group_keys,
            f"should be one size that divides {PAGE_TOKENS} and the {tokens} kept tokens",
        )
    return tokens // group, group


def read_indexer(parts: Parts, layer: int, inputs: int, interleaved: bool) -> Indexer:
    """With a key for each token. Its queries are made of `inputs` values."""
    take, rotated = parts.tensors.take, parts.rotated_size
    heads, size = indexer_sizes(parts.config, rotated)
    return Indexer(
        query=take("indexer.attn_q_b.weight", layer, (heads * size, inputs)),
        keys=PooledKeys(
            weight=take("indexer.attn_k.weight", layer, (size, parts.hidden)),
            norm=Norm(take("indexer.k_norm.weight", layer, (size,)), _KEY_EPS),
            norm_bias=take("indexer.k_norm.bias", layer, (size,)),
            turned=range(rotated),
            interleaved=interleaved,
        ),
        kept=parts.config.integer(TOP_K),
        head_weights=take("indexer.proj.weight", layer, (heads, parts.hidden)),
    )


def selecting_layers(config: Fields, layers: range, first: int = 0) -> list[bool]:
    """Whether each layer has an indexer of its own, or else shares the last one's selection.

    `first` is the first layer that attends.
    """
    keys = ("indexer_types", "index_topk_pattern", "attention.indexer.types")
    if keys not in config:
        period = max(config.integer("index_topk_freq", 1, least=0), 1)
        leading = config.integer("index_skip_topk_offset", 2, least=0)
        if period > 1 and leading == 0:
            raise config.error("index_skip_topk_offset", "leaves the first layer with no indexer")
        return [max(layer - leading + 1, 0) % period == 0 for layer in layers]
    listed = config.get(keys)
    kinds = [
        _KINDS.get(kind) if isinstance(kind, str) else kind
        for kind in (listed if isinstance(listed, str | list) else ())
    ][: len(layers)]
    if len(kinds) < len(layers) or not kinds[first] or any(kind not in (0, 1) for kind in kinds):
        complaint = f"should say 'full' or 'shared' for {len(layers)} layers, and begin with 'full'"
        raise config.error(keys, complaint)
    return list(map(bool, kinds))

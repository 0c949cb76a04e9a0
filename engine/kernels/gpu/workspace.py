"""How much VRAM the back end takes besides weights and KV. Needs neither torch nor Triton."""

from dataclasses import dataclass
from typing import TypeAlias

from engine.kernels.ops import SMALL_STEP

# Every allocation starts on a multiple of this, so weights and KV cost their own size.
ALIGNMENT = 256
# The most pieces that one token's attention is cut into.
MAX_SPLITS = 32
# Attention keeps a result for this many pairs of a token and a split, in small and large steps.
SMALL_SPLIT_ROWS, SPLIT_ROWS = 128, 1024
# The same for absorbed latent attention, whose results are far wider.
LATENT_SPLITS, SMALL_LATENT_ROWS = 32, 64
ABSORBED_TOKENS, LARGE_LATENT_SPLITS = 64, 4
# Expanded latent attention has room for this many tokens of every head, or more of fewer heads.
EXPANDED_TOKENS, LONGEST_CHUNK = 1024, 8192
# Codebooks, slot tables, alignment, and the rounding of the whole.
_SMALL_ITEMS = 3 << 20


@dataclass(frozen=True)
class Widths:
    """A model's sizes, with 0 for a part that it lacks."""

    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    dense_inner: int = 0
    experts: int = 0
    top_k: int = 0
    expert_inner: int = 0


Array: TypeAlias = tuple[str, tuple[int, ...], str]  # a name, a shape and a dtype


def split_arrays(heads: int, size: int, small: bool) -> list[Array]:
    rows = SMALL_SPLIT_ROWS if small else SPLIT_ROWS
    return [
        ("gpu.split_means", (rows, heads, size), "float32"),
        ("gpu.split_weights", (rows, heads), "float32"),
    ]


def absorbed_arrays(heads: int, latent: int, rotated: int, small: bool) -> list[Array]:
    tokens = SMALL_STEP if small else ABSORBED_TOKENS
    rows = SMALL_LATENT_ROWS if small else ABSORBED_TOKENS * LARGE_LATENT_SPLITS
    return [
        ("gpu.absorbed_queries", (tokens, heads, latent + rotated), "float16"),
        ("gpu.absorbed_means", (rows, heads, latent), "float16"),
        ("gpu.absorbed_weights", (rows, heads), "float32"),
    ]


def expanded_arrays(heads: int, plain: int, rotated: int, value: int) -> list[Array]:
    rows = heads * EXPANDED_TOKENS
    return [
        ("gpu.expanded_keys", (rows, plain), "float16"),
        ("gpu.expanded_values", (rows, value), "float16"),
        ("gpu.expanded_turned", (LONGEST_CHUNK, rotated), "float16"),
        ("gpu.expanded_means", (rows, value), "float32"),
        ("gpu.expanded_weights", (rows,), "float32"),
    ]


def workspace_bytes(widths: Widths, step_tokens: int, ranks: int = 1) -> int:
    """What the layers' buffers and the ops' own scratch take, on one of `ranks` that all-reduce.

    The runner's buffers (hidden state, rotation, page table, logits) come on top, at their size.
    """
    w, small = widths, min(step_tokens, SMALL_STEP)
    attended = w.heads * w.head_size

    def operand(width: int, rows_per_token: int = 1) -> int:
        # Float32 and float16 for any step; int8 and its scales for a small one.
        return rows_per_token * width * (6 * step_tokens + 2 * small)

    qkv = 4 * step_tokens * (attended + 2 * w.kv_heads * w.head_size)
    attention = 2 * step_tokens * attended + 4 * small * MAX_SPLITS * (attended + w.heads)
    routing = 4 * step_tokens * (w.experts + 3 * w.top_k)
    experts = operand(w.expert_inner, w.top_k) + 4 * step_tokens * w.top_k * w.hidden
    operands = operand(w.hidden) + operand(attended) + operand(w.dense_inner)
    fetched = 4 * step_tokens * w.hidden * (ranks - 1) if step_tokens > SMALL_STEP else 0
    return operands + qkv + attention + routing + experts + fetched + _SMALL_ITEMS

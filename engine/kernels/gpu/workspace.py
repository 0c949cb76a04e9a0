"""How much VRAM the back end takes besides weights and KV. Needs neither torch nor Triton."""

from typing import TypeAlias

from engine.formats import TRELLIS_BLOCK
from engine.kernels.ops import SMALL_STEP

# Every allocation starts on a multiple of this, so weights and KV cost their own size.
ALIGNMENT = 256
# Up to this many tokens, a GEMM needs narrow tiles to fill the GPU.
BRIEF_STEP = 64
# The most pieces that one token's attention is cut into.
MAX_SPLITS = 32
# Attention keeps a result for this many pairs of a token and a split, in small and large steps.
SMALL_SPLIT_ROWS, SPLIT_ROWS = 128, 1024
# The same for absorbed latent attention, whose results are far wider.
LATENT_SPLITS, SMALL_LATENT_ROWS = 32, 64
ABSORBED_TOKENS, LARGE_LATENT_SPLITS = 64, 4
# Expanded latent attention has room for this many tokens of every head, or more of fewer heads.
EXPANDED_TOKENS, LONGEST_CHUNK = 1024, 8192
# An indexer has room for this many tokens' scores of all keys, or more tokens' of fewer.
SCORED_TOKENS = 32
# The expert cache's books.
LEDGER_BYTES = 2 << 20
# For experts that a small step fetches and does not keep.
SPARE_SLOTS = 4
# A large step's missing experts pass through a ring with room for this many waves of them.
RING_WAVES = 4
# Pinned RAM for the inputs and results of the pairs that the CPU takes in a large step.
CPU_ROW_BYTES = 128 << 20


def ring_bytes(tokens: int, hidden: int, slot_bytes: int, experts: int) -> int:
    """Waves are large enough to be worth their launches, and the link stays busy in attention."""
    wave = max(min(max(tokens, 160), 512) * (192 << 10), 4 * slot_bytes, 6 * tokens * hidden)
    return RING_WAVES * (min(wave, -(-experts // RING_WAVES) * slot_bytes) + ALIGNMENT)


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


def compressed_arrays(heads: int, size: int) -> list[Array]:
    """For a small step, in which each token's rows have four splits, and a lone token's more."""
    return [
        ("gpu.compressed_means", (4 * SMALL_STEP, heads, size), "float32"),
        ("gpu.compressed_weights", (4 * SMALL_STEP, heads), "float32"),
    ]


def ranks_array(keys: int, small: bool) -> Array:
    return "gpu.ranks", (SMALL_STEP if small else SCORED_TOKENS, keys // 16 * 16 + 16), "int32"


def trellis_arrays(tokens: int, top_k: int, inputs: int, matrices: int, bands: int) -> list[Array]:
    """The transformed inputs and the split sums of a product in EXL3. `top_k` is 0 if dense."""
    rows, blocks = tokens * (top_k or 1), -(-inputs // TRELLIS_BLOCK)
    # Enough programs to fill any GPU a few times over. With more tokens, fewer fit on it at once.
    if tokens <= SMALL_STEP:
        programs = 1536 // (top_k or min(tokens, 2))
    else:
        programs = 256 if tokens <= BRIEF_STEP and not top_k else 0
    blocks_each = -(-blocks // min(max(-(-programs // bands), 1), MAX_SPLITS))
    shape = rows, -(-blocks // blocks_each), bands * TRELLIS_BLOCK
    return [
        ("gpu.trellis_inputs", (rows, matrices, blocks * TRELLIS_BLOCK), "float16"),
        ("gpu.trellis_sums", shape, "float32" if programs else "float16"),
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


def decoded_array(width: int) -> Array:
    """For a chunk of quantised latent rows."""
    return "gpu.decoded_rows", (LONGEST_CHUNK, width), "float16"

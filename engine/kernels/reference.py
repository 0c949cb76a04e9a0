"""Plain numpy twins of the ops, and random weights, for the tests and the self-test.

The gguf package, `decode_own` or `trellis.decode` decodes the weights, so nothing here shares code
with a kernel.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

from engine.formats import FORMATS, OWN_FORMATS, TRELLIS_BLOCK, Format, TrellisFormat, decode_own
from engine.kernels import trellis
from engine.kernels.cache_mode import FLOAT16, top_level, widest_step
from engine.kernels.ops import PAGE_TOKENS, Gating, LatentHeads
from engine.weights import StoredTensor, Trellis

# Where a block keeps its float16 scales, each with the factor that centres the weights on zero.
_SCALES = {
    "Q4_1": ((0, 1.0), (2, -7.5)),
    "Q5_1": ((0, 1.0), (2, -15.5)),
    "Q2_K": ((80, 1.0), (82, 1.5)),
    "Q3_K": ((108, 1.0),),
    "Q4_K": ((0, 1.0), (2, 7.5)),
    "Q5_K": ((0, 1.0), (2, 15.5)),
    "Q6_K": ((208, 1.0),),
}


def set_scales(blocks: np.ndarray, format: Format, scales: np.ndarray) -> None:
    """Give each block about that scale, from a column of them."""
    if format.name == "MXFP4":
        blocks[:, :1] = 128 + np.rint(np.log2(np.abs(scales)))
    elif format.name == "NVFP4":
        blocks[:, :4] = np.clip(64 + 8 * np.log2(np.abs(scales)) + blocks[:, 4:8] % 9 - 4, 1, 127)
    elif format.name == "F8_128":
        blocks[:, :4] = scales.astype(np.float32).view(np.uint8)
        blocks[:, 4:][blocks[:, 4:] & 127 == 127] = 0  # NaN
    elif format.name == "IQ1_M":
        nibbles = scales.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        for at, factor in _SCALES.get(format.name, ((0, 1.0),)):
            blocks[:, at : at + 2] = (scales * factor).astype(np.float16).view(np.uint8)


def decode(data: np.ndarray, format: Format) -> np.ndarray:
    """Rows of bytes to rows of float32 weights."""
    if format.name in OWN_FORMATS:
        return decode_own(data, format)
    return np.asarray(gguf.dequantize(data, gguf.GGMLQuantizationType[format.name]), np.float32)


def random_blocks(format: Format, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Rows of bytes with every bit in use, for weights that keep a product's size."""
    deviation = shape[-1] ** -0.5
    if format.block_weights == 1:
        weights = rng.standard_normal(shape, np.float32) * np.float32(deviation)
        encoded = gguf.quantize(weights, gguf.GGMLQuantizationType[format.name])
        return np.ascontiguousarray(encoded).view(np.uint8)
    count = math.prod(shape) // format.block_weights
    blocks = rng.integers(0, 256, (count, format.block_bytes), np.uint8)
    scales = rng.uniform(0.5, 1.5, (count, 1)) * rng.choice([-1, 1], (count, 1))
    set_scales(blocks, format, scales)
    set_scales(blocks, format, scales * deviation / float(decode(blocks[:256], format).std()))
    return blocks.reshape(*shape[:-1], -1)


def random_tensor(
    folder: Path, format: Format, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[StoredTensor, np.ndarray]:
    """Write random weights to a new file in the folder. Return them as stored and as floats."""
    if isinstance(format, TrellisFormat):
        return _random_trellis(folder, format, shape, rng)
    data = random_blocks(format, shape, rng)
    return _write(folder, data, shape, format), decode(data, format)


def _random_trellis(
    folder: Path, format: TrellisFormat, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[StoredTensor, np.ndarray]:
    rows, columns = shape
    tiles = rng.integers(0, 1 << 16, (columns // 16, rows // 16, 16 * format.bits), np.uint16)
    inputs = rng.normal(0, columns**-0.5, columns).astype(np.float16)
    outputs = rng.normal(0, 0.8, rows).astype(np.float16)
    first, second, third = (
        _write(folder, each, each.shape, FORMATS["F16"]) for each in (tiles, inputs, outputs)
    )
    recipe = Trellis(first, second, third, range(rows // TRELLIS_BLOCK))
    weights = trellis.decode(tiles.view(np.uint32), inputs, outputs, format)
    return first.derive(recipe, shape, format), weights


def _write(folder: Path, data: np.ndarray, shape: tuple[int, ...], format: Format) -> StoredTensor:
    path = folder / f"{sum(1 for _ in folder.iterdir())}.{format.name}"
    path.write_bytes(data.tobytes())
    return StoredTensor(path.name, path, 0, shape, format)


def rounded(x: np.ndarray) -> np.ndarray:
    """Activations as a product with quantised weights sees them."""
    groups = x.astype(np.float32).reshape(-1, 32)
    largest = np.abs(groups).max(axis=1, keepdims=True)
    levels = np.rint(groups * (np.float32(127) / np.where(largest > 0, largest, 1)))
    return np.asarray(levels * (largest / np.float32(127))).reshape(x.shape)


def product(x: np.ndarray, weights: np.ndarray, round_inputs: bool) -> np.ndarray:
    return np.asarray((rounded(x) if round_inputs else x).astype(np.float64) @ weights.T)


def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    return np.asarray(
        x / np.sqrt(np.mean(np.square(x, dtype=float), -1, keepdims=True) + eps) * weight
    )


def gated(x: np.ndarray, gate: np.ndarray, up: np.ndarray, round_inputs: bool) -> np.ndarray:
    gates = product(x, gate, round_inputs)
    return np.asarray(gates / (1 + np.exp(-gates)) * product(x, up, round_inputs))


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True), dtype=float)
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def route(logits: np.ndarray, top_k: int, gating: Gating) -> tuple[np.ndarray, np.ndarray]:
    """The gating's bias is a numpy array."""
    scores = 1 / (1 + np.exp(-logits, dtype=float)) if gating.sigmoid else softmax(logits)
    if gating.root_softplus:
        scores = np.sqrt(np.logaddexp(0, logits, dtype=float))
    ranks = scores if gating.bias is None else scores + gating.bias
    groups = ranks.reshape(len(logits), gating.groups, -1).copy()
    leaders = np.sort(groups)[..., -gating.group_leaders :].sum(axis=-1)
    dropped = np.argsort(-leaders, kind="stable")[:, gating.kept_groups :]
    groups[np.arange(len(logits))[:, None], dropped] = -np.inf
    experts = np.argsort(-groups.reshape(logits.shape), kind="stable")[:, :top_k].astype(np.int32)
    weights = np.take_along_axis(scores, experts, axis=1)
    total = weights.sum(axis=1, keepdims=True) if gating.normalise else 1
    return experts, (weights / total).astype(np.float32)


def rotate(x: np.ndarray, frequencies: Sequence[float], interleaved: bool) -> np.ndarray:
    """`x` is [tokens, heads, size], at positions from 0."""
    pairs = len(frequencies)
    first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    turns = np.exp(1j * np.outer(np.arange(len(x)), frequencies))[:, None]
    turned = (x[..., first] + 1j * x[..., second]) * turns
    out = x.astype(float)
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def cached(rows: np.ndarray, bits: int, anchored: bool = False) -> np.ndarray:
    """A sequence's keys, values or latents, as they come back from KV with so many bits."""
    size = rows.shape[-1]
    if bits == FLOAT16 or size == 0:
        return rows
    transform = np.eye(size // (size & -size))
    while len(transform) < size:
        transform = np.kron(transform, [[1, 1], [1, -1]]) / math.sqrt(2)
    x, top = rows @ transform, top_level(bits)
    known = np.zeros_like(x)
    if anchored:
        anchors = x[np.arange(len(x)) // PAGE_TOKENS * PAGE_TOKENS].astype("f2").astype(float)
        shares = (x * anchors).sum(-1) / (np.square(anchors).sum(-1) + 1e-30)
        known = shares.astype("f2")[..., None] * anchors
    x = x - known
    squares = np.square(x).sum(-1, keepdims=True)
    step = np.abs(x).max(-1, keepdims=True) * 2 / (top + 1)
    if widest_step(bits):
        step = np.minimum(step, widest_step(bits) * np.sqrt(squares / size))
    levels = np.clip(np.rint(x / (step + 1e-30) + top / 2), 0, top) - top / 2
    scales = squares / ((x * levels).sum(-1, keepdims=True) + 1e-30)
    return np.asarray((known + levels * scales) @ transform)


def attend(
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    scale: float,
    window: int = 0,
    sinks: np.ndarray | None = None,
) -> np.ndarray:
    """Causal attention over a whole sequence. Each input is [tokens, heads, size]."""
    tokens, heads, _ = queries.shape
    keys, values = (np.repeat(x, heads // x.shape[1], axis=1) for x in (keys, values))
    scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * scale
    back = np.arange(tokens)[:, None] - np.arange(tokens)
    scores = np.where((back >= 0) & (back < (window or tokens)), scores, -np.inf)
    if sinks is not None:
        scores = np.dstack([scores, np.tile(sinks[:, None], tokens)])
    shares = softmax(scores)[..., :tokens]
    return np.asarray(shares @ values.transpose(1, 0, 2)).transpose(1, 0, 2).reshape(tokens, -1)


def latent_attention(
    queries: np.ndarray, latents: np.ndarray, heads: LatentHeads, frequencies: Sequence[float]
) -> np.ndarray:
    """Over a whole sequence, expanded into heads. The weights in `heads` are numpy arrays."""
    tokens, count = len(queries), heads.queries
    latent, shared = np.split(latents[:, -heads.latent - heads.rotated :], [heads.latent], axis=1)
    latent = cached(rms_norm(latent, heads.latent_norm, heads.eps), heads.cache.keys)
    plain, turned = np.split(queries.reshape(tokens, count, -1), [heads.plain], axis=2)
    queries = np.dstack([plain, rotate(turned, frequencies, heads.interleaved)])
    own_keys = (latent @ heads.keys.reshape(count, heads.latent, -1)).transpose(1, 0, 2)
    shared = cached(
        rotate(shared[:, None], frequencies, heads.interleaved), heads.cache.rotated_bits
    )
    keys = np.dstack([own_keys, np.repeat(shared, count, axis=1)])
    return attend(queries, keys, (latent @ heads.values.T).reshape(tokens, count, -1), heads.scale)


def mix_experts(
    x: np.ndarray,
    gate_up_down: tuple[np.ndarray, np.ndarray, np.ndarray],
    experts: np.ndarray,
    weights: np.ndarray,
    round_inputs: bool,
) -> np.ndarray:
    gate, up, down = gate_up_down
    out = np.zeros((len(x), down.shape[1]))
    for expert in range(len(gate)):
        tokens, places = np.nonzero(experts == expert)
        inner = gated(x[tokens], gate[expert], up[expert], round_inputs)
        out[tokens] += product(inner, down[expert], round_inputs) * weights[tokens, places, None]
    return out


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    """That of the worst row."""
    return float(
        np.max(np.linalg.norm(result - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
    )

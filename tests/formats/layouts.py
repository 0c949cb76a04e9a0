"""Writers, in numpy, of the safetensors layouts that keep scales apart from values.

Each takes a float matrix, and returns its tensors by the ends of their names, with the weights
that they stand for. test_producers.py holds them against the producers' own tools.
"""

import json
import re
from dataclasses import replace

import gguf
import numpy as np

_TYPES = {"float32": "F32", "float16": "F16", "int8": "I8", "int32": "I32", "int64": "I64"}
_TYPES |= {"uint8": "F8_E4M3", "uint16": "BF16"}
# The non-negative e4m3 values, by code.
E4M3 = np.array(
    [m / 512 for m in range(8)] + [(1 + m / 8) * 2.0**e for e in range(-6, 9) for m in range(8)]
)[:127]
EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+)_proj\.weight")


def bfloat16(values):
    return gguf.quantize(np.float32(values), gguf.GGMLQuantizationType.BF16).view(np.uint16)


def widened(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def fp8(weights, block=(128, 128)):
    starts = [np.arange(0, size, step) for size, step in zip(weights.shape, block, strict=True)]
    peaks = np.maximum.reduceat(np.maximum.reduceat(abs(weights), starts[0]), starts[1], axis=1)
    scales = np.float32(peaks / 448)
    each = scales.repeat(block[0], 0).repeat(block[1], 1)[: len(weights), : weights.shape[1]]
    codes = np.searchsorted((E4M3[1:] + E4M3[:-1]) / 2, abs(weights / each))
    stored = {"": np.uint8(codes + 128 * (weights < 0)), "_scale_inv": scales}
    return stored, np.float32(np.copysign(E4M3[codes], weights)) * each


def int4(weights, group=32):
    groups = weights.reshape(len(weights), -1, group)
    scales = bfloat16(abs(groups).max(axis=2) / 7.5)
    levels = np.clip(np.rint(groups / widened(scales)[..., None]), -8, 7)
    nibbles = np.uint8(levels + 8).reshape(len(weights), -1)
    packed = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)
    stored = {"_packed": packed, "_scale": scales, "_shape": np.int32(weights.shape)}
    return stored, np.float32(levels * widened(scales)[..., None]).reshape(weights.shape)


def amx(weights, bits, parts, axis):
    stored, values = {}, []
    for number, part in enumerate(np.split(weights, parts, axis)):
        peaks = abs(part).max(axis=1)
        scales = peaks / 112 if bits == 4 else peaks * np.float32(1 / 127)
        levels = np.rint(part * (1 / scales)[:, None])
        if bits == 4:
            levels = np.sign(levels) * ((abs(levels) + 8) // 16) * 16
        stored[f".numa.{number}.weight"] = _tiles(np.int8(levels), bits)
        stored[f".numa.{number}.scale"] = scales
        values.append(levels * scales[:, None])
    return stored, np.concatenate(values, axis)


def _tiles(levels, bits):
    data, band, slab = levels.view(np.uint8), 64, 3584
    if bits == 4:
        halves = data.reshape(len(data), -1, 2, 64)
        data = (halves[:, :, 0] >> 4 | halves[:, :, 1]).reshape(len(data), -1)
        band, slab = 128, slab // 2
    pieces = (
        data[row : row + band, column : column + slab]
        for row in range(0, len(data), band)
        for column in range(0, data.shape[1], slab)
    )
    # Strip, tile of the pair, row; then tile along the row, word, byte.
    cut = (piece.reshape(len(piece) // 32, 2, 16, -1, 16, 4) for piece in pieces)
    return np.concatenate([each.transpose(0, 3, 1, 4, 2, 5).ravel() for each in cut]).view(np.int8)


def save(path, arrays, types=None):
    """Unless `types` names another for the tensor, uint8 is FP8 and uint16 is bfloat16."""
    header, offset = {}, 0
    for name, values in arrays.items():
        extent = [offset, offset := offset + values.nbytes]
        dtype = (types or {}).get(name) or _TYPES[values.dtype.name]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": extent}
    text = json.dumps(header).encode()
    data = b"".join(values.tobytes() for values in arrays.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def rewrite(model, writer, wanted):
    """A tiny model's tensors with the `wanted` ones in a layout, and the model that they mean."""
    arrays, weights = {}, dict(model.weights)
    for name, values in model.weights.items():
        stored = {"": values}
        if wanted(name):
            stored, weights[name] = writer(values)
        arrays |= {name + ending: array for ending, array in stored.items()}
    return arrays, replace(model, weights=weights)


def amx_experts(weights, bits, parts):
    """The converter's tensors for the experts among `weights`, and what those then mean."""
    arrays, meant = {}, dict(weights)
    for name, values in weights.items():
        if match := EXPERT.fullmatch(name):
            layer, expert, role = match.groups()
            stored, meant[name] = amx(values, bits, parts, axis=int(role == "down"))
            stem = f"blk.{layer}.ffn_{role}_exps.{expert}"
            arrays |= {stem + ending: array for ending, array in stored.items()}
    return arrays, meant

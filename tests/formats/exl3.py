"""Random EXL3 matrices, with the weights that they stand for, by the format's plain description."""

import hashlib
import json
import re
from functools import cache

import numpy as np

from engine.checkpoint.exl3 import join_trellises, without_padding
from engine.checkpoint.safetensors_header import read_safetensors_header
from tests.formats import layouts

CODEBOOKS = "", "mcg", "mul1"
FACTORS = {"": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}
HADAMARD = np.array([[(-1) ** (i & j).bit_count() for i in range(128)] for j in range(128)])
# The input and output of each place in a tile's stream: the order of tensor cores.
PLACES = [
    (lane % 4 * 2 + down, lane // 4 + across)
    for lane in range(32)
    for across in (0, 8)
    for down in (0, 1, 8, 9)
]


@cache
def levels(codebook):
    mixed = (np.arange(65536) * FACTORS[codebook] + (0 if codebook else 64248484)) % 2**32
    if codebook == "mul1":
        total = 1024 + sum(mixed >> shift & 255 for shift in (0, 8, 16, 24))
        return np.float16(total * 887 / 2**17 - 10.3828125)
    low, high = (np.uint16(mixed >> at & 0x8FFF ^ 0x3B60).view(np.float16) for at in (0, 16))
    return low + high


def decoded_levels(stored):
    """float16 [inputs, outputs], from a matrix's tensors by the ends of their names."""
    trellis, codebook = stored[".trellis"], "".join(b for b in CODEBOOKS if f".{b}" in stored)
    down, across, bits = *trellis.shape[:2], trellis.shape[2] // 16
    stream = np.unpackbits(trellis.view("<u4").astype(">u4").view(np.uint8), axis=2)
    states = np.zeros((down, across, 256), np.uint16)
    for back in range(16):
        states |= np.uint16(stream[..., np.arange(1, 257) * bits - 1 - back]) << back
    weights = np.zeros((16 * down, 16 * across), np.float16)
    for place, (row, column) in enumerate(PLACES):
        weights[row::16, column::16] = levels(codebook)[states[..., place]]
    return weights


def decoded(stored):
    """[outputs, inputs]"""
    weights = np.float64(decoded_levels(stored))
    for scales in _scales(stored, "u"), _scales(stored, "v"):
        turned = HADAMARD / 128**0.5 @ weights.reshape(len(scales) // 128, 128, -1)
        weights = (turned.reshape(len(scales), -1) * scales[:, None]).T
    return np.float32(weights.T)


def known_trellis(bits):
    """The same bits with any version of numpy, for 256 inputs and 128 outputs."""
    data = hashlib.shake_128(b"trellis").digest(4096 * bits)
    return np.frombuffer(data, np.int16).reshape(16, 8, -1).copy()


def _scales(stored, side):
    if f".s{side}h" in stored:
        return stored[f".s{side}h"]
    return np.array(
        [-1 if int(word) >> i & 1 else 1 for word in stored[f".s{side}"] for i in range(16)]
    )


def random_tensors(sizes, inputs, bits, codebook, rng, packed=""):
    """A row's weights have about its entry of `sizes`. The side in `packed` has only signs."""
    rows, columns = (count + -count % 128 for count in (len(sizes), inputs))
    shape = columns // 16, rows // 16, 16 * bits
    stored = {".trellis": rng.integers(-32768, 32768, shape, np.int16)}
    typical = sizes.mean()
    scales = {
        "u": rng.uniform(0.4, 1.2, columns) * (1 if packed == "u" else typical),
        "v": np.resize(sizes, rows) / (1 if packed == "u" else typical),
    }
    for side, values in scales.items():
        if side == packed:
            stored[f".s{side}"] = rng.integers(-32768, 32768, len(values) // 16, np.int16)
        else:
            stored[f".s{side}h"] = np.float16(values * rng.choice([-1, 1], len(values)))
    if codebook:
        stored[f".{codebook}"] = np.array(FACTORS[codebook], np.uint32).view(np.int32)
    return stored


def random_matrix(folder, shape, bits, codebook, rng, packed=""):
    """As the engine describes it, and as floats. A product with it keeps its size."""
    sizes = rng.uniform(0.5, 1.5, shape[0]) * shape[1] ** -0.5
    stored = random_tensors(sizes, shape[1], bits, codebook, rng, packed)
    return matrix_of(folder, stored, shape), decoded(stored)[: shape[0], : shape[1]]


def matrix_of(folder, stored, shape=(None, None)):
    path = folder / f"{sum(1 for _ in folder.iterdir())}.safetensors"
    layouts.save(path, {f"w{end}": array for end, array in stored.items()}, types_of(stored, "w"))
    (matrix,) = join_trellises({each.name: each for each in read_safetensors_header(path)}).values()
    return without_padding(matrix, shape)


def types_of(arrays, stem=""):
    return {stem + name: "I16" for name, array in arrays.items() if array.dtype == np.int16}


def renamed(weights):
    """As exllamav3 saves them: each expert by itself, and a router's bias beside its weight."""
    out = {}
    for name, values in weights.items():
        match = re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", name)
        if not match:
            out[name.replace("moe.e_score", "moe.gate.e_score")] = values
            continue
        alternates = ".mlp." in name  # gpt-oss's, which are transposed too
        for number, each in enumerate(values):
            parts = {"down": each.T if alternates else each}
            if match[2] == "gate_up":
                gate, up = (each.T[::2], each.T[1::2]) if alternates else np.split(each, 2)
                parts = {"gate": gate, "up": up}
            kind = "bias" if match[3] else "weight"
            out |= {f"{match[1]}.{number}.{n}_proj.{kind}": v.copy() for n, v in parts.items()}
    return out


def is_quantised(name):
    """As exllamav3 chooses."""
    spared = "visual", "kv_b_proj", "in_proj_a", "in_proj_b"
    chosen = name.endswith(".weight") and re.search(r"_proj|lm_head|\.w\d", name)
    return chosen and not any(word in name for word in spared)


def convert(folder, bits=4, codebook="mul1"):
    """Give a model in F32 random matrices of the same sizes. Return the weights that it means."""
    path = folder / "model.safetensors"
    weights = {
        each.name: np.fromfile(path, "f4", each.nbytes // 4, offset=each.offset).reshape(each.shape)
        for each in read_safetensors_header(path)
    }
    arrays, meant, rng = {}, dict(weights), np.random.default_rng(0)
    for name, values in weights.items():
        stem = name.rpartition(".")[0]
        if is_quantised(name):
            own = 6 if "lm_head" in name else bits + ("v_proj" in name)
            stored = random_tensors(values.std(axis=1), values.shape[1], own, codebook, rng)
            meant[name] = decoded(stored)[: len(values), : values.shape[1]].copy()
            arrays |= {stem + ending: array for ending, array in stored.items()}
        elif name.endswith(".bias") and is_quantised(f"{stem}.weight"):
            arrays[name] = np.pad(values, (0, -len(values) % 128))
        else:
            arrays[name] = values
    layouts.save(path, arrays, types_of(arrays))
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config["quantization_config"] = {"quant_method": "exl3", "bits": bits}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return meant

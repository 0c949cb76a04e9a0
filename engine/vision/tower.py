"""Runs a vision tower, in torch on either processor.

Each weight is read from its file when its turn comes, and dropped after use. So the tower holds
no memory between images, and little more than an image's activations during one.
"""

import math

import numpy as np
import torch
from torch.nn import functional

from engine.errors import EngineError
from engine.formats import FORMATS
from engine.kernels.mapped_files import MappedFiles
from engine.layers.base import Linear
from engine.layers.vision import Perceptron, TowerBlock, Vision
from engine.weights import StoredTensor

_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EPS = 1e-6


def encode(
    vision: Vision, pixels: np.ndarray, files: MappedFiles, card: int | None, threads: int
) -> np.ndarray:
    """From uint8 [height, width, 3] to float32 [levels, tokens, hidden]."""
    torch.set_num_threads(threads)
    device = torch.device("cpu") if card is None else torch.device("cuda", card)
    try:
        with torch.inference_mode():
            return _Pass(vision, files, device).run(pixels)
    except torch.OutOfMemoryError:
        raise EngineError(
            "The GPU has no memory left for an image. Close other programs that use it, or lower "
            "--vram-gib or --image-tokens."
        ) from None
    finally:
        if card is not None:
            torch.cuda.empty_cache()


class _Pass:
    """Sums stay in float32. A GPU multiplies in bfloat16, in which the tower was trained."""

    def __init__(self, vision: Vision, files: MappedFiles, device: torch.device) -> None:
        self._vision, self._files, self._device = vision, files, device
        self._type = torch.float32 if device.type == "cpu" else torch.bfloat16
        self._staged = np.empty(0, np.uint8)

    def run(self, pixels: np.ndarray) -> np.ndarray:
        vision = self._vision
        rows, columns = (size // vision.patch for size in pixels.shape[:2])
        shape = vision.levels, rows * columns // vision.merge**2, vision.merger.down.weight.shape[0]
        features = torch.empty(shape)
        x = self._embed(pixels, rows, columns)
        x += self._positions(rows, columns)
        turns, level = self._turns(rows, columns), 0
        for block in vision.blocks:
            x += self._attend(block, x, turns)
            x += self._perceive(block.perceptron, x, "tanh")
            if block.merger:
                level += 1
                features[level] = self._perceive(block.merger, x, "none").cpu()
        features[0] = self._perceive(vision.merger, x, "none").cpu()
        return features.numpy()

    def _embed(self, pixels: np.ndarray, rows: int, columns: int) -> torch.Tensor:
        vision, patch = self._vision, self._vision.patch
        mean, deviation = torch.tensor((vision.mean, vision.deviation), device=self._device)
        grid = torch.tensor(pixels, device=self._device).view(rows, patch, columns, patch, 3)
        patches = (self._by_token(grid.transpose(1, 2)) / 255 - mean) / deviation
        x = torch.zeros(len(patches), vision.width, device=self._device)
        for part in vision.patch_embeddings:
            frames = self._load(part.weight, torch.float32).view(vision.width, 3, -1, patch**2)
            x.addmm_(patches.flatten(1), frames.sum(2).transpose(1, 2).flatten(1).T)
            if part.bias:
                x += self._load(part.bias, torch.float32)
        return x

    def _positions(self, rows: int, columns: int) -> torch.Tensor:
        """The learned grid, stretched over the image."""
        table = self._load(self._vision.position_table.weight, torch.float32)
        side = math.isqrt(len(table))
        grid = table.T.reshape(1, -1, side, side)
        grid = functional.interpolate(grid, (rows, columns), mode="bilinear", align_corners=True)
        return self._by_token(grid[0].permute(1, 2, 0))

    def _turns(self, rows: int, columns: int) -> torch.Tensor:
        """Cosines and sines. Half of a head's pairs turn with the row, the rest with the column."""
        vision = self._vision
        count = vision.width // vision.heads // 4
        frequencies = vision.rotary_base ** -(torch.arange(count) / count)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        places = self._by_token(places.view(rows, columns, 2))
        angles = (places[:, :, None] * frequencies).to(self._device).view(len(places), 1, -1)
        return torch.stack((angles.cos(), angles.sin()))

    def _by_token(self, grid: torch.Tensor) -> torch.Tensor:
        """A grid of patches as a list, with those of each token together."""
        merge = self._vision.merge
        squares = grid.reshape(len(grid) // merge, merge, -1, merge, *grid.shape[2:])
        return squares.transpose(1, 2).flatten(0, 3)

    def _attend(self, block: TowerBlock, x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        qkv = self._linear(block.qkv, self._norm(block.norm, x))
        qkv = qkv.view(len(x), 3, self._vision.heads, -1)
        cos, sin = turns
        for part in (qkv[:, 0], qkv[:, 1]):
            first, second = part.chunk(2, -1)
            first[:], second[:] = first * cos - second * sin, second * cos + first * sin
        queries, keys, values = qkv.permute(1, 2, 0, 3)[:, None]
        attended = functional.scaled_dot_product_attention(queries, keys, values)
        return self._linear(block.output, attended[0].transpose(0, 1).flatten(1))

    def _perceive(self, layer: Perceptron, x: torch.Tensor, approximate: str) -> torch.Tensor:
        """Its sizes say whether it joins a token's patches, and if so, before its norm or after."""
        x = self._norm(layer.norm, x.view(-1, layer.norm.weight.shape[0]))
        x = self._linear(layer.up, x.view(-1, layer.up.weight.shape[1]))
        x = functional.gelu(x, approximate=approximate)
        return self._linear(layer.down, x)

    def _norm(self, norm: Linear, x: torch.Tensor) -> torch.Tensor:
        weight, bias = (self._load(each, torch.float32) for each in norm.tensors())
        return functional.layer_norm(x, weight.shape, weight, bias, _EPS).to(self._type)

    def _linear(self, linear: Linear, x: torch.Tensor) -> torch.Tensor:
        weight, bias = (self._load(each, self._type) for each in linear.tensors())
        return functional.linear(x, weight, bias)

    def _load(self, stored: StoredTensor, kind: torch.dtype) -> torch.Tensor:
        if stored.format.name not in _TYPES:
            stored = stored.recoded(FORMATS["F32"])
        if len(self._staged) < stored.nbytes:
            self._staged = np.empty(stored.nbytes, np.uint8)
        data = self._staged[: stored.nbytes]
        self._files.read([(stored, data)])
        values = torch.from_numpy(data).view(_TYPES[stored.format.name]).view(stored.shape)
        return values.to(self._device).to(kind, copy=self._device.type == "cpu")

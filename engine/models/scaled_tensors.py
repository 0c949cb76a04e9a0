"""Safetensors matrices that keep their scales in a second tensor: FP8, MXFP4 and INT4."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from engine.checkpoint import Checkpoint
from engine.errors import EngineError
from engine.formats import FORMATS
from engine.kernels.conversion import read_bytes
from engine.weights import PackedNibbles, ScaledFloats, ScaledNibbles, StoredTensor

PACKED, BLOCKS = "_packed", "_blocks"
_SCALE_TYPES = ("F32", "F16", "BF16", "F8_E8M0")
_F8 = FORMATS["F8_128"]


class ScaledTensors:
    """Joins values with their scales. The shapes say what a scale covers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._stored = checkpoint.tensors
        self._stated_block = _stated_block(checkpoint.config.values)
        self._four_bit_shapes: set[tuple[int, ...]] = set()

    def floats(self, values: StoredTensor) -> tuple[StoredTensor, Sequence[str]]:
        """The matrix, and the names of the tensors that it accounts for."""
        name = values.name
        scales = self._companion(values, f"{name}_scale_inv", f"{name}_scale")
        used = name, scales.name, f"{name.removesuffix('weight')}input_scale"
        if len(values.shape) < 2 or scales.format.name not in _SCALE_TYPES:
            raise _misfit(values, scales)
        *stack, rows, columns = values.shape
        if len(scales.shape) < 2 and scales.nbytes == scales.format.block_bytes:
            scales = StoredTensor(scales.name, scales.path, scales.offset, (1, 1), scales.format)
        if len(scales.shape) != len(values.shape) or list(scales.shape[:-2]) != stack:
            raise _misfit(values, scales)
        tall = _covered(rows, scales.shape[-2], self._stated_block[0])
        wide = _covered(columns, scales.shape[-1], self._stated_block[1])
        if not tall or not wide or (wide < columns and wide % _F8.block_weights):
            raise _misfit(values, scales)
        if stack and rows % tall:
            raise _misfit(values, scales)
        recipe = ScaledFloats(values, scales, tall, wide)
        padding = -columns % _F8.block_weights
        matrix = values.derive(recipe, (*stack, rows, columns + padding), _F8)
        if padding:  # A row must be whole blocks.
            matrix = matrix.recoded(FORMATS["BF16"], values.shape)
        return matrix, used

    def nibbles(self, values: StoredTensor) -> tuple[StoredTensor, Sequence[str]]:
        """The same for the `weight_packed` of compressed-tensors."""
        name = values.name.removesuffix(PACKED)
        scales = self._companion(values, f"{name}_scale")
        sizes = self._companion(values, f"{name}_shape")
        if (
            values.format.name != "I32"
            or scales.format.name not in _SCALE_TYPES
            or len(values.shape) < 2
            or scales.shape[:-1] != values.shape[:-1]
            or not scales.shape[-1]
        ):
            raise _misfit(values, scales)
        shape = *values.shape[:-1], values.shape[-1] * 8
        if shape not in self._four_bit_shapes:  # Reading each of 70,000 would take too long.
            _check_four_bits(values, sizes, shape)
            self._four_bit_shapes.add(shape)
        group, rest = divmod(shape[-1], scales.shape[-1])
        if rest or group % 32:
            raise _misfit(values, scales)
        format = FORMATS["Q4_0" if group % 128 else "Q4_128"]
        matrix = values.derive(PackedNibbles(values, scales), shape, format)
        return matrix, (values.name, scales.name, sizes.name)

    def blocks(self, values: StoredTensor) -> tuple[StoredTensor, Sequence[str]]:
        """The same for gpt-oss's MXFP4, whose last axis is the 16 bytes of a block."""
        scales = self._companion(values, f"{values.name.removesuffix(BLOCKS)}_scales")
        if values.shape != (*scales.shape, 16) or len(scales.shape) < 2:
            raise _misfit(values, scales)
        rows = replace(values, shape=(*scales.shape[:-1], 16 * scales.shape[-1]))
        return four_bit_floats(rows, scales), (values.name, scales.name)

    def pairs(self, values: StoredTensor) -> tuple[StoredTensor, Sequence[str]]:
        """The same for DeepSeek's bytes, each of which holds two floats."""
        scales = self._companion(values, f"{values.name}_scale")
        if len(scales.shape) != 2:
            raise _misfit(values, scales)
        return four_bit_floats(values, scales), (values.name, scales.name)

    def _companion(self, values: StoredTensor, *names: str) -> StoredTensor:
        for name in names:
            if (tensor := self._stored.get(name)) is not None:
                return tensor
        raise EngineError(
            f"{values.path}: tensor {values.name} is {values.format.name}, but the model lacks "
            f"{' or '.join(names)}. Download or convert the model again."
        )


def four_bit_floats(values: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """The MXFP4 matrix of rows of bytes, with a byte of scale for each 16 of them."""
    *rows, blocks = scales.shape
    sizes = {each.format.size(1) for each in (values, scales)}
    if values.shape != (*rows, 16 * blocks) or sizes != {1}:
        raise _misfit(values, scales)
    return values.derive(ScaledNibbles(values, scales), (*rows, 32 * blocks), FORMATS["MXFP4"])


def _stated_block(config: Mapping[str, object]) -> tuple[int, int]:
    match config.get("quantization_config"):
        case {"weight_block_size": [int(rows), int(columns)]}:
            return rows, columns
    return 0, 0


def _covered(size: int, scales: int, stated: int) -> int | None:
    """How many of `size` rows or columns share a scale. The last scale may cover fewer."""
    if not size or not scales:
        return None
    least = -(-size // scales)
    # At most one power of two can fit. Any other length has to be stated.
    lengths = (size,) if scales == 1 else (stated, 1 << (least - 1).bit_length())
    return next((each for each in lengths if each > 0 and -(-size // each) == scales), None)


def _check_four_bits(values: StoredTensor, sizes: StoredTensor, shape: tuple[int, ...]) -> None:
    if sizes.shape == (len(shape),) and sizes.format.name in ("I32", "I64"):
        stated = read_bytes(sizes.as_matrix()).view(f"i{sizes.format.block_bytes}")
        if tuple(stated[0]) == shape:
            return
    raise EngineError(
        f"{values.path}: by {sizes.name}, tensor {values.name} does not hold 4-bit weights. "
        "Of compressed-tensors' packed formats, use symmetric INT4."
    )


def _misfit(values: StoredTensor, scales: StoredTensor) -> EngineError:
    return EngineError(
        f"{values.path}: tensor {values.name} ({values.format.name} {list(values.shape)}) does not "
        f"go with its scales {scales.name} ({scales.format.name} {list(scales.shape)}). Use FP8 "
        "with a scale for 128 or more columns, INT4 with a scale for 32 or more, or MXFP4."
    )

"""exllamav3's checkpoints, which keep a matrix as a trellis and two vectors of scales."""

from dataclasses import replace

from engine.errors import EngineError
from engine.formats import TRELLIS_BLOCK, TRELLIS_FORMATS
from engine.kernels.conversion import read_bytes
from engine.kernels.trellis import MIXERS
from engine.weights import StoredTensor, Trellis

_TRELLIS = ".trellis"
_AGAIN = "Download the model again, or convert it with a current exllamav3."
# An MLP's three matrices are all in EXL3, or none is.
_PARTNERS = {"gate_proj": "up_proj", "up_proj": "down_proj", "down_proj": "gate_proj"}
_PARTNERS |= {"w1": "w3", "w3": "w2", "w2": "w1"}


def join_trellises(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Replace each matrix's tensors by one `.weight`, whose sizes may still include padding."""
    stems = [name.removesuffix(_TRELLIS) for name in tensors if name.endswith(_TRELLIS)]
    markers: dict[str, StoredTensor] = {}
    for stem in stems:
        tiles = tensors.pop(stem + _TRELLIS)
        if ".slice." in stem:
            raise EngineError(
                f"{tiles.path}: {stem} is part of an EXL3 MLP in slices, which is not supported. "
                "Use a GGUF of the model."
            )
        found = {book: each for book in MIXERS if (each := tensors.pop(f"{stem}.{book}", None))}
        markers |= found
        shape = tiles.shape if len(tiles.shape) == 3 else (0, 0, 0)
        inputs, outputs = 16 * shape[0], 16 * shape[1]
        format = TRELLIS_FORMATS.get((shape[2] / 16, "".join(found)))
        whole = inputs and outputs and (inputs | outputs) % TRELLIS_BLOCK == 0
        if format is None or not whole or tiles.format.name != "I16":
            raise _unknown(tiles, "is not an EXL3 trellis of 1 to 8 bits with one codebook")
        scales = _scales(tensors, tiles, "su", inputs), _scales(tensors, tiles, "sv", outputs)
        recipe = Trellis(tiles, *scales, range(outputs // TRELLIS_BLOCK))
        name = f"{stem}.weight"
        tensors[name] = StoredTensor(name, tiles.path, 0, (outputs, inputs), format, None, recipe)
    for codebook, marker in markers.items():  # Reading each of 70,000 would take too long.
        _check_factor(marker, MIXERS[codebook][0])
    for stem in stems:
        layer, _, role = stem.rpartition(".")
        partner = tensors.get(f"{layer}.{_PARTNERS.get(role)}.weight")
        if partner and not isinstance(partner.recipe, Trellis):
            raise _unknown(partner, f"is not in EXL3, but {stem} is")
    return tensors


def without_padding(tensor: StoredTensor, shape: tuple[int | None, ...]) -> StoredTensor:
    """exllamav3 pads the sizes of products to whole blocks, in biases and float weights too."""
    wanted = [size or stored for size, stored in zip(shape, tensor.shape, strict=False)]
    if len(shape) > 2 or tuple(size + -size % TRELLIS_BLOCK for size in wanted) != tensor.shape:
        return tensor
    tensor = tensor.rows(0, wanted[0])
    return tensor.columns(0, wanted[1]) if len(wanted) > 1 else tensor


def _scales(
    tensors: dict[str, StoredTensor], tiles: StoredTensor, side: str, count: int
) -> StoredTensor:
    """Early versions saved only signs, sixteen to a word."""
    name = tiles.name.removesuffix("trellis") + side
    halves, signs = tensors.pop(f"{name}h", None), tensors.pop(name, None)
    if (scales := halves or signs) is None:
        raise _unknown(tiles, f"lacks its scales {name}h")
    if (scales.format.name, *scales.shape) != (("F16", count) if halves else ("I16", count // 16)):
        raise _unknown(scales, f"does not hold {count} scales for {tiles.name}")
    return scales


def _check_factor(marker: StoredTensor, factor: int) -> None:
    word = replace(marker, shape=(1, 1))
    if marker.format.name != "I32" or marker.nbytes != 4 or read_bytes(word).view("u4") != factor:
        raise _unknown(marker, f"names another codebook than exllamav3's {factor:#x}")


def _unknown(tensor: StoredTensor, problem: str) -> EngineError:
    kind = f"{tensor.format.name} {list(tensor.shape)}"
    return EngineError(f"{tensor.path}: tensor {tensor.name} ({kind}) {problem}. {_AGAIN}")

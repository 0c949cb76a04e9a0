"""The weight formats that the kernels decode."""

from dataclasses import dataclass, field
from functools import cache
from typing import ClassVar

import numpy as np

TRELLIS_BLOCK = 128


@dataclass(frozen=True)
class Format:
    """A row of weights is a run of equal blocks, as in GGUF or else as `decode_own` says."""

    name: str
    block_weights: int
    block_bytes: int
    codebook_of: str | None = None  # the class in gguf.quants that has its tables
    # A promise that each aligned 512 weights of a row have one scale, which AMX makes use of.
    shares_scales: bool = field(default=False, compare=False)
    band_rows: ClassVar[int] = 1  # that are stored together

    @property
    def quantised(self) -> bool:
        """Whether weights are integer levels, which take int8 activations, and not floats."""
        return self.block_weights > 1 and self.name != "F8_128"

    def size(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


@dataclass(frozen=True)
class TrellisFormat(Format):
    """EXL3. A weight's level follows from its state: the 16 bits of a stream that end with its own.

    A matrix is diag(output scales) H levels H diag(input scales), where H is the orthonormal
    Hadamard transform of each 128 rows or columns. Both sizes are padded to multiples of 128.

    In memory, the float16 input scales come first, and then the bands of 128 rows. A band is its
    float16 output scales, and for each 16 columns `bits` planes of 64 words. Word u of each plane
    belongs to unit u, which has rows 16 * (u // 8) + u % 8 and 8 below that. Eight units form a
    stream, which runs from the top bit of each word and ends where it began. A unit's weight
    8a + 4b + 2c + d, for b, c and d below 2, lies in its row b and column 2a + 8c + d.
    """

    bits: int = 0
    codebook: str = ""  # the default one, or else "mcg" or "mul1"
    band_rows: ClassVar[int] = TRELLIS_BLOCK

    @property
    def quantised(self) -> bool:
        return False

    def size(self, weights: int) -> int:
        return weights * self.bits // 8

    def part_bytes(self, columns: int) -> tuple[int, int]:
        """Of the input scales, and of a band."""
        padded = columns + -columns % TRELLIS_BLOCK
        return 2 * padded, TRELLIS_BLOCK * (2 + self.size(padded))


# By bits and codebook.
TRELLIS_FORMATS: dict[tuple[float, str], TrellisFormat] = {
    (bits, book): TrellisFormat(
        f"EXL3_{bits}_{book.upper()}".rstrip("_"),
        TRELLIS_BLOCK,
        16 * bits,
        bits=bits,
        codebook=book,
    )
    for bits in range(1, 9)
    for book in ("", "mcg", "mul1")
}
FORMATS = {
    row.name: row
    for row in (
        Format("F32", 1, 4),
        Format("F16", 1, 2),
        Format("BF16", 1, 2),
        Format("Q8_0", 32, 34),
        Format("Q4_0", 32, 18),
        Format("Q4_1", 32, 20),
        Format("Q5_0", 32, 22),
        Format("Q5_1", 32, 24),
        Format("Q2_K", 256, 84),
        Format("Q3_K", 256, 110),
        Format("Q4_K", 256, 144),
        Format("Q5_K", 256, 176),
        Format("Q6_K", 256, 210),
        Format("IQ1_S", 256, 50, codebook_of="IQ1_S"),
        Format("IQ1_M", 256, 56, codebook_of="IQ1_M"),
        Format("IQ2_XXS", 256, 66, codebook_of="IQ2_XXS"),
        Format("IQ2_XS", 256, 74, codebook_of="IQ2_XS"),
        Format("IQ2_S", 256, 82, codebook_of="IQ2_S"),
        Format("IQ3_XXS", 256, 98, codebook_of="IQ3_XXS"),
        Format("IQ3_S", 256, 110, codebook_of="IQ3_S"),
        Format("IQ4_NL", 32, 18, codebook_of="IQ4_NL"),
        Format("IQ4_XS", 256, 136, codebook_of="IQ4_NL"),
        Format("MXFP4", 32, 17, codebook_of="MXFP4"),
        Format("NVFP4", 64, 36, codebook_of="NVFP4"),
        Format("F8_128", 128, 132),
        Format("Q4_128", 128, 66),
    )
}
# These exist only in memory. Loading makes them from layouts that keep scales apart from values.
OWN_FORMATS = ("F8_128", "Q4_128")
# Safetensors' types that no kernel decodes, but that those layouts are made of.
RAW_TYPES = {
    name: Format(name, 1, size)
    for name, size in {
        "F8_E4M3": 1,
        "F8_E8M0": 1,
        "I8": 1,
        "U8": 1,
        "I16": 2,
        "I32": 4,
        "I64": 8,
    }.items()
}


def decode_own(data: np.ndarray, format: Format) -> np.ndarray:
    """Rows of bytes to rows of float32 weights. This defines the layouts of OWN_FORMATS.

    F8_128 is a float32 scale, then 128 e4m3 values, none of them NaN.
    Q4_128 is a float16 scale, then four groups of 32 weights, each 16 bytes as in Q4_0.
    """
    blocks = np.ascontiguousarray(data).reshape(-1, format.block_bytes)
    if format.name == "F8_128":
        scales, codes = blocks[:, :4].view(np.float32), blocks[:, 4:].astype(np.int32)
        exponent, fraction = codes >> 3 & 15, codes & 7
        sizes = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
        values = np.where(codes & 128, -sizes, sizes)
    else:
        scales, groups = blocks[:, :2].view(np.float16), blocks[:, 2:].reshape(-1, 4, 16)
        values = np.concatenate([groups & 15, groups >> 4], axis=2).reshape(-1, 128) - 8.0
    weights: np.ndarray = values.astype(np.float32) * scales.astype(np.float32)
    return weights.reshape(*data.shape[:-1], -1)


@cache
def codebook(format: Format) -> np.ndarray:
    """int32 words: the int8 values of sixteen codes, then the format's grid if it has one.

    A grid entry is the codes of eight weights, or of four: weights 0 to 3 in the low nibbles of
    its bytes, and weights 4 to 7 in the high ones. There, code 8 + c is code c negated.
    """
    if format.codebook_of is None:
        return np.zeros(0, np.int32)
    import gguf.quants

    source = getattr(gguf.quants, format.codebook_of)
    if not source.grid_map:
        return np.array(source.kvalues, np.int8).view(np.int32)
    source.init_grid()
    values = np.resize(np.array(source.grid_map, np.int8), 8)
    codes = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape)).astype(np.int8)
    entries = codes[:, :4] | codes[:, 4:] << 4 if codes.shape[1] == 8 else codes
    return np.concatenate([values, -values, entries.ravel()]).view(np.int32)


@cache
def cpu_codebook(format: Format) -> np.ndarray:
    """The codebook, and then from the start of a cache line its grid in tables of bytes."""
    words = codebook(format)
    entries = words[4:].view(np.uint8).reshape(-1, 4)
    planes = np.zeros(len(entries) // 2, np.int32)
    tables = _ternary_tables(entries) if format.name.startswith("IQ1") else _two_planes(entries)
    planes.view(np.uint8)[: tables.size] = tables
    room = np.empty(words.size + planes.size + 16, np.int32)
    start = -(room.ctypes.data + words.nbytes) % 64 // 4
    return np.concatenate([words, planes], out=room[start : start + words.size + planes.size])


def _two_planes(entries: np.ndarray) -> np.ndarray:
    """Plane i has byte i of each entry, with byte i + 2 in the bits that its codes leave free."""
    code_bits = 2 if entries.max(initial=0) >> 4 else 4
    return np.asarray(entries[:, :2] | entries[:, 2:] << code_bits).T.ravel()


def _ternary_tables(entries: np.ndarray) -> np.ndarray:
    """A byte with each entry's first four codes, and then the last four, which come in 81 runs.

    For each eight entries: the run of the first, and a bit for each other one that begins a run.
    Then a byte with each run's codes.
    """
    early, late = ((codes << np.arange(0, 8, 2)).sum(1) for codes in (entries & 3, entries >> 4))
    begins = np.diff(late, prepend=-1) != 0
    runs = np.cumsum(begins) - 1
    within = begins & (np.arange(len(late)) % 8 > 0)
    return np.concatenate([early, runs[::8], np.packbits(within, bitorder="little"), late[begins]])

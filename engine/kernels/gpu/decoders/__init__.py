"""One decoder for each weight format.

A decoder takes the address of a row, the index of a unit in it, and the address of the format's
codebook. Each element of these tensors is one thread's work. It returns three tuples:

- A quantised format's unit is 32 weights. It gives eight words of four int8, one scale for all or
  one for each half, and an offset for each scale or none: weight = scale * int8 - offset.
  Where there are offsets, no int8 is negative.
- A float format's unit is 8 weights. It gives them as float32, with one scale or none.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from engine.formats import Format, TrellisFormat, codebook
from engine.kernels.gpu.decoders import codebooks, floats, grids, k_blocks, small_blocks

DECODERS = {
    "F32": floats.f32,
    "F16": floats.f16,
    "BF16": floats.bf16,
    "F8_128": floats.f8_128,
    "Q4_128": small_blocks.q4_128,
    "Q8_0": small_blocks.q8_0,
    "Q4_0": small_blocks.q4_0,
    "Q4_1": small_blocks.q4_1,
    "Q5_0": small_blocks.q5_0,
    "Q5_1": small_blocks.q5_1,
    "Q2_K": k_blocks.q2_k,
    "Q3_K": k_blocks.q3_k,
    "Q4_K": k_blocks.q4_k,
    "Q5_K": k_blocks.q5_k,
    "Q6_K": k_blocks.q6_k,
    "IQ1_S": grids.iq1_s,
    "IQ1_M": grids.iq1_m,
    "IQ2_XXS": grids.iq2_xxs,
    "IQ2_XS": grids.iq2_xs,
    "IQ2_S": grids.iq2_s,
    "IQ3_XXS": grids.iq3_xxs,
    "IQ3_S": grids.iq3_s,
    "IQ4_NL": codebooks.iq4_nl,
    "IQ4_XS": codebooks.iq4_xs,
    "MXFP4": codebooks.mxfp4,
    "NVFP4": codebooks.nvfp4,
}


@dataclass(frozen=True, eq=False, repr=False)
class RowType:
    """What a kernel knows of a matrix when it is compiled."""

    name: str  # of the format
    decode: Any
    quantised: bool
    unit: int
    inputs: int
    row_bytes: int
    shared_bytes: int  # of the codebook, if the decoder reads it from shared memory
    trellis: TrellisFormat | None = None  # which has kernels of its own, and no `decode`

    def __repr__(self) -> str:
        # Triton's cache knows a constant by this text, so it must change with the decoder.
        source = getattr(self.decode, "cache_key", "")[:16]
        return f"{self.decode.__name__ if self.decode else self.name}_{self.inputs}_{source}"


@cache
def row_type(format: Format, inputs: int) -> RowType:
    if isinstance(format, TrellisFormat):
        return RowType(format.name, None, False, 32, inputs, format.size(inputs), 0, format)
    unit = 32 if format.quantised else 8
    shared = lookup_table(format).nbytes if grids.has_grid(format) else 0
    sizes = unit, inputs, format.size(inputs), shared
    return RowType(format.name, DECODERS[format.name], format.quantised, *sizes)


@cache
def lookup_table(format: Format) -> np.ndarray:
    """The int32 words that a format's decoder gets as its codebook."""
    if grids.has_grid(format):
        return grids.table(format)
    return codebook(format) if format.codebook_of else np.zeros(1, np.int32)

"""The orthonormal Walsh-Hadamard transform, which is its own inverse."""

import triton
import triton.language as tl


@triton.constexpr_function
def _stages(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def hadamard(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Of each SIZE columns of float32 rows. A sum of two elements takes one shuffle at most."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    twice_if_late = 2.0 * tl.arange(0, 2)[None, :, None]
    for stage in tl.static_range(_stages(SIZE)):
        x = tl.reshape(x, (ROWS * WIDTH >> stage + 1, 2, 1 << stage))
        x = tl.sum(x, 1, keep_dims=True) - twice_if_late * x
    return tl.reshape(x, (ROWS, WIDTH)) * SIZE**-0.5

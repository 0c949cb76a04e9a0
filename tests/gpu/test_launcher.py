"""The launcher must never reuse a kernel where Triton would have chosen another."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend

from engine.kernels.gpu.launch import Alias, Launch
from engine.kernels.gpu.launcher import Launcher

pytestmark = pytest.mark.triton
EDGES = 0, 1, 2, 16, 17, -1, -16, 2**31 - 16, 2**31, -(2**31), -(2**31) - 16, 2**40
pointers = st.builds(
    Alias, st.sampled_from([4096, 4100]), st.sampled_from([torch.int32, torch.half])
)
leaves = st.sampled_from([*EDGES, None, True, 1.0]) | pointers
arguments = leaves | st.tuples(leaves) | st.tuples(leaves, leaves)


class Kernel:
    """It notes the variant that Triton's own rule gives to each compile, and what then starts."""

    arg_names = "first", "SIZE"

    def __init__(self):
        self.started = []

    def warmup(self, first, *, grid, SIZE):
        variant = variant_of(first, SIZE)
        return {(*grid, 1, 1): lambda *passed: self.started.append((variant, *passed))}


def variant_of(first, size):
    return native_specialize_impl(BaseBackend, first, False, True, True), size


def lowered(value):
    if isinstance(value, tuple):
        return tuple(map(lowered, value))
    return value.address if isinstance(value, Alias) else value


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(arguments, st.integers(1, 2)), min_size=30, max_size=30))
def test_each_launch_gets_its_own_variant_and_arguments(calls):
    kernel, launcher = Kernel(), Launcher()

    for first, size in calls:
        launcher.start(Launch(kernel, (3,), (first,), {"SIZE": size}))

    assert kernel.started == [(variant_of(*call), *lowered(call)) for call in calls]

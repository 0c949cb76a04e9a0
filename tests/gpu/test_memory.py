import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import EngineError
from engine.kernels.cpu import CpuOps
from engine.kernels.gpu import GpuOps
from engine.kernels.gpu.memory import Arena
from engine.kernels.gpu.pinned import PinnedMemory
from engine.kernels.gpu.staging import StagingRing
from engine.kernels.gpu.stream import Stream
from tests.gpu.backend import HAS_CUDA
from tests.gpu.wddm import WddmDouble

pytestmark = pytest.mark.triton
MIB = 1 << 20


def test_the_arena_allocates_once_and_wastes_nothing():
    driver = WddmDouble()
    arena = Arena(driver, 32 * MIB)

    arrays = [arena.allocate((3 * MIB + 256,), "uint8") for _ in range(10)]

    assert [len(piece) for piece in driver.allocations] == [32 * MIB]
    assert set(np.diff([array.data_ptr() for array in arrays])) == {3 * MIB + 256}


def test_the_arena_never_takes_more_than_is_free():
    driver = WddmDouble(vram=30 * MIB)
    arena = Arena(driver, 20 * MIB)

    with pytest.raises(EngineError, match=r"26 MiB more are needed, and 10 MiB are free.*vram-gib"):
        arena.allocate((25 * MIB,), "uint8")

    assert len(driver.allocations) == 1


@pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU")
def test_the_real_driver_explains_a_lack_of_vram():
    with pytest.raises(EngineError, match="out of memory"):
        GpuOps(0, CpuOps(1), 8).driver.allocate(1 << 42)


def test_a_missing_gpu_is_named():
    with pytest.raises(EngineError, match="no GPU cuda:99"):
        GpuOps(99, CpuOps(1), 8)


def test_pinning_stops_at_the_budget_without_a_failed_attempt():
    driver = WddmDouble(pinning_cap=3 * MIB)
    pinned = PinnedMemory(driver, 3 * MIB)
    pinned.zeros((2 * MIB,), "uint8", "one")

    with pytest.raises(EngineError, match="2 MiB of RAM for another would pass the limit of 3 MiB"):
        pinned.zeros((2 * MIB,), "uint8", "another")

    pinned.zeros((MIB,), "uint8", "a smaller one")
    assert driver.refusals == 0


def test_a_refusal_to_pin_is_explained():
    with pytest.raises(EngineError, match=r"refused to pin .* for loading weights"):
        GpuOps(0, CpuOps(1), 8, driver=WddmDouble(pinning_cap=MIB))


def test_only_contiguous_pinned_memory_has_an_alias():
    pinned = PinnedMemory(WddmDouble(), MIB)
    array = pinned.zeros((4, 8), "int32", "a test")

    whole, part = (pinned.alias(each, torch.int32).address for each in (array, array[1:]))

    assert whole != array.ctypes.data
    assert part - whole == 32
    for other in array[:, :2], array.copy():
        with pytest.raises(ValueError, match="pinned"):
            pinned.alias(other, torch.int32)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 300)), min_size=1, max_size=6))
def test_the_ring_delivers_parts_of_any_size(gaps_and_sizes):
    driver, rng = WddmDouble(), np.random.default_rng(0)
    ring, parts, end = StagingRing(Stream(driver), PinnedMemory(driver, MIB), CpuOps(1), 64), [], 0
    for gap, size in gaps_and_sizes:
        parts.append((end + gap, rng.integers(1, 256, size, np.uint8)))
        end += gap + size
    vram = driver.allocate(end + 64)

    assert ring.send([(vram.data_ptr() + offset, part) for offset, part in parts], None)()

    for offset, part in parts:
        np.testing.assert_array_equal(vram[offset : offset + len(part)], part)
    assert not vram[end:].any()

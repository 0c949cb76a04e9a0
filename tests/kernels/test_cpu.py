"""What only the CPU back end promises."""

import time
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import EngineError
from engine.formats import FORMATS, OWN_FORMATS
from engine.kernels import reference
from engine.kernels.cpu import CpuOps, best_instruction_set
from engine.kernels.ops import ExpertShare, ExpertWeights, Gating, Routing
from engine.native import native
from engine.weights import StoredTensor


def linear(ops, x, matrix, rows):
    matrix.forbid_rounding()  # test_rounding.py has the kernels that do
    out = np.full((len(x), rows), np.nan, np.float32)
    ops.run(lambda: ops.linear(x, [matrix], out))
    return out


@pytest.fixture(scope="module", params=native.instruction_sets())
def ops(request):
    return CpuOps(2, instruction_set=request.param)


def test_block_sizes_are_those_of_gguf():
    for name in FORMATS.keys() - OWN_FORMATS:
        format = FORMATS[name]
        sizes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        assert (format.block_weights, format.block_bytes) == sizes


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    rows=st.integers(1, 40),
    units=st.integers(1, 9),
    tokens=st.integers(1, 15),
    offset=st.integers(0, 3),
    seed=st.integers(0, 2**32),
)
def test_any_shape_at_any_offset_decodes_and_multiplies(
    ops, tmp_path_factory, format, rows, units, tokens, offset, seed
):
    rng = np.random.default_rng(seed)
    columns = units * max(32, format.block_weights)
    data = reference.random_blocks(format, (rows, columns), rng)
    path = tmp_path_factory.mktemp("weights") / "tensor"
    path.write_bytes(bytes(offset) + data.tobytes())
    stored = StoredTensor("tensor", path, offset, (rows, columns), format)
    weights = reference.decode(data, format)
    x = rng.standard_normal((tokens, columns), np.float32)

    np.testing.assert_allclose(ops.dequantise(stored), weights, rtol=1e-6, atol=1e-7)
    expected = reference.product(x, weights, format.quantised)
    np.testing.assert_allclose(linear(ops, x, ops.matrix(stored), rows), expected, atol=3e-5)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("fill", [0x77, 0x80, 0xFF])
@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if format.quantised])
def test_the_largest_levels_do_not_overflow(ops, tmp_path, name, fill, tokens):
    format = FORMATS[name]
    blocks = np.full((512 // format.block_weights, format.block_bytes), fill, np.uint8)
    reference.set_scales(blocks, format, np.full((len(blocks), 1), 0.01))
    (tmp_path / "w").write_bytes(blocks.tobytes())
    matrix = ops.matrix(StoredTensor("w", tmp_path / "w", 0, (1, 512), format))
    weights = reference.decode(blocks.reshape(1, -1), format)
    for sign in (1, -1):
        x = np.full((tokens, 512), sign, np.float32)
        np.testing.assert_allclose(linear(ops, x, matrix, 1), x @ weights.T, rtol=1e-5, atol=1e-4)


def test_zeros_stay_zero_and_a_nan_is_not_hidden(ops, tmp_path):
    stored, _ = reference.random_tensor(
        tmp_path, FORMATS["Q4_K"], (4, 256), np.random.default_rng(0)
    )
    x = np.zeros((2, 256), np.float32)
    x[1, 77] = np.nan
    out = linear(ops, x, ops.matrix(stored), 4)
    assert (out[0] == 0).all()
    assert np.isnan(out[1]).all()


@pytest.mark.parametrize("tokens", [1, 50])
def test_threads_pools_and_large_pages_change_no_bit(tmp_path, tokens):
    rng = np.random.default_rng(0)
    tensors = [
        reference.random_tensor(tmp_path, FORMATS["Q4_K"], (6, 768, 768), rng) for _ in "gud"
    ]
    weights = ExpertWeights(*(stored.unstack() for stored, _ in tensors))
    x = rng.standard_normal((tokens, 768), np.float32)
    routing = Routing(*reference.route(rng.standard_normal((tokens, 6)), 4, Gating(True)))

    def mix(ops):
        bank, out = ops.expert_bank(weights, 4, ExpertShare(range(6))), np.zeros_like(x)
        ops.run(lambda: ops.mix_experts(x, bank, routing, 1.0, out))
        return out

    alone = mix(CpuOps(1))
    assert alone.any()
    for pools in 1, 2, 3, 5:
        np.testing.assert_array_equal(mix(CpuOps(5, pools=pools, copy_to_large_pages=True)), alone)


def test_an_idle_back_end_uses_no_processor_time():
    ops, x = CpuOps(3), np.ones((64, 4096), np.float32)
    ops.run(lambda: ops.rms_norm(x, x[0].copy(), 0, x))
    deadline = time.monotonic() + 30
    while True:
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.002:
            break
        assert time.monotonic() < deadline


def test_a_recorded_step_reads_its_inputs_afresh():
    ops = CpuOps(1)
    x, rows, out = np.eye(4, dtype=np.float32), np.int32([0]), np.zeros((1, 4), np.float32)
    replay = ops.record(lambda: ops.take_rows(x, rows, out))
    rows[0] = 2
    replay()
    assert out.tolist() == [[0, 0, 1, 0]]
    rows[0] = 4
    with pytest.raises(ValueError, match="does not exist"):
        replay()


def test_wrong_shapes_are_errors_and_not_crashes(tmp_path):
    ops = CpuOps(1)
    stored, _ = reference.random_tensor(
        tmp_path, FORMATS["Q8_0"], (32, 32), np.random.default_rng(0)
    )
    x = np.zeros((1, 32), np.float32)
    with pytest.raises(ValueError, match="inputs must match"):
        linear(ops, np.zeros((1, 64), np.float32), ops.matrix(stored), 32)
    with pytest.raises(ValueError, match="outputs must match"):
        linear(ops, x, ops.matrix(stored), 31)
    bank = ops.expert_bank(ExpertWeights((stored,), (stored,), (stored,)), 1, ExpertShare(range(1)))
    routing = Routing(np.int32([[1]]), np.float32([[1]]))
    with pytest.raises(ValueError, match="no known expert"):
        ops.run(lambda: ops.mix_experts(x, bank, routing, 1.0, x))
    with pytest.raises(EngineError, match="has shrunk"):
        ops.matrix(replace(stored, offset=1))


def test_the_instruction_set_can_be_capped(monkeypatch):
    monkeypatch.setenv("WINDLASS_ISA", "plain")
    assert best_instruction_set() == "plain"
    monkeypatch.setenv("WINDLASS_ISA", "sse")
    with pytest.raises(EngineError, match="avx2"):
        best_instruction_set()

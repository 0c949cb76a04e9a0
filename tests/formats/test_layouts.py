"""FP8, packed INT4 and AMX tiles, one matrix at a time, and what is wrong with bad ones."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.formats import FORMATS
from engine.models import build_decoder
from tests.formats import layouts
from tests.formats.loading import HALF, NAME, loaded, matrix_of, random, tensors_of
from tests.tiny_models import tiny_model


def assert_windows_match(matrix, expected, **tolerance):
    matrix = pickle.loads(pickle.dumps(matrix))
    whole = loaded(matrix)
    np.testing.assert_allclose(whole, expected, **tolerance)
    unit = max(32, matrix.format.block_weights)

    def cuts(size):
        return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)

    @settings(derandomize=True, max_examples=8, deadline=None, database=None)
    @given(cuts(matrix.shape[0]), cuts(matrix.shape[1] // unit))
    def check(rows, blocks):
        columns = [block * unit for block in blocks]
        window = loaded(matrix.rows(*rows).columns(*columns))
        np.testing.assert_array_equal(window, whole[slice(*rows), slice(*columns)])

    check()


@pytest.mark.parametrize("block", [(128, 128), (1, 384), (576, 384), (64, 256)])
def test_fp8_is_exact_with_partial_blocks(tmp_path, block):
    stored, expected = layouts.fp8(random(576, 384), block)
    matrix = matrix_of(tmp_path, stored)
    assert matrix.format.name == "F8_128"
    assert_windows_match(matrix, expected, rtol=0)


def test_fp8_rows_that_end_inside_a_block_become_bfloat16(tmp_path):
    stored, expected = layouts.fp8(random(200, 320))
    matrix = matrix_of(tmp_path, stored)
    assert matrix.format.name == "BF16"
    assert_windows_match(matrix, layouts.widened(layouts.bfloat16(expected)), rtol=0)


def test_fp8_can_be_quantised_and_cut_inside_its_blocks(tmp_path):
    stored, expected = layouts.fp8(random(130, 384))
    matrix = matrix_of(tmp_path, stored).recoded(FORMATS["Q8_0"])
    assert_windows_match(matrix, expected, atol=abs(expected).max() / 220)


def test_fp8_with_one_scale_and_one_for_its_inputs(tmp_path):
    stored, expected = layouts.fp8(random(40, 128))
    scale = stored["_scale_inv"].reshape(())
    arrays = {NAME: stored[""], f"{NAME}_scale": scale, NAME[:-6] + "input_scale": scale}
    tensors = tensors_of(tmp_path, arrays)
    np.testing.assert_array_equal(loaded(tensors.take("attn_q.weight", 0, (40, 128))), expected)
    tensors.check_all_used()


def test_the_stated_block_counts_only_where_it_fits(tmp_path):
    config = '{"model_type": "llama", "quantization_config": {"weight_block_size": [96, 64]}}'
    stored, expected = layouts.fp8(random(192, 256), (96, 128))
    np.testing.assert_array_equal(loaded(matrix_of(tmp_path, stored, config=config)), expected)


@pytest.mark.parametrize(("group", "format"), [(32, "Q4_0"), (96, "Q4_0"), (128, "Q4_128")])
def test_int4_is_exact(tmp_path, group, format):
    stored, expected = layouts.int4(random(70, 384), group)
    matrix = matrix_of(tmp_path, stored)
    assert matrix.format.name == format
    assert_windows_match(matrix, expected, rtol=0)


def test_int4_scales_below_float16s_precision_round_to_its_least_step(tmp_path):
    stored, expected = layouts.int4(random(8, 64) * 1e-4)
    np.testing.assert_allclose(loaded(matrix_of(tmp_path, stored)), expected, rtol=0, atol=2**-22)


@pytest.mark.parametrize(
    ("bits", "parts", "width", "hidden"),
    [(4, 1, 256, 3712), (8, 2, 128, 3648), (4, 3, 384, 128), (8, 8, 512, 64), (4, 1, 3712, 128)],
)
def test_amx_tiles(tmp_path, bits, parts, width, hidden):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    names = {role: f"model.layers.0.mlp.experts.0.{role}_proj.weight" for role in shapes}
    weights = {names[role]: random(*shape) for role, shape in shapes.items()}
    arrays, expected = layouts.amx_experts(weights, bits, parts)
    experts = tensors_of(tmp_path, arrays).experts(0, 1, width, hidden)
    assert experts.gate[0].nbytes * 8 / (width * hidden) == {4: 4.125, 8: 8.5}[bits]
    assert_windows_match(experts.gate[0], expected[names["gate"]], **HALF)
    assert_windows_match(experts.down[0], expected[names["down"]], **HALF)


def spoiled(writer, changes):
    stored = writer(random(256, 256))[0]
    stored |= {end: change(stored.get(end)) for end, change in changes.items()}
    return {end: array for end, array in stored.items() if array is not None}


@pytest.mark.parametrize(
    ("writer", "changes", "message"),
    [
        (layouts.fp8, {"_scale_inv": lambda _: None}, "lacks .*q_proj.weight_scale_inv"),
        (layouts.fp8, {"_scale_inv": lambda _: np.ones((3, 2), "f4")}, "does not go with"),
        (layouts.fp8, {"_scale_inv": lambda _: np.ones((2, 8), "f4")}, "128 or more columns"),
        (layouts.fp8, {"_scale_inv": lambda _: np.ones((0, 2), "f4")}, "does not go with"),
        (layouts.fp8, {"_scale_inv": np.ravel}, "does not go with"),
        (layouts.fp8, {"_scale_inv": lambda scales: scales * np.inf}, "is damaged"),
        (layouts.fp8, {"": lambda codes: codes | 127}, "is damaged"),
        (layouts.int4, {"_scale": lambda _: None}, "lacks .*q_proj.weight_scale"),
        (layouts.int4, {"_scale": lambda scales: scales.repeat(2, 1)}, "32 or more"),
        (layouts.int4, {"_scale": lambda scales: scales[1:]}, "does not go with"),
        (layouts.int4, {"_scale": lambda _: np.full((256, 8), 7e4, "f4")}, "far too large"),
        (layouts.int4, {"_shape": lambda _: np.int64([256, 128])}, "does not hold 4-bit"),
        (layouts.int4, {"_zero_point": lambda _: np.ones((32, 8), "i4")}, "zero_point.*symmetric"),
        (layouts.int4, {"_g_idx": lambda _: np.ones(256, "i4")}, "weight_g_idx"),
    ],
)
def test_a_bad_matrix_is_named(tmp_path, writer, changes, message):
    with pytest.raises(EngineError, match=message) as raised:
        loaded(matrix_of(tmp_path, spoiled(writer, changes)))
    assert "q_proj" in str(raised.value)


SIZES = {"hidden_size": 128, "moe_intermediate_size": 256, "num_experts": 3}


def without(text):
    return lambda arrays: {name: array for name, array in arrays.items() if text not in name}


def in_row_order(arrays):
    return {
        name: array.reshape(-1, 16, 16, 4).swapaxes(1, 2).ravel() if "weight" in name else array
        for name, array in arrays.items()
    }


@pytest.mark.parametrize(
    ("sizes", "change", "message"),
    [
        ({}, without(".numa.1."), r"lack blk\.0\.ffn_gate_exps\.0\.numa\.1\.weight"),
        ({}, without("blk.1."), r"lack blk\.1\.ffn_gate_exps\.0\.numa\.0\.weight"),
        ({}, without("1.ffn_down_exps.2.numa.1.s"), r"lack blk\.1\.ffn_down_exps\.2\.numa\.1\.sc"),
        ({}, in_row_order, "not in the tile order of AMXINT4"),
        ({"num_experts": 4}, dict, r"no place, such as blk\.0\.ffn_down_exps\.3"),
        ({"num_hidden_layers": 3}, dict, r"no place, such as blk\.2\."),
        ({"hidden_size": 256}, dict, r"ffn_down_exps\.0\.numa\.0\.scale has F32 \[256\]"),
        ({"hidden_size": 384}, dict, "not tiles of 128 x 128"),
        ({"moe_intermediate_size": 768}, dict, "384 rows, which is no part of an expert's 256"),
    ],
)
def test_a_bad_expert_folder_is_named(tmp_path, sizes, change, message):
    base = tiny_model("qwen3_moe", **SIZES).write_safetensors(tmp_path / "base")
    arrays, _ = layouts.amx_experts(tiny_model("qwen3_moe", **SIZES | sizes).weights, 4, 2)
    layouts.save(tmp_path / "cpu-weights" / "model.safetensors", change(arrays))
    with pytest.raises(EngineError, match=message) as raised:
        build_decoder(open_checkpoint(str(base), experts=str(tmp_path / "cpu-weights")))
    assert "cpu-weights" in str(raised.value)

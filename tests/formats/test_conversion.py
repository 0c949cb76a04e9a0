"""Reading tensors into memory: as they are, quantised, or derived."""

import pickle
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from engine.errors import EngineError
from engine.formats import FORMATS, codebook
from engine.kernels import mapped_files, reference
from engine.kernels.mapped_files import MappedFiles
from engine.native import native
from tests.formats.layouts import bfloat16, widened
from tests.formats.loading import loaded, stored

F32 = FORMATS["F32"]
quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def encode(weights, name):
    out = np.empty((len(weights), FORMATS[name].size(weights.shape[1])), np.uint8)
    fits = native.recode("F32", codebook(F32), weights.view(np.uint8), weights.shape[1], name, out)
    return out if fits else None


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "BF16"])
@quick
@given(arrays(np.int16, (2, 64), elements=st.integers(-300, 300)), st.integers(-34, 8))
def test_quantising_gives_the_gguf_packages_bits(name, levels, exponent):
    # Small integers tie often, in size and in rounding.
    weights = np.ldexp(np.float32(levels), exponent)
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(encode(weights, name), expected.view(np.uint8))


@quick
@given(arrays(np.int16, (1, 256), elements=st.integers(-300, 300)), st.integers(-14, 6))
def test_q4_k_misses_no_weight_by_much(levels, exponent):
    weights = np.ldexp(np.float32(levels), exponent)
    result = reference.decode(encode(weights, "Q4_K"), FORMATS["Q4_K"])
    span = max(weights.max(), 0) - min(weights.min(), 0)
    assert abs(result - weights).max() <= span / 12 + 1e-4


def test_q4_k_is_closer_than_plain_rounding_to_finer_scales():
    weights = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    q4_1 = gguf.quantize(weights, gguf.GGMLQuantizationType.Q4_1)
    plain, ours = (
        reference.relative_error(reference.decode(data, FORMATS[name]), weights)
        for data, name in ((q4_1, "Q4_1"), (encode(weights, "Q4_K"), "Q4_K"))
    )
    assert ours < 0.93 * plain


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e8, 3e38])
def test_what_no_scale_can_hold_is_refused(tmp_path, name, value):
    weights = np.ones((3, 256), np.float32)
    weights[2, 77] = value
    with pytest.raises(EngineError, match="tensor 'w' holds numbers that are infinite"):
        loaded(stored(tmp_path, weights).recoded(FORMATS[name]))


def test_a_quantised_stack_can_be_cut_every_way(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "PIECE_BYTES", 1)
    bits = bfloat16(np.random.default_rng(0).standard_normal((3, 300, 96)))
    tensor = stored(tmp_path, bits, "BF16").recoded(FORMATS["Q4_0"])
    kind = gguf.GGMLQuantizationType.Q4_0
    expected = gguf.dequantize(gguf.quantize(widened(bits), kind), kind)

    assert not tensor.in_place
    np.testing.assert_array_equal(loaded(tensor), expected)
    part = tensor.rows(1, 3).unstack()[1].rows(7, 290).columns(32, 96).columns(32, 64).rows(1, 200)
    np.testing.assert_array_equal(loaded(pickle.loads(pickle.dumps(part))), expected[2, 8:207, 64:])


@pytest.mark.parametrize("name", ["F32", "BF16", "Q8_0", "Q4_K", "IQ2_XXS", "F8_128"])
def test_keys_and_values_of_latent_attention(tmp_path, name, monkeypatch):
    monkeypatch.setattr(mapped_files, "PIECE_BYTES", 1)
    format, rng = FORMATS[name], np.random.default_rng(0)
    both, weights = reference.random_tensor(tmp_path, format, (3 * 160, 512), rng)
    heads = weights.reshape(3, 160, 512)
    keys, values = both.head_rows_transposed(3, 0, 64), both.head_rows(3, 64, 160)

    expected = heads[:, :64].transpose(0, 2, 1).reshape(-1, 64)
    tolerance = {"rtol": 1e-3, "atol": 1e-7} if format.block_weights > 1 else {"rtol": 0}
    np.testing.assert_allclose(loaded(keys), expected, **tolerance)
    np.testing.assert_array_equal(loaded(keys.rows(512, 1536)), loaded(keys)[512:])
    assert values.format == format
    part = values.rows(96, 288).columns(256, 512)
    np.testing.assert_array_equal(loaded(part), heads[1:, 64:, 256:].reshape(-1, 256))


def test_keys_come_from_the_weights_before_quantising(tmp_path):
    weights = np.random.default_rng(0).standard_normal((64, 32), np.float32)
    keys = stored(tmp_path, weights).recoded(FORMATS["Q4_0"]).head_rows_transposed(1, 0, 32)
    np.testing.assert_array_equal(loaded(keys), weights[:32].T)


def test_reading_holds_only_pieces_of_the_original(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_files, "PIECE_BYTES", 1)
    tensor = stored(tmp_path, np.ones((1 << 16, 64), np.float32))
    parts = [(each, np.empty(each.nbytes, np.uint8)) for each in (tensor, tensor.columns(0, 32))]
    quantised = tensor.recoded(FORMATS["Q8_0"])
    parts.append((quantised, np.empty(quantised.nbytes, np.uint8)))
    files, reports = MappedFiles(), []

    tracemalloc.start()
    try:
        files.read(parts, reports.append)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < tensor.nbytes / 8
    assert sum(reports) == sum(out.size for _, out in parts)
    assert all((out.view(np.float32) == 1).all() for _, out in parts[:2])


def test_a_file_that_shrinks_or_goes_is_named(tmp_path):
    tensor = stored(tmp_path, np.ones((4, 32), np.float32))
    tensor.path.write_bytes(bytes(511))
    with pytest.raises(EngineError, match="w has shrunk"):
        loaded(tensor)
    tensor.path.unlink()
    with pytest.raises(EngineError, match=r"Cannot read .*w: "):
        loaded(tensor)


def test_a_destination_of_another_size_is_refused(tmp_path):
    tensor = stored(tmp_path, np.ones((4, 32), np.float32))
    with pytest.raises(ValueError, match="512 contiguous bytes"):
        MappedFiles().read([(tensor, np.empty(511, np.uint8))])

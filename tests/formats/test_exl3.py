"""EXL3 checkpoints: their tensors, their refusals, and tiny models in them."""

import hashlib
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.formats import FORMATS
from engine.kernels import mapped_files
from engine.kernels.conversion import read_floats
from engine.kernels.cpu import CpuOps
from engine.kernels.reference import relative_error
from engine.layers.sharding import Share
from engine.models import build_decoder
from engine.placement.team import Team
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from tests.formats import exl3, layouts
from tests.models.test_ranks import PLAN, SLOTS, logits  # noqa: F401
from tests.tiny_models import tiny_model

# Of what exllamav3 1.4.1's own `reconstruct` kernel makes of `exl3.known_trellis`.
LEVELS = "d46b9474662f60d7e590e62ea5235d570a46a22e563581c114689ced78d03694"
CPU = CpuOps(2)


def test_the_reference_has_the_levels_of_exllamav3():
    digest = hashlib.sha256()
    for bits in range(1, 9):
        for codebook in exl3.CODEBOOKS:
            marker = {f".{codebook}": None} if codebook else {}
            digest.update(exl3.decoded_levels({".trellis": exl3.known_trellis(bits)} | marker))
    assert digest.hexdigest() == LEVELS


def multiplied(matrix, x):
    out, loaded = np.zeros((len(x), matrix.shape[0]), np.float32), CPU.matrix(matrix)
    CPU.run(lambda: CPU.linear(x, [loaded], out))
    return out


def span(size, unit):
    ends = st.sets(st.integers(0, size // unit), min_size=2, max_size=2)
    return ends.map(lambda pair: [unit * end for end in sorted(pair)])


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 8), st.sampled_from(exl3.CODEBOOKS), span(300, 1), span(288, 32))
def test_any_window_decodes_and_multiplies(tmp_path_factory, bits, codebook, rows, columns):
    rng = np.random.default_rng(0)
    whole, weights = exl3.random_matrix(
        tmp_path_factory.mktemp("w"), (300, 288), bits, codebook, rng
    )
    window, wanted = whole.rows(*rows).columns(*columns), weights[slice(*rows), slice(*columns)]
    # One that starts inside a block becomes bfloat16.
    tolerance = (4e-3 if columns[0] % 128 else 1e-5) * abs(weights).max()
    np.testing.assert_allclose(read_floats(window), wanted, atol=tolerance)
    identity = np.eye(window.shape[1], dtype=np.float32)
    np.testing.assert_allclose(
        multiplied(window, identity).T, wanted, atol=5e-3 * abs(weights).max()
    )


def test_small_pieces_and_drafts_change_no_bit(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    matrix, _ = exl3.random_matrix(tmp_path, (256, 384), 5, "mul1", rng)
    x = rng.standard_normal((6, 384), np.float32)
    together = multiplied(matrix, x)
    monkeypatch.setattr(mapped_files, "PIECE_BYTES", 1)
    np.testing.assert_array_equal(multiplied(matrix, x[4:5]), together[4:5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({".trellis": np.zeros((8, 8, 144), np.int16)}, "not an EXL3 trellis of 1 to 8 bits"),
        ({".trellis": np.zeros((8, 8, 40), np.int16)}, "not an EXL3 trellis"),
        ({".trellis": np.zeros((4, 8, 64), np.int16)}, "not an EXL3 trellis"),
        ({".trellis": np.zeros((8, 8, 64), np.float16)}, "not an EXL3 trellis"),
        ({".mul1": np.int32([0])}, "with one codebook"),
        ({".mcg": np.int32([7])}, "w.mcg .* names another codebook"),
        ({".svh": None}, "lacks its scales w.svh"),
        ({".suh": np.ones(64, np.float16)}, "w.suh .* does not hold 128 scales"),
        ({".suh": np.full(128, np.inf, np.float16)}, "damaged: tensor 'w.suh'"),
    ],
)
def test_faulty_tensors_are_named(tmp_path, change, message):
    stored = exl3.random_tensors(np.ones(128), 128, 4, "mcg", np.random.default_rng(0)) | change
    with pytest.raises(EngineError, match=message):
        CPU.matrix(exl3.matrix_of(tmp_path, {k: v for k, v in stored.items() if v is not None}))


@pytest.mark.parametrize(
    ("stem", "message"),
    [
        ("mlp.gate_proj", "up_proj.* is not in EXL3, but mlp.gate_proj is"),
        ("mlp.gate_proj.slice.0", "MLP in slices, which is not supported"),
    ],
)
def test_an_mlp_is_whole_and_all_in_exl3(tmp_path, stem, message):
    arrays = exl3.random_tensors(np.ones(128), 128, 4, "", np.random.default_rng(0))
    arrays = {stem + end: array for end, array in arrays.items()}
    arrays["mlp.up_proj.weight"] = np.ones((128, 128), np.float16)
    layouts.save(tmp_path / "model.safetensors", arrays, exl3.types_of(arrays))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(EngineError, match=message):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "bits", "codebook", "layers"),
    [
        ("deepseek_v3", 7, "mul1", 2),
        ("gemma4_text", 4, "mul1", None),
        ("gpt_oss", 2, "", 1),
        ("minimax_m2", 3, "mcg", 1),
        ("qwen3_next", 5, "mcg", None),
    ],
)
def test_logits_are_those_of_the_decoded_weights(tmp_path, family, bits, codebook, layers):
    # Every token takes both experts, so that rounding cannot change the routing.
    config = tiny_model(family).config
    sizes = {key: 2 for key in config if re.search("(num|local|routed|top_k)_experts", key)}
    sizes |= {key: 1 for key in ("n_group", "topk_group") if key in config}
    if family in ("gemma4_text", "qwen3_next"):
        sizes |= {"head_dim": 128, "global_head_dim": 128}
    model = tiny_model(family, **sizes, **{"num_hidden_layers": layers} if layers else {})

    def logits_of(folder):
        runner = ModelRunner(build_decoder(open_checkpoint(str(folder))), PLAN)
        return runner.step([Span(range(12), 0, [0], 12, SLOTS[0])]).copy()

    folder = replace(model, weights=exl3.renamed(model.weights)).write_safetensors(tmp_path / "a")
    assert (
        relative_error(logits_of(folder), logits_of(model.write_safetensors(tmp_path / "b"))) < 1e-5
    )

    meant = replace(model, weights=exl3.convert(folder, bits, codebook))

    expected = logits_of(meant.write_safetensors(tmp_path / "c"))
    assert relative_error(logits_of(folder), expected) < 0.02


@pytest.mark.parametrize(("size", "kept"), [(128, "EXL3_4_MUL1"), (64, "BF16")])
def test_rows_of_each_head_keep_the_format_if_they_are_whole_bands(tmp_path, size, kept):
    rng = np.random.default_rng(0)
    both, weights = exl3.random_matrix(tmp_path, (6 * size, 128), 4, "mul1", rng)
    gates = both.head_rows(3, size, 2 * size).rows(size, 3 * size)
    x = rng.standard_normal((2, 128), np.float32)
    expected = x @ weights.reshape(3, 2, size, 128)[1:, 1].reshape(-1, 128).T
    assert gates.format.name == kept
    assert relative_error(multiplied(gates, x), expected) < 5e-3


def test_experts_can_be_paged_from_disk(tmp_path):
    exl3.convert(tiny_model("qwen3_moe", num_hidden_layers=1).write_safetensors(tmp_path))
    decoder, spans = build_decoder(open_checkpoint(str(tmp_path))), [Span(range(6), 0, [0], 6)]
    paged, held = (ModelRunner(decoder, replace(PLAN, paged_share=each)) for each in (0.5, None))
    np.testing.assert_array_equal(paged.step(spans), held.step(spans))


def test_ranks_cut_inputs_between_blocks_and_agree(logits, tmp_path):  # noqa: F811
    sizes = {"head_dim": 64, "intermediate_size": 288, "num_hidden_layers": 1}
    exl3.convert(tiny_model("qwen3", **sizes).write_safetensors(tmp_path))
    checkpoint = replace(open_checkpoint(str(tmp_path)), quantize=FORMATS["Q8_0"])
    decoder, share = build_decoder(checkpoint), Share((1.0, 1.0), 1)
    block, head = decoder.blocks[0].shard(share), decoder.head.shard(share)
    cut = block.attention.output.weight, block.feed_forward.down, head.weight
    assert [each.corner for each in cut] == [(0, 128), (0, 256), (256, 0)]
    assert [each.format.name for each in cut] == ["EXL3_4_MUL1", "EXL3_4_MUL1", "EXL3_6_MUL1"]
    assert block.attention.key.weight.lead == 64

    result = logits(decoder, Team((PLAN,) * 2, (1.0, 1.0)))

    assert relative_error(result, logits(decoder, Team((PLAN,)))) < 1e-3

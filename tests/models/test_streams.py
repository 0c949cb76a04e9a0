"""What only the families with several streams have: n-gram tables, layouts and refusals."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.formats import FORMATS
from engine.hosts.orders import Kind, Order
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.layers.base import Lookup
from engine.layers.deferral import defer_experts
from engine.layers.ngrams import NgramHash
from engine.models import build_decoder
from engine.runtime.lookups import Lookups
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, tokens_before
from tests.models import oracle
from tests.tiny_models import END_ID, tiny_model
from tests.tiny_streams import GLM, QWEN

SPAN = Span([3, END_ID, 5, END_ID, END_ID, *range(20)], 0, [0], 25)


def build(path, **changes):
    return build_decoder(replace(open_checkpoint(str(path)), **changes))


def logits_of(decoder):
    return ModelRunner(decoder, oracle.PLAN).step([SPAN])


@cache
def reference_hash():
    """transformers' module, with a table whose rows hold their own numbers."""
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

    sizes = {"ngram_size": 4, "heads_per_ngram": 2, "ngram_vocab_size_base": 1000}
    config = oracle.transformers.Qwen4ExpTextConfig(eos_token_id=2, **sizes)
    module = Qwen4ExpTextNGramEmbedding(config, 6, 0).requires_grad_(False)
    module.ngram_embedding.weight[:, 0] = oracle.torch.arange(len(module.ngram_embedding.weight))
    constants = module.layer_multipliers.tolist(), module.head_offsets, module.head_vocab_sizes
    return module, NgramHash(*map(tuple, constants), boundary=2)


@settings(derandomize=True, max_examples=40)
@given(st.lists(st.sampled_from([0, 1, 2, 248_319]), min_size=4, max_size=20), st.data())
def test_rows_follow_from_the_tokens_however_steps_cut_them(tokens, data):
    module, hash = reference_hash()
    lookups, found = Lookups(CpuOps(1, step_tokens=20), 20), []
    lookups.add(Lookup("rows", 1, "float32", 4, lambda ids, _: found.append(hash.rows(ids))))
    cut = data.draw(st.integers(1, len(tokens) - 3))
    for start, stop in (0, cut), (cut, -2), (len(tokens) - 2, -1):
        span = Span(tokens[start:stop], start, [0], 0, before=tokens_before(tokens, start))
        lookups.describe(Order.decode(Order(Kind.STEP, spans=[span]).encode().view("u1"))[0].spans)
    lookups.advance(np.int32(tokens[-1:]))
    assert np.vstack(found).tolist() == module(oracle.torch.tensor([tokens]), None)[0].tolist()
    with pytest.raises(ValueError, match="tokens before"):
        lookups.describe([replace(span, before=())])


@pytest.mark.parametrize(("family", "gate"), [(QWEN, "silu"), (GLM, None)])
def test_what_transformers_saves_under_a_vision_model(tmp_path, family, gate):
    old = tiny_model(family, output_gate_type=gate).write_safetensors(tmp_path / "old")
    model, new = oracle.load_reference(old), tmp_path / "new"
    expected = oracle.run_reference(old, model)
    saved = tiny_model(family)
    saved.weights = {
        name.replace("model.", "model.language_model.", 1): values.numpy()
        for name, values in model.state_dict().items()
    } | {"model.visual.pos_embed.weight": np.ones((2, 32), np.float32)}
    text = json.loads(model.config.to_json_string())
    saved.config = {"model_type": family.removesuffix("_text"), "text_config": text}
    oracle.assert_matches(saved.write_safetensors(new), expected)


@pytest.mark.parametrize(("family", "maker"), [(QWEN, "qwen"), (GLM, "deepseek")])
def test_the_makers_names_for_a_sparse_layer(tmp_path, family, maker):
    model = tiny_model(family)
    expected = build(model.write_safetensors(tmp_path))
    kinds = model.config["layer_types"]
    model.config["layer_types"] = [kind.replace("full", f"{maker}_sparse") for kind in kinds]
    assert build(model.write_safetensors(tmp_path)) == expected


def test_an_fp8_table_has_one_scale(tmp_path):
    from safetensors.torch import save_file

    model, torch = tiny_model(QWEN), oracle.torch
    tensors = {name: torch.tensor(values) for name, values in model.weights.items()}
    for name in (name for name in model.weights if ".shard_" in name):
        tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
        model.weights[name] = tensors[name].float().numpy() / 64
    folder = model.write_safetensors(tmp_path / "fp8")
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(EngineError, match=r"lacks the tensor .*ngram_embedding\.weight_scale"):
        build(folder)
    scale = "model.layers.2.ple.ple_embedding.ngram_embedding.weight_scale"
    save_file(tensors | {scale: torch.tensor(1 / 64)}, folder / "model.safetensors")
    exact = build(model.write_safetensors(tmp_path / "exact"))
    np.testing.assert_array_equal(logits_of(build(folder)), logits_of(exact))


@pytest.mark.parametrize("family", [QWEN, GLM])
def test_rounding_at_load_spares_the_streams_and_the_table(tmp_path, family):
    folder = tiny_model(family, num_experts_per_tok=8).write_safetensors(tmp_path, "BF16")
    coarse = build(folder, quantize=FORMATS["Q4_0"]).blocks[-1]
    kept = [each for part in coarse.connections for each in part.dense_tensors()]
    assert {each.format.name for each in kept} <= {"BF16", "Q8_0"}
    assert family == GLM or all(part.in_place for part in coarse.ngrams.table)
    rounded, exact = logits_of(build(folder, quantize=FORMATS["Q8_0"])), logits_of(build(folder))
    assert np.median(list(map(reference.relative_error, rounded, exact))) < 0.12


def test_experts_cannot_be_deferred(tmp_path):
    with pytest.raises(EngineError, match="Leave out --deferred-experts"):
        defer_experts(build(tiny_model(QWEN).write_safetensors(tmp_path)), 1)


_UNBOUNDED = {"num_heads": 4, "head_dim": 32, "gate_lower_bound": None, "safe_gate": False}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (QWEN, {"hc_count": 3}, "hc_count = 3 is not supported"),
        (QWEN, {"output_gate_type": "tanh"}, "output_gate_type = 'tanh' is not supported"),
        (QWEN, {"ple_layer_ids": [4]}, "should lie among the 3 layers"),
        (QWEN, {"ngram_size": 9}, "the most is 8"),
        (QWEN, {"heads_per_ngram": 3}, "ngram_heads_offsets should be 6 whole numbers"),
        (QWEN, {"split_ngram_parts": 3}, "heads lie outside their 384 rows"),
        (QWEN, {"split_ngram_parts": 10**9}, r"lacks the tensor .*shard_4"),
        (QWEN, {"indexer_compress_ratio": 5}, "should be one size that divides 64"),
        (QWEN, {"num_hidden_layers": 2**31, "layer_types": None}, "lacks the tensor"),
        (GLM, {"num_hidden_layers": 2**31, "layer_types": None}, "lacks the tensor"),
        (GLM, {"qk_rope_head_dim": 16}, "qk_rope_head_dim = 16 is not supported"),
        (GLM, {"index_kpool_always_select_tail": False}, "select_tail = False is not supported"),
        (GLM, {"indexer_types": ["full", "shared", "full"]}, "begin with 'full'"),
        (GLM, {"linear_attn_config": _UNBOUNDED}, "with no gate_lower_bound is not supported"),
        (GLM, {"linear_attn_config": _UNBOUNDED | {"gate_lower_bound": -9}}, "from -5.0 up to 0"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, family, changes, message):
    model = tiny_model(family)
    model.config |= changes
    with pytest.raises(EngineError, match=message):
        build(model.write_safetensors(tmp_path))

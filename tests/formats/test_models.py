"""Tiny models in each format give the logits of transformers, on one rank and on several."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.formats import FORMATS
from engine.kernels.reference import relative_error
from engine.models import build_decoder
from engine.placement.team import Team
from tests.formats import layouts
from tests.formats.loading import loaded, run, stored
from tests.models.test_ranks import PLAN, logits  # noqa: F401
from tests.tiny_models import tiny_model

# Every token takes every expert, so that rounding cannot change the routing.
_SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_experts_per_tok": 3}
QWEN = _SIZES | {"num_experts": 3, "head_dim": 128, "num_key_value_heads": 4}
DEEPSEEK = _SIZES | {
    "n_routed_experts": 3,
    "n_group": 1,
    "topk_group": 1,
    "intermediate_size": 768,
    "moe_intermediate_size": 256,
    "q_lora_rank": 256,
    "kv_lora_rank": 256,
    "v_head_dim": 128,
}
FAMILIES = {
    "qwen3_moe": QWEN | {"moe_intermediate_size": 768, "num_hidden_layers": 1},
    "deepseek_v3": DEEPSEEK | {"moe_intermediate_size": 768},
    "kimi_k2": DEEPSEEK | {"moe_intermediate_size": 512},
}
# With int8 activations, and with floats.
TOLERANCE = {True: 0.06, False: 0.003}


def scaled(writer, wanted, model, folder):
    arrays, meant = layouts.rewrite(model, writer, wanted)
    layouts.save(model.write_safetensors(folder) / "model.safetensors", arrays)
    return open_checkpoint(str(folder)), meant


fp8 = partial(scaled, layouts.fp8, lambda name: "_proj" in name)
int4 = partial(scaled, layouts.int4, layouts.EXPERT.fullmatch)


def amx(bits, parts, model, folder, alone=False):
    arrays, weights = layouts.amx_experts(model.weights, bits, parts)
    for name, values in model.weights.items():
        if not layouts.EXPERT.fullmatch(name):
            arrays[name.replace("model.layers.", "blk.").removeprefix("model.")] = values
    model.write_safetensors(folder)
    shard = (folder if alone else folder / "experts") / "model-00001.safetensors"
    layouts.save(shard, arrays)
    if alone:
        (folder / "model.safetensors").unlink()
    return open_checkpoint(str(folder), experts=str(shard)), replace(model, weights=weights)


def quantised(format, source, model, folder):
    checkpoint, meant = source(model, folder)
    weights = dict(meant.weights)
    for name, values in meant.weights.items():
        if "_proj" in name or "lm_head" in name:
            weights[name] = round_trip(values, "Q8_0" if "lm_head" in name else format, folder)
        if "kv_b" in name:  # Keys stay floats.
            heads, plain = model.config["num_attention_heads"], model.config["qk_nope_head_dim"]
            keys = np.arange(len(values)) % (len(values) // heads) < plain
            weights[name][keys] = values[keys]
    return replace(checkpoint, quantize=FORMATS[format]), replace(meant, weights=weights)


def round_trip(values, format, folder):
    return loaded(stored(folder, values).recoded(FORMATS[format]))


def floats(model, folder):
    return open_checkpoint(str(model.write_safetensors(folder))), model


def gguf(model, folder):
    folder.mkdir()
    return open_checkpoint(str(model.write_gguf(folder / "model.gguf"))), model


CASES = {
    "qwen-fp8": ("qwen3_moe", fp8),
    "deepseek-fp8": ("deepseek_v3", fp8),
    "kimi-int4": ("kimi_k2", int4),
    "kimi-amxint4-in-one-folder": ("kimi_k2", partial(amx, 4, 4, alone=True)),
    "qwen-amxint4": ("qwen3_moe", partial(amx, 4, 2)),
    "deepseek-amxint8": ("deepseek_v3", partial(amx, 8, 1)),
    "deepseek-fp8-q4_k": ("deepseek_v3", partial(quantised, "Q4_K", fp8)),
    "kimi-q4_0": ("kimi_k2", partial(quantised, "Q4_0", floats)),
    "qwen-gguf-q8_0": ("qwen3_moe", partial(quantised, "Q8_0", gguf)),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(tmp_path, case):
    oracle = pytest.importorskip("tests.models.oracle")
    family, write = CASES[case]
    checkpoint, meant = write(tiny_model(family, **FAMILIES[family]), tmp_path / "model")
    tokens, expected = oracle.run_reference(meant.write_safetensors(tmp_path / "meant"))
    result = run(build_decoder(checkpoint), tokens)
    assert relative_error(result, expected) < TOLERANCE[not case.endswith("fp8")]


@pytest.mark.parametrize("case", ["deepseek-fp8", "deepseek-fp8-q4_k", "kimi-int4", "qwen-amxint4"])
def test_ranks_cut_between_blocks_and_agree(logits, tmp_path, case):  # noqa: F811
    family, write = CASES[case]
    checkpoint, _ = write(tiny_model(family, **FAMILIES[family]), tmp_path / "model")
    decoder = build_decoder(checkpoint)
    expected = logits(decoder, Team((PLAN,)))
    for ranks in (2, 4):
        result = logits(decoder, Team((PLAN,) * ranks, (1.0,) * ranks))
        assert relative_error(result, expected) < TOLERANCE[not case.endswith("fp8")] / 2


def test_quantize_spares_what_is_small_sensitive_quantised_or_unfit(tmp_path):
    model = tiny_model("qwen3_moe", hidden_size=256, tie_word_embeddings=True)
    tensors = model.gguf_tensors()
    tensors["blk.0.attn_k.weight"] = tensors["blk.0.attn_k.weight"], "Q8_0"
    checkpoint = open_checkpoint(str(model.write_gguf(tmp_path / "m.gguf", "F16", tensors=tensors)))
    decoder = build_decoder(replace(checkpoint, quantize=FORMATS["Q4_K"]))

    attention, mixture = decoder.blocks[0].attention, decoder.blocks[0].feed_forward
    changed = attention.query.weight, mixture.experts.up[7], decoder.head.weight
    assert [each.format.name for each in changed] == ["Q4_K", "Q4_K", "Q8_0"]
    spared = [attention.norm.weight, attention.key.weight, mixture.router, decoder.embedding]
    assert all(each.in_place for each in (*spared, mixture.experts.down[0]))

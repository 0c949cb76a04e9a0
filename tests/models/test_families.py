"""Every family, from both containers and on every device, against transformers."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.models import build_decoder
from engine.native import native
from engine.placement.team import Team
from engine.runtime.cache_limits import CacheLimits
from engine.runtime.cache_setup import prepare_cache
from engine.runtime.requests import Request, Sampled
from engine.runtime.scheduler import Scheduler
from tests import tiny_v4
from tests.models import oracle
from tests.models.oracle import PLACEMENTS, STEPS, assert_matches, load_reference, run_reference
from tests.peer_files import peer_converter_folder
from tests.runtime.harness import GREEDY
from tests.tiny_models import FAMILIES, VOCABULARY_SIZE, tiny_model, write_safetensors_file

_SHORT = {"factor": 4.0, "original_max_position_embeddings": 48}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SHORT}
_YARN = {"rope_type": "yarn", **_SHORT}
_TUNED = {"attention_factor": 1.3, "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}
CASES = {family: (family, {}) for family in FAMILIES} | {
    "biases": ("llama", {"attention_bias": True, "head_dim": 48, "tie_word_embeddings": True}),
    "granite-biases": ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
    "dense-layers": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "mlp_only_layers": [1], "decoder_sparse_step": 2},
    ),
    "v2-lite": ("deepseek_v2", {"q_lora_rank": None, "topk_method": "greedy", "n_group": 1}),
    "plain-v3": (
        "deepseek_v3",
        {"rope_scaling": None, "v_head_dim": 64, "first_k_dense_replace": 0},
    ),
    "dense-gemma": ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False}),
    "glm-air": ("glm4_moe", {"use_qk_norm": False}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_scaling": _LLAMA3}),
    "yarn": ("qwen3", {"rope_scaling": _YARN, "max_position_embeddings": 192}),
    "tuned-yarn": ("llama", {"rope_scaling": _YARN | _TUNED, "max_position_embeddings": 192}),
}
# GGUF has no place for these settings.
SAFETENSORS_CASES = {
    "unnormalised": ("qwen3_moe", {"norm_topk_prob": False}),
    "dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "mscale": (
        "llama",
        {
            "rope_scaling": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
            "max_position_embeddings": 192,
        },
    ),
    "v3-mscale": (
        "deepseek_v3",
        {
            "rope_scaling": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
            "max_position_embeddings": 192,
            "rope_interleave": False,
        },
    ),
    "window": ("mistral", {"sliding_window": sum(STEPS)}),
}


def make(case):
    family, settings = (CASES | SAFETENSORS_CASES)[case]
    return tiny_model(family, **settings)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return cache(
        lambda case: run_reference(make(case).write_safetensors(tmp_path_factory.mktemp(case)))
    )


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(
    ("case", "container"),
    [(case, "gguf") for case in CASES] + [(c, "safetensors") for c in CASES | SAFETENSORS_CASES],
)
def test_prefill_and_cached_decoding(tmp_path, expected, case, container, placement):
    path = getattr(make(case), f"write_{container}")(tmp_path / "tiny", shards=2)
    assert_matches(path, expected(case), placement)


@pytest.mark.parametrize("name", sorted({"amx", "avx512_bf16"} & {*native.instruction_sets()}))
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cpu_that_rounds_is_as_near_as_a_gpu(tmp_path, monkeypatch, expected, family, name):
    monkeypatch.setenv("WINDLASS_ISA", name)
    tokens, wanted = expected(family)
    runner = oracle.load_runner(make(family).write_safetensors(tmp_path), "cpu")
    logits = np.vstack(list(oracle.logits_by_step(runner, tokens)))
    oracle.assert_close(logits, wanted, oracle.GPU_TOLERANCE)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_an_edited_turn_and_a_batch(tmp_path, expected, family, placement):
    (tokens, logits), folder = expected(family), make(family).write_safetensors(tmp_path)
    decoder, runner = (
        build_decoder(open_checkpoint(str(folder))),
        oracle.load_runner(folder, placement),
    )
    cache = prepare_cache(decoder, Team((oracle.PLAN,)), CacheLimits(ram_gib=1))(runner)
    scheduler = Scheduler(runner, oracle.PLAN, cache)
    tolerance = oracle.TOLERANCE if placement == "cpu" else oracle.GPU_TOLERANCE

    def run(*prompts):
        """Return how many tokens of each were cached."""
        events = []
        for key, prompt in enumerate(prompts):
            scheduler.add(key, Request(tuple(prompt), GREEDY, 2, logprobs=VOCABULARY_SIZE))
        while scheduler.busy:
            events += scheduler.step()
        own = [[event for at, event in events if at == key] for key in range(len(prompts))]
        for prompt, each in zip(prompts, own, strict=True):
            if prompt == tokens[: len(prompt)]:
                first = next(event for event in each if isinstance(event, Sampled))
                row = np.array([first.logprob.alternatives[i] for i in range(VOCABULARY_SIZE)])
                wanted = logits[len(prompt) - 1]
                oracle.assert_close(row + np.logaddexp.reduce(wanted), wanted, tolerance)
        return [each[0].cached for each in own]

    run(tokens[:30], tokens[:12])
    run([*tokens[:50], *reversed(tokens[50:])])
    # Recurrent state resumes at a snapshot, a little before the end of an earlier prompt.
    least = (22, 22, 76) if decoder.state_bytes else (49, 39, 83)
    assert all(np.array(run(tokens, tokens[:40]) + run(tokens)) >= least)


def test_files_from_llama_cpps_converter(tmp_path, expected):
    cases = [*FAMILIES, "v2-lite"]
    for case in cases:
        model = make(case)
        if (
            "linear_key_head_dim" in model.config
        ):  # the converter insists on a layer that drafts tokens
            model.weights["mtp.layers.0.self_attn.q_norm.weight"] = np.ones(32, np.float32)
        if case == "deepseek_v4":
            model.weights = tiny_v4.as_published(model.weights)
        model.write_safetensors(tmp_path / case)
    script, folders = Path(__file__).with_name("peer_converter.py"), [tmp_path / c for c in cases]
    subprocess.run([sys.executable, script, peer_converter_folder(), *folders], check=True)
    for case in cases:
        tokens, logits = expected(case)
        if case == "deepseek_v4":  # whose experts of four bits round their inputs
            logits = np.vstack(
                [*oracle.logits_by_step(oracle.load_runner(tmp_path / case), tokens)]
            )
        assert_matches(tmp_path / f"{case}.gguf", (tokens, logits))


@pytest.mark.parametrize(
    "case",
    [
        "qwen3_5_moe_text",
        "granitemoe",
        "mixtral",
        "qwen3_moe",
        "llama3",
        "yarn",
        "deepseek_v3",
        "deepseek_v4",
    ],
)
@pytest.mark.parametrize("original_format", [True, False])
def test_what_transformers_saves(tmp_path, expected, case, original_format):
    model = load_reference(make(case).write_safetensors(tmp_path / "old"))
    model.save_pretrained(tmp_path / "new", save_original_format=original_format)
    assert "rope_parameters" in json.loads((tmp_path / "new" / "config.json").read_text())
    assert_matches(tmp_path / "new", expected(case))


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_where_config_json_is_silent(tmp_path, family):
    model = tiny_model(family, **({"head_dim": 128} if family == "qwen3" else {}))
    # Small embeddings let the norm's epsilon show.
    model.weights["model.embed_tokens.weight"] *= 0.01
    # Granite's default leaves attention scores unscaled, which would magnify KV's rounding.
    for name in (name for name in model.weights if "q_proj" in name):
        model.weights[name] *= 0.25
    silent = ("rope_theta", "rms_norm_eps", "hidden_act", "norm_topk_prob", "attention_multiplier")
    silent += ("scoring_func", "routed_scaling_factor", "topk_method")
    for key in silent + (("head_dim",) if family == "qwen3" else ()):
        model.config.pop(key, None)
    folder = model.write_safetensors(tmp_path)
    assert_matches(folder, run_reference(folder))


def test_fused_and_per_expert_gguf_layouts(tmp_path, expected):
    model = make("granite-biases")
    tensors = model.gguf_tensors()
    for kind in ("weight", "bias"):
        parts = [tensors.pop(f"blk.0.attn_{role}.{kind}") for role in "qkv"]
        tensors[f"blk.0.attn_qkv.{kind}"] = np.concatenate(parts)
    parts = [tensors.pop(f"blk.0.ffn_{role}_exps.weight") for role in ("gate", "up")]
    tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate(parts, axis=1)
    for role in ("gate", "up", "down"):
        for expert, values in enumerate(tensors.pop(f"blk.1.ffn_{role}_exps.weight")):
            tensors[f"blk.1.ffn_{role}.{expert}.weight"] = values
    assert_matches(
        model.write_gguf(tmp_path / "m.gguf", tensors=tensors), expected("granite-biases")
    )


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_half_precision_weights_at_odd_offsets(tmp_path, dtype, placement):
    model = tiny_model("qwen3_moe")
    reference = run_reference(model.write_safetensors(tmp_path / "aligned", dtype))
    folder = model.write_safetensors(tmp_path / "odd")
    # Early versions of safetensors did not pad the header.
    write_safetensors_file(folder / "model.safetensors", model.weights, dtype, misalign=1)
    assert_matches(folder, reference, placement)

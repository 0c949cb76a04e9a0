"""Each family's tensors."""

from collections.abc import Iterator

import numpy as np
from gguf import GGMLQuantizationType as Q

from benchmarks.generated.cases import LATENTS, Case, gemma_slides, ngram_head_rows, v4_groups
from benchmarks.generated.weights import (
    Tensor,
    floats,
    matrix,
    norm,
    rng,
    vocabulary_table,
    walk_embeddings,
)


def attention(case: Case, p: str) -> Iterator[Tensor]:
    d, h, t = case.hidden, case.heads, case.dense_type
    if case.arch == "granitemoe":
        yield matrix(p + "attn_q.weight", (h * 64, d), t, 1.5)
        yield matrix(p + "attn_k.weight", (8 * 64, d), t)
        yield matrix(p + "attn_v.weight", (8 * 64, d), Q.Q6_K if t == Q.Q4_K else t)
        # Strong enough that a fault in attention shows in the logits.
        yield matrix(p + "attn_output.weight", (d, h * 64), t, 0.4)
        return
    yield matrix(p + "attn_q.weight", (h * 128, d), t)
    yield matrix(p + "attn_k.weight", (4 * 128, d), t)
    yield matrix(p + "attn_v.weight", (4 * 128, d), Q.Q6_K)
    yield norm(p + "attn_q_norm", 128)
    yield norm(p + "attn_k_norm", 128)
    yield matrix(p + "attn_output.weight", (d, h * 128), t, 0.1)


def latent_attention(case: Case, p: str, layer: int) -> Iterator[Tensor]:
    d, h, t, sizes = case.hidden, case.heads, case.dense_type, LATENTS[case.arch]
    yield matrix(p + "attn_q_a.weight", (sizes.bottleneck, d), t)
    yield norm(p + "attn_q_a_norm", sizes.bottleneck)
    yield matrix(p + "attn_q_b.weight", (h * (sizes.plain + 64), sizes.bottleneck), t)
    yield matrix(p + "attn_kv_a_mqa.weight", (576, d), t)
    yield norm(p + "attn_kv_a_norm", 512)
    yield matrix(p + "attn_k_b.weight", (h, 512, sizes.plain), Q.Q8_0, 0.5)
    yield matrix(p + "attn_v_b.weight", (h, sizes.value, 512), Q.Q8_0)
    yield matrix(p + "attn_output.weight", (d, h * sizes.value), t, 0.1)
    if sizes.index_heads and (layer < sizes.selecting_layers or layer == case.layers):
        yield from indexer(case, p, sizes.index_heads, sizes.bottleneck)
        yield matrix(p + "indexer.attn_k.weight", (128, d), Q.Q8_0)
        yield norm(p + "indexer.k_norm", 128)
        yield floats(p + "indexer.k_norm.bias", rng.normal(0, 0.1, 128))


def indexer(case: Case, p: str, heads: int, inputs: int) -> Iterator[Tensor]:
    """All but its keys."""
    yield matrix(p + "indexer.attn_q_b.weight", (heads * 128, inputs), Q.Q8_0)
    yield floats(p + "indexer.proj.weight", rng.normal(0, case.hidden**-0.5, (heads, case.hidden)))


def hybrid_attention(case: Case, p: str, layer: int, heads: int = 32) -> Iterator[Tensor]:
    d, t = case.hidden, case.dense_type
    if layer % 4 == 3 or layer == case.layers:
        yield matrix(p + "attn_q.weight", (2 * case.heads * 256, d), t)
        yield matrix(p + "attn_k.weight", (2 * 256, d), t)
        yield matrix(p + "attn_v.weight", (2 * 256, d), Q.Q6_K)
        yield norm(p + "attn_q_norm", 256)
        yield norm(p + "attn_k_norm", 256)
        yield matrix(p + "attn_output.weight", (d, case.heads * 256), t, 0.2)
        return
    values = heads * 128
    yield matrix(p + "attn_qkv.weight", (4096 + values, d), t)
    yield matrix(p + "attn_gate.weight", (values, d), t)
    yield matrix(p + "ssm_beta.weight", (heads, d), t)
    yield matrix(p + "ssm_alpha.weight", (heads, d), t)
    yield floats(p + "ssm_conv1d.weight", rng.normal(0, 0.5, (4096 + values, 4)))
    yield floats(p + "ssm_a", -np.geomspace(1e-3, 2, heads))
    yield floats(p + "ssm_dt.bias", rng.normal(0, 1, heads))
    yield norm(p + "ssm_norm", 128)
    yield matrix(p + "ssm_out.weight", (d, values), t, 0.1)


def routed_and_shared(case: Case, p: str) -> Iterator[Tensor]:
    d, t, e, ff = case.hidden, case.dense_type, case.experts, case.expert_ff
    yield floats(p + "ffn_gate_inp.weight", rng.standard_normal((e, d)) / d**0.5)
    yield from mlp(p, "_exps", (e,), d, ff, case.gate_up_type, case.down_types[0], 0.4)
    yield from mlp(p, "_shexp", (), d, ff, t, t, 0.2)


def gated_streams(case: Case, name: str, injects: bool = True) -> Iterator[Tensor]:
    width = 4 * case.hidden
    yield norm(name + "_norm", width, 2.0)
    yield matrix(name + "_down.weight", (320, width), Q.Q8_0, 2.0)
    yield matrix(name + "_up.weight", (width, 320), Q.Q8_0)
    if injects:
        yield matrix(name + "_inject.weight", (4, width), Q.Q8_0)


def qwen4_block(case: Case, p: str, layer: int) -> Iterator[Tensor]:
    d, t = case.hidden, case.dense_type
    for name in "hc_attn", "hc_ffn":
        yield from gated_streams(case, p + name)
    yield from hybrid_attention(case, p, layer, heads=48)
    yield from routed_and_shared(case, p)
    yield floats(p + "ffn_gate_inp_shexp.weight", rng.standard_normal(d) / d**0.5)
    for role, rows in (("q", 4 * 128), ("k", 128)) if layer % 4 == 3 else ():
        yield matrix(f"{p}indexer.{role}_proj.weight", (rows, d), Q.BF16)
        yield norm(f"{p}indexer.{role}_norm", 128)
    if layer == 1:
        yield matrix("per_layer_token_embd.weight", (16 * ngram_head_rows(case), d // 16), Q.Q4_0)
        yield matrix(p + "ple_key.weight", (4 * d, d), t)
        yield matrix(p + "ple_value.weight", (d, d), t, 3.0)
        yield from (norm(f"{p}ple_norm_{role}", 4 * d) for role in ("key", "query", "conv"))
        yield floats(p + "ple_conv1d.weight", rng.normal(0, 0.1, (4 * d, 4)))


def hyper_connection(case: Case, name: str, logits: int = 24, scales: int = 3) -> Iterator[Tensor]:
    width = 4 * case.hidden
    yield floats(f"{name}_fn.weight", rng.standard_normal((logits, width)) / width**0.5)
    yield floats(f"{name}_base.weight", rng.normal(0, 0.3, logits))
    yield floats(f"{name}_scale.weight", np.full(scales, 0.5))


def v4_block(case: Case, p: str, layer: int) -> Iterator[Tensor]:
    d, t, h, group = case.hidden, case.dense_type, case.heads, v4_groups(case)[layer]
    for name in "hc_attn", "hc_ffn":
        yield from hyper_connection(case, p + name)
    shapes = {"q_a": (1024, d), "q_b": (h * 512, 1024), "kv": (512, d), "output_a": (8192, h * 64)}
    yield from (matrix(f"{p}attn_{role}.weight", shape, t) for role, shape in shapes.items())
    yield matrix(p + "attn_output_b.weight", (d, 8192), t, 0.4)
    for role, size in ("attn_q_a_norm", 1024), ("attn_kv_a_norm", 512), ("ffn_norm", d):
        yield norm(p + role, size)
    yield floats(p + "attn_sinks.weight", rng.normal(1, 1, h))
    owners = {0: {}, 128: {"attn": 512}, 4: {"attn": 512, "indexer": 128}}[group]
    for owner, size in owners.items():
        role, values = f"{p}{owner}_compressor", size * len(owners)
        yield from (matrix(f"{role}_{part}.weight", (values, d), Q.BF16) for part in ("kv", "gate"))
        yield floats(role + "_ape.weight", rng.standard_normal((group, values)))
        yield norm(role + "_norm", size)
    yield from indexer(case, p, 64, 1024) if group == 4 else ()
    yield from routed_and_shared(case, p)
    if layer:
        yield floats(p + "exp_probs_b.bias", rng.normal(0, 0.005, case.experts))
    else:
        table = rng.random((case.vocab, case.experts)).argsort()[:, : case.top_k].astype(np.int32)
        yield p + "ffn_gate_tid2eid.weight", table.shape, Q.I32, lambda: iter([table])


def glm5_next_block(case: Case, p: str, layer: int) -> Iterator[Tensor]:
    d, t, h = case.hidden, case.dense_type, case.heads
    for name in "hc_attn", "hc_ffn":
        yield from hyper_connection(case, p + name)
    yield norm(p + "ffn_norm", d)
    if layer:
        yield from routed_and_shared(case, p)
        yield floats(p + "exp_probs_b.bias", rng.normal(0, 0.005, case.experts))
    else:
        yield from mlp(p, "", (), d, 12288, t, t, 0.2)
    if layer % 4 < 3:
        for role in "qkv":
            yield matrix(f"{p}attn_{role}.weight", (h * 128, d), t)
            yield floats(f"{p}ssm_conv1d_{role}.weight", rng.normal(0, 0.5, (1, h * 128, 1, 4)))
        for role in "fg":
            yield matrix(f"{p}ssm_{role}_a.weight", (128, d), t)
            yield matrix(f"{p}ssm_{role}_b.weight", (h * 128, 128), t)
        yield matrix(p + "ssm_beta.weight", (h, d), t)
        yield floats(p + "ssm_a", -np.geomspace(0.5, 2, h))
        yield floats(p + "ssm_dt.bias", rng.normal(-4, 2, h * 128))
        yield norm(p + "ssm_norm", 128)
        yield matrix(p + "attn_output.weight", (d, h * 128), t, 0.2)
        return
    for role, shape in {
        "attn_q_a": (1536, d),
        "attn_q_b": (h * 256, 1536),
        "attn_kv_a_mqa": (512, d),
        "attn_k_b": (h, 512, 256),
        "attn_v_b": (h, 256, 512),
        "indexer.attn_k": (128, d),
    }.items():
        yield matrix(f"{p}{role}.weight", shape, t)
    yield matrix(p + "attn_output.weight", (d, h * 256), t, 0.2)
    for role, size in ("attn_q_a_norm", 1536), ("attn_kv_a_norm", 512), ("indexer.k_norm", 128):
        yield norm(p + role, size)
    yield floats(p + "indexer.k_norm.bias", rng.normal(0, 0.1, 128))
    yield from indexer(case, p, 32, 1536)
    yield floats(p + "indexer_compressor_gate.weight", rng.standard_normal((128, d)) / d**0.5)
    yield floats(p + "indexer_compressor_ape.weight", rng.standard_normal((16, 128)))


def mlp(
    p: str, suffix: str, lead: tuple[int, ...], d: int, ff: int, up: Q, down: Q, gain: float
) -> Iterator[Tensor]:
    yield matrix(f"{p}ffn_gate{suffix}.weight", (*lead, ff, d), up)
    yield matrix(f"{p}ffn_up{suffix}.weight", (*lead, ff, d), up)
    yield matrix(f"{p}ffn_down{suffix}.weight", (*lead, d, ff), down, gain)


def gpt_oss_block(case: Case, p: str, layer: int) -> Iterator[Tensor]:
    d, t, e, ff = case.hidden, case.dense_type, case.experts, case.expert_ff
    for role, rows in ("q", case.heads * 64), ("k", 512), ("v", 512):
        yield matrix(f"{p}attn_{role}.weight", (rows, d), t)
        yield floats(f"{p}attn_{role}.bias", rng.normal(0, 0.2, rows))
    yield matrix(p + "attn_output.weight", (d, case.heads * 64), t, 0.2)
    yield floats(p + "attn_sinks.weight", rng.normal(2, 1, case.heads))
    yield norm(p + "post_attention_norm", d)
    yield floats(p + "ffn_gate_inp.weight", rng.standard_normal((e, d)) / d**0.5)
    yield from mlp(p, "_exps", (e,), d, ff, case.gate_up_type, case.down_types[0], 0.25)
    sizes = {"attn_output": (d,), "ffn_gate_inp": (e,), "ffn_down_exps": (e, d)}
    for role, shape in (sizes | {"ffn_gate_exps": (e, ff), "ffn_up_exps": (e, ff)}).items():
        yield floats(f"{p}{role}.bias", rng.normal(0, 0.03, shape))


def attention_of_eight_keys(case: Case, p: str) -> Iterator[Tensor]:
    d, t, width = case.hidden, case.dense_type, case.heads * 128
    yield matrix(p + "attn_q.weight", (width, d), t)
    yield matrix(p + "attn_k.weight", (1024, d), t)
    yield matrix(p + "attn_v.weight", (1024, d), Q.Q6_K)
    yield matrix(p + "attn_output.weight", (d, width), t, 0.2)


def biased_mixture(case: Case, p: str, layer: int) -> Iterator[Tensor]:
    d, e, down = case.hidden, case.experts, case.down_types[layer % len(case.down_types)]
    yield floats(p + "ffn_gate_inp.weight", rng.standard_normal((e, d)) / d**0.5)
    yield floats(p + "exp_probs_b.bias", rng.normal(0, 0.005, e))
    yield from mlp(p, "_exps", (e,), d, case.expert_ff, case.gate_up_type, down, 0.4)


def glm4_block(case: Case, p: str, layer: int) -> Iterator[Tensor]:
    d, t = case.hidden, case.dense_type
    yield from attention_of_eight_keys(case, p)
    for role, rows in ("q", case.heads * 128), ("k", 1024), ("v", 1024):
        yield floats(f"{p}attn_{role}.bias", rng.normal(0, 0.2, rows))
    for role, size in ("attn_q_norm", 128), ("attn_k_norm", 128), ("post_attention_norm", d):
        yield norm(p + role, size)
    if layer:
        yield from biased_mixture(case, p, layer)
        yield from mlp(p, "_shexp", (), d, case.expert_ff, t, t, 0.2)
    else:
        yield from mlp(p, "", (), d, 12288, t, t, 0.2)


def minimax_block(case: Case, p: str, layer: int) -> Iterator[Tensor]:
    yield from attention_of_eight_keys(case, p)
    yield norm(p + "attn_q_norm", case.heads * 128)
    yield norm(p + "attn_k_norm", 1024)
    yield norm(p + "ffn_norm", case.hidden)
    yield from biased_mixture(case, p, layer)


def gemma_block(case: Case, p: str, layer: int) -> Iterator[Tensor]:
    d, t, e, ff = case.hidden, case.dense_type, case.experts, case.expert_ff
    slides, down = gemma_slides(case)[layer], case.down_types[layer % len(case.down_types)]
    size, kv = (256, 8) if slides else (512, 2)
    yield matrix(p + "attn_q.weight", (case.heads * size, d), t)
    yield matrix(p + "attn_k.weight", (kv * size, d), t)
    if slides:
        yield matrix(p + "attn_v.weight", (kv * size, d), Q.Q6_K)
    yield matrix(p + "attn_output.weight", (d, case.heads * size), t)
    yield norm(p + "attn_q_norm", size, 1.5 * size**-0.5)
    yield norm(p + "attn_k_norm", size)
    for role in "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2":
        yield norm(p + role, d)
    yield from (norm(p + role, d, 0.12) for role in ("post_attention_norm", "post_ffw_norm"))
    yield from mlp(p, "", (), d, 2112, t, down, 1.0)
    yield floats(p + "ffn_gate_inp.weight", rng.standard_normal((e, d)))
    yield floats(p + "ffn_gate_inp.scale", rng.uniform(0.9, 1.1, d))
    yield matrix(p + "ffn_gate_up_exps.weight", (e, 2 * ff, d), case.gate_up_type)
    yield matrix(p + "ffn_down_exps.weight", (e, d, ff), down)
    yield floats(p + "ffn_down_exps.scale", rng.uniform(0.9, 1.1, e))
    yield floats(p + "layer_output_scale.weight", np.full(1, 0.99))


# Families that write all of a block but its first norm.
OWN_BLOCKS = {
    "gpt-oss": gpt_oss_block,
    "glm4moe": glm4_block,
    "minimax-m2": minimax_block,
    "gemma4": gemma_block,
    "qwen4exp": qwen4_block,
    "deepseek4": v4_block,
    "glm5-next": glm5_next_block,
}


def tensors(case: Case) -> Iterator[Tensor]:
    d, t, deepseek = case.hidden, case.dense_type, LATENTS.get(case.arch)
    hybrid = case.arch == "qwen35moe"
    embeddings, own = walk_embeddings(d)
    gain = d**-0.5 if case.arch == "gemma4" else 1.0  # Gemma scales its embeddings up
    yield vocabulary_table("token_embd.weight", case, embeddings * gain, gain)
    yield vocabulary_table("output.weight", case, np.roll(own, 1, axis=0) / d**0.5, 0.3 / d**0.5)
    gated = case.arch == "qwen4exp"  # its streams' connections hold the norms
    yield from gated_streams(case, "output_hc", False) if gated else [norm("output_norm", d)]
    if case.arch == "deepseek4":
        yield from hyper_connection(case, "output_hc", 4, 1)
    if case.arch == "gemma4":
        yield floats("rope_freqs.weight", np.repeat([1, 1e30], [64, 192]))
    for layer in range(case.layers + case.head):
        p = f"blk.{layer}."
        if layer == case.layers:
            yield matrix(p + "nextn.eh_proj.weight", (d, 2 * d), Q.Q8_0)
            yield from (norm(f"{p}nextn.{n}", d) for n in ("enorm", "hnorm", "shared_head_norm"))
        if not gated:
            yield norm(p + "attn_norm", d)
        if case.arch in OWN_BLOCKS:
            yield from OWN_BLOCKS[case.arch](case, p, layer)
            continue
        if deepseek:
            yield from latent_attention(case, p, layer)
        else:
            yield from hybrid_attention(case, p, layer) if hybrid else attention(case, p)
        yield norm(p + ("post_attention_norm" if hybrid else "ffn_norm"), d)
        if deepseek and layer == 0:
            yield from mlp(p, "", (), d, deepseek.dense_ff, t, t, 0.2)
            continue
        yield floats(p + "ffn_gate_inp.weight", rng.standard_normal((case.experts, d)) / d**0.5)
        down = case.down_types[layer % len(case.down_types)]
        yield from mlp(p, "_exps", (case.experts,), d, case.expert_ff, case.gate_up_type, down, 0.4)
        if deepseek:
            yield floats(p + "exp_probs_b.bias", rng.normal(0, 0.005, case.experts))
        if hybrid:
            yield floats(p + "ffn_gate_inp_shexp.weight", rng.standard_normal(d) / d**0.5)
        if deepseek or hybrid:
            yield from mlp(p, "_shexp", (), d, case.expert_ff, t, t, 0.2)

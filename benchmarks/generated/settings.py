"""Each family's settings, under GGUF's keys."""

import gguf
import numpy as np

from benchmarks.generated.cases import LATENTS, Case, gemma_slides, ngram_head_rows, v4_groups
from benchmarks.generated.weights import WALK, rng


def add_gpt_oss_settings(w: gguf.GGUFWriter, case: Case) -> None:
    w.add_feed_forward_length(case.expert_ff)
    w.add_head_count_kv(8)
    w.add_key_length(64)
    w.add_value_length(64)
    w.add_sliding_window(128)
    w.add_rope_freq_base(150000)
    w.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    w.add_rope_scaling_factor(32)
    w.add_rope_scaling_orig_ctx_len(4096)


def add_half_rotated_heads(w: gguf.GGUFWriter, base: float) -> None:
    w.add_head_count_kv(8)
    w.add_key_length(128)
    w.add_value_length(128)
    w.add_rope_dimension_count(64)
    w.add_rope_freq_base(base)


def add_glm4_settings(w: gguf.GGUFWriter, case: Case) -> None:
    add_half_rotated_heads(w, 1e6)
    w.add_feed_forward_length(12288)
    add_deepseek_mixture(w)


def add_minimax_settings(w: gguf.GGUFWriter, case: Case) -> None:
    add_half_rotated_heads(w, 5e6)
    w.add_feed_forward_length(case.expert_ff)
    w.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def add_gemma_settings(w: gguf.GGUFWriter, case: Case) -> None:
    w.add_feed_forward_length(2112)
    w.add_head_count_kv([8 if slides else 2 for slides in gemma_slides(case)])
    w.add_sliding_window(1024)
    w.add_array("gemma4.attention.sliding_window_pattern", gemma_slides(case))
    w.add_uint32("gemma4.embedding_length_per_layer_input", 0)
    w.add_final_logit_softcapping(30.0)
    for ending, size, base in ("", 512, 1e6), ("_swa", 256, 1e4):
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            w.add_uint32(f"gemma4.{key}{ending}", size)
        w.add_float32(f"gemma4.rope.freq_base{ending}", base)


def add_counts(w: gguf.GGUFWriter, case: Case, counts: dict[str, int]) -> None:
    for key, count in counts.items():
        w.add_uint32(f"{case.arch}.{key}", count)


def add_hybrid_settings(w: gguf.GGUFWriter, case: Case, heads: int = 32) -> None:
    w.add_expert_shared_feed_forward_length(case.expert_ff)
    w.add_head_count_kv(2)
    w.add_key_length(256)
    w.add_value_length(256)
    w.add_rope_dimension_count(64)
    w.add_rope_dimension_sections([11, 11, 10, 0])
    w.add_rope_freq_base(1e7)
    w.add_ssm_conv_kernel(4)
    w.add_ssm_state_size(128)
    w.add_ssm_group_count(16)
    w.add_ssm_time_step_rank(heads)
    w.add_ssm_inner_size(128 * heads)
    w.add_uint32(f"{case.arch}.full_attention_interval", 4)


def add_qwen4_settings(w: gguf.GGUFWriter, case: Case) -> None:
    add_hybrid_settings(w, case, heads=48)
    counts = {
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": 320,
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": 8,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": WALK + 1,
        "embedding_length_per_layer_input": case.hidden // 16,
    }
    add_counts(w, case, counts)
    ratios = [4 * (layer % 4 == 3) for layer in range(case.layers)]
    w.add_array("qwen4exp.attention.compress_ratios", ratios)
    w.add_array("qwen4exp.ple.layers", [1])
    rows, kinds = ngram_head_rows(case), (gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
    for key, values in {
        "layer_multipliers": 2 * rng.integers(1 << 43, size=3) + 1,
        "head_offsets": rows * np.arange(16),
        "head_vocab_sizes": rows - np.arange(16),
    }.items():
        w.add_key_value(f"qwen4exp.ple.{key}", values.tolist(), *kinds)


def add_glm5_next_settings(w: gguf.GGUFWriter, case: Case) -> None:
    counts = {
        "feed_forward_length": 12288,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "attention.q_lora_rank": 1536,
        "attention.kv_lora_rank": 512,
        "attention.indexer.head_count": 32,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "attention.indexer.kpool": 16,
        "rope.dimension_count": 0,
        "ssm.conv_kernel": 4,
        "kda.head_dim": 128,
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
    }
    add_counts(w, case, counts)
    w.add_head_count_kv([int(layer % 4 == 3) for layer in range(case.layers)])
    w.add_layer_norm_eps(1e-6)
    w.add_expert_weights_scale(2.5)
    w.add_expert_weights_norm(True)
    w.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    w.add_float32("glm5-next.kda.gate_lower_bound", -5.0)
    w.add_float32("glm5-next.hyper_connection.epsilon", 1e-6)
    for key in "swiglu_clamp_exp", "swiglu_clamp_shexp":
        w.add_array(f"glm5-next.{key}", [10.0] * case.layers)


def add_v4_settings(w: gguf.GGUFWriter, case: Case) -> None:
    counts = {
        "attention.head_count_kv": 1,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.q_lora_rank": 1024,
        "attention.sliding_window": 128,
        "attention.output_group_count": 8,
        "attention.output_lora_rank": 1024,
        "rope.dimension_count": 64,
        "expert_shared_count": 1,
        "expert_gating_func": 4,
        "hash_layer_count": 1,
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
    }
    add_counts(w, case, counts)
    add_indexer(w, case, 64)
    w.add_expert_weights_scale(1.5)
    w.add_expert_weights_norm(True)
    w.add_rope_freq_base(1e4)
    w.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    w.add_rope_scaling_factor(16)
    w.add_rope_scaling_orig_ctx_len(65536)
    w.add_float32("deepseek4.attention.compress_rope_freq_base", 160000)
    w.add_float32("deepseek4.hyper_connection.epsilon", 1e-6)
    w.add_array("deepseek4.attention.compress_ratios", v4_groups(case))
    w.add_array("deepseek4.swiglu_clamp_exp", [10.0] * case.layers)


OWN_SETTINGS = {
    "gpt-oss": add_gpt_oss_settings,
    "glm4moe": add_glm4_settings,
    "minimax-m2": add_minimax_settings,
    "gemma4": add_gemma_settings,
    "qwen4exp": add_qwen4_settings,
    "deepseek4": add_v4_settings,
    "glm5-next": add_glm5_next_settings,
}


def add_hyperparameters(w: gguf.GGUFWriter, case: Case) -> None:
    w.add_block_count(case.layers + case.head)
    if case.head:
        w.add_uint32(f"{case.arch}.nextn_predict_layers", 1)
    w.add_context_length(131072)
    w.add_embedding_length(case.hidden)
    w.add_vocab_size(case.vocab)
    w.add_head_count(case.heads)
    w.add_layer_norm_rms_eps(1e-6)
    w.add_expert_count(case.experts)
    w.add_expert_used_count(case.top_k)
    w.add_expert_feed_forward_length(case.expert_ff)
    if case.arch in OWN_SETTINGS:
        OWN_SETTINGS[case.arch](w, case)
        return
    if case.arch == "granitemoe":
        w.add_feed_forward_length(case.expert_ff)
        w.add_head_count_kv(8)
        w.add_rope_dimension_count(64)
        w.add_rope_freq_base(1.5e6)
        w.add_attention_scale(1 / 8)
        w.add_embedding_scale(1.0)
        w.add_residual_scale(0.9)
        w.add_logit_scale(0.5)
        return
    if case.arch == "qwen3moe":
        w.add_feed_forward_length(6144)
        w.add_head_count_kv(4)
        w.add_key_length(128)
        w.add_value_length(128)
        w.add_rope_freq_base(1e6)
        return
    if case.arch == "qwen35moe":
        add_hybrid_settings(w, case)
        return
    sizes = LATENTS[case.arch]
    if sizes.index_heads:
        add_indexer(w, case, sizes.index_heads)
        selecting = [layer < sizes.selecting_layers for layer in range(case.layers)]
        w.add_array(f"{case.arch}.attention.indexer.types", selecting)
    w.add_feed_forward_length(sizes.dense_ff)
    w.add_head_count_kv(1)
    w.add_key_length(576)
    w.add_value_length(512)
    w.add_key_length_mla(sizes.plain + 64)
    w.add_value_length_mla(sizes.value)
    w.add_q_lora_rank(sizes.bottleneck)
    w.add_kv_lora_rank(512)
    w.add_rope_dimension_count(64)
    w.add_rope_freq_base(1e4)
    add_deepseek_mixture(w)


def add_deepseek_mixture(w: gguf.GGUFWriter) -> None:
    w.add_leading_dense_block_count(1)
    w.add_expert_shared_count(1)
    w.add_expert_weights_scale(2.5)
    w.add_expert_weights_norm(True)
    w.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def add_indexer(w: gguf.GGUFWriter, case: Case, heads: int) -> None:
    w.add_indexer_head_count(heads)
    w.add_indexer_key_length(128)
    w.add_indexer_top_k(case.selected)

"""What checkpoints call the tensor of each role."""

# A role is GGUF's name. These are transformers' names for it, in all layouts that it has saved.
# {e} is an expert's number.
SAVED_AS = {
    "token_embd": ("model.embed_tokens",),
    "output_norm": ("model.norm",),
    "output": ("lm_head",),
    "nextn.enorm": ("enorm",),
    "nextn.hnorm": ("hnorm",),
    "nextn.eh_proj": ("eh_proj",),
    "nextn.e_proj": ("e_proj",),
    "nextn.h_proj": ("h_proj",),
    "nextn.shared_head_norm": ("shared_head.norm",),
    "attn_norm": ("input_layernorm",),
    "attn_q": ("self_attn.q_proj",),
    "attn_k": ("self_attn.k_proj",),
    "attn_v": ("self_attn.v_proj",),
    "attn_output": ("self_attn.o_proj",),
    "attn_q_norm": ("self_attn.q_norm",),
    "attn_k_norm": ("self_attn.k_norm",),
    "attn_q_a": ("self_attn.q_a_proj",),
    "attn_q_a_norm": ("self_attn.q_a_layernorm",),
    "attn_q_b": ("self_attn.q_b_proj",),
    "attn_kv_a_mqa": ("self_attn.kv_a_proj_with_mqa",),
    "attn_kv_a_norm": ("self_attn.kv_a_layernorm",),
    "attn_kv_b": ("self_attn.kv_b_proj",),
    "indexer.attn_q_b": ("self_attn.indexer.wq_b",),
    "indexer.attn_k": ("self_attn.indexer.wk",),
    "indexer.k_norm": ("self_attn.indexer.k_norm", "self_attn.indexer.k_layernorm"),
    "indexer.q_norm": ("self_attn.indexer.q_layernorm",),
    "indexer.qk_proj": ("self_attn.indexer.index_qk_proj",),
    "indexer_compressor_gate": ("self_attn.indexer.index_kpool_compress_gate",),
    "indexer_compressor_ape": ("self_attn.indexer.index_kpool_compress_ape",),
    "indexer.proj": ("self_attn.indexer.weights_proj",),
    "attn_gate": ("linear_attn.in_proj_z",),
    "ssm": ("linear_attn",),
    "ssm_in": ("linear_attn.in_proj_qkvz",),
    "ssm_qkv": ("linear_attn.in_proj_qkv",),
    "ssm_ba": ("linear_attn.in_proj_ba",),
    "ssm_beta": ("linear_attn.in_proj_b", "self_attn.b_proj"),
    "ssm_alpha": ("linear_attn.in_proj_a",),
    "ssm_conv1d": ("linear_attn.conv1d", "self_attn.conv1d"),
    "ssm_norm": ("linear_attn.norm", "self_attn.o_norm"),
    "ssm_out": ("linear_attn.out_proj",),
    "kda": ("self_attn", "self_attn.forget_gate"),
    **{f"ssm_conv1d_{part}": (f"self_attn.{part}_conv1d",) for part in "qkv"},
    **{f"ssm_g_{half}": (f"self_attn.g_{half}_proj",) for half in "ab"},
    **{
        f"ssm_f_{half}": (f"self_attn.f_{half}_proj", f"self_attn.forget_gate.f_{half}_proj")
        for half in "ab"
    },
    **{
        f"hc_{layer}_{part}": (f"hc_{layer}_{part}", f"{layer}_hc.{part}")
        for layer in ("attn", "ffn")
        for part in ("fn", "base", "scale")
    },
    **{
        f"{role}_{part}": (f"{owner}.{name}",)
        for role, owner in (
            ("hc_attn", "attn_hyper_connection"),
            ("hc_ffn", "mlp_hyper_connection"),
            ("output_hc", "model.hyper_connection_mixer"),
            ("nextn.hc_head", "hyper_connection_mixer"),
        )
        for part, name in (
            ("norm", "hc_norm"),
            ("down", "input_mix_weight_down"),
            ("up", "input_mix_weight_up"),
            ("inject", "block_inject_weight"),
        )
    },
    "ple_hash": ("ple.ple_embedding",),
    "ple_table": ("ple.ple_embedding.ngram_embedding",),
    "ple_table.{e}": ("ple.ple_embedding.ngram_embedding.shard_{e}",),
    "ple_key": ("ple.key_proj",),
    "ple_value": ("ple.value_proj",),
    "ple_conv1d": ("ple.conv1d",),
    **{f"ple_norm_{part}": (f"ple.norm_{part}",) for part in ("key", "query", "conv")},
    "ffn_norm": ("post_attention_layernorm",),
    "post_attention_norm": ("post_attention_layernorm",),
    **{
        f"{side}_ffw_norm{number}": (f"{side}_feedforward_layernorm{number}",)
        for side in ("pre", "post")
        for number in ("", "_1", "_2")
    },
    "ffn_gate": ("mlp.gate_proj",),
    "ffn_up": ("mlp.up_proj",),
    "ffn_down": ("mlp.down_proj",),
    "ffn_gate_shexp": ("mlp.shared_experts.gate_proj", "mlp.shared_expert.gate_proj"),
    "ffn_up_shexp": ("mlp.shared_experts.up_proj", "mlp.shared_expert.up_proj"),
    "ffn_down_shexp": ("mlp.shared_experts.down_proj", "mlp.shared_expert.down_proj"),
    "ffn_gate_inp_shexp": ("mlp.shared_expert_gate",),
    # What holds a router's bias.
    "router": ("mlp.gate", "mlp", "block_sparse_moe", "block_sparse_moe.gate"),
    "ffn_gate_inp": (
        "mlp.gate",
        "block_sparse_moe.gate",
        "block_sparse_moe.router",
        "block_sparse_moe.router.layer",
        "mlp.router",
        "router.proj",
    ),
    **{
        f"ffn_{role}.{{e}}": (
            f"mlp.experts.{{e}}.{role}_proj",
            f"block_sparse_moe.experts.{{e}}.{numbered}",
            f"experts.{{e}}.{role}_proj",
        )
        for role, numbered in (("gate", "w1"), ("up", "w3"), ("down", "w2"))
    },
    "ffn_gate_up_exps": (
        "mlp.experts.gate_up_proj",
        "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.input_linear",
        "experts.gate_up_proj",
    ),
    "ffn_down_exps": (
        "mlp.experts.down_proj",
        "block_sparse_moe.experts.down_proj",
        "block_sparse_moe.output_linear",
        "experts.down_proj",
    ),
}
# Whole roles, whose tensors are not called by a stem and `.weight` or `.bias`.
SAVED_WHOLE = {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    **{
        f"ffn_{name}_exps.{kind}": f"mlp.experts.{name}_proj{ending}"
        for name in ("gate_up", "down")
        for kind, ending in (("bias", "_bias"), ("blocks", "_blocks"), ("transposed", ""))
    },
}

"""What tiny_models.py needs for the families whose residual has several streams."""

import re

import numpy as np

from tests import tiny_hybrids, tiny_sparse

QWEN, GLM = "qwen4_exp_text", "glm5_next_text"
_QWEN = (
    tiny_hybrids.SETTINGS
    | tiny_hybrids.EXPERTS
    | {
        "output_gate_type": "sigmoid",
        "hc_count": 4,
        "hc_lowrank": 32,
        "ple_layer_ids": [3],
        "ple_embed_dim": 128,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 4,
        "indexer_n_heads": 12,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 40,
        "indexer_compress_ratio": 4,
    }
)
_DELTA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
_GLM = tiny_sparse.INDEXER | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "index_topk_freq": 4,  # the last layer shares a selection
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "linear_attn_config": _DELTA,
    "mla_use_nope": True,
    "architectures": ["Glm5NextForConditionalGeneration"],  # the converter knows no other
    "qk_rope_head_dim": 0,
    "index_kpool": 4,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "swiglu_limit": 1.5,
    "n_group": 1,
    "topk_group": 1,
    "pad_token_id": None,
}
# The first primes from the base up, and odd numbers that no token id takes past 63 bits.
_HEAD_SIZES, _TABLE_ROWS = (101, 103, 107, 109), 512
_MULTIPLIERS = 23703573157769251, 20109073645365013, 8052911324071007


def families(latent):
    """As in tiny_models.py, from its settings for DeepSeek V3."""
    latent = {key: value for key, value in latent.items() if key != "rope_scaling"}
    return {QWEN: ("qwen4exp", "Qwen4Exp", _QWEN), GLM: ("glm5-next", "Glm5Next", latent | _GLM)}


def shapes(config, plain):
    """From those that the model would have with a plain residual."""
    family, width = config["model_type"], config["hidden_size"]
    if family not in (QWEN, GLM):
        return plain
    own, layers = dict(plain), range(config["num_hidden_layers"])
    block_shapes = _qwen_shapes if family == QWEN else _glm_shapes
    own |= {f"model.layers.{i}.{n}": shape for i in layers for n, shape in block_shapes(config, i)}
    if family == QWEN:
        own = {n: s for n, s in own.items() if not re.search(r"(t_layer|n_layer|model\.)norm", n)}
        mixer = _gated_shapes(config["hc_count"], width, config["hc_lowrank"])[:-1]
        own |= {f"model.hyper_connection_mixer.{name}": shape for name, shape in mixer}
    return own.items()


def _gated_shapes(streams, hidden, rank):
    width = streams * hidden
    return [
        ("hc_norm.weight", (width,)),
        ("input_mix_weight_down.weight", (rank, width)),
        ("input_mix_weight_up.weight", (width, rank)),
        ("block_inject_weight.weight", (streams, width)),
    ]


def _qwen_shapes(config, layer):
    hidden, streams, size = config["hidden_size"], config["hc_count"], config["indexer_head_dim"]
    for owner in "attn", "mlp":
        gated = _gated_shapes(streams, hidden, config["hc_lowrank"])
        yield from ((f"{owner}_hyper_connection.{name}", shape) for name, shape in gated)
    if not tiny_hybrids.is_recurrent(config, layer):
        rows = (config["indexer_n_heads"] + 1) * size
        yield "self_attn.indexer.index_qk_proj.weight", (rows, hidden)
        yield from ((f"self_attn.indexer.{role}_layernorm.weight", (size,)) for role in "qk")
    if layer + 1 in config["ple_layer_ids"]:
        embedded, width, parts = (
            config["ple_embed_dim"],
            streams * hidden,
            config["split_ngram_parts"],
        )
        shape = _TABLE_ROWS // parts, embedded // len(_HEAD_SIZES)
        for part in range(parts):
            yield f"ple.ple_embedding.ngram_embedding.shard_{part}.weight", shape
        yield "ple.key_proj.weight", (width, embedded)
        yield "ple.value_proj.weight", (hidden, embedded)
        yield from ((f"ple.norm_{role}.weight", (width,)) for role in ("key", "query", "conv"))
        yield "ple.conv1d.weight", (width, 1, config["ple_conv_kernel_size"])


def _glm_shapes(config, layer):
    hidden, streams = config["hidden_size"], config["hc_mult"]
    for owner in "attn", "ffn":
        yield f"hc_{owner}_fn", (streams * (2 + streams), streams * hidden)
        yield f"hc_{owner}_base", (streams * (2 + streams),)
        yield f"hc_{owner}_scale", (3,)
    if tiny_hybrids.is_recurrent(config, layer):
        heads, size, taps, _ = config["linear_attn_config"].values()
        width = heads * size
        own = {f"{role}_proj.weight": (width, hidden) for role in "qkv"}
        own |= {f"{role}_conv1d.weight": (width, 1, taps) for role in "qkv"}
        own |= {f"{role}_a_proj.weight": (size, hidden) for role in "fg"}
        own |= {f"{role}_b_proj.weight": (width, size) for role in "fg"}
        own |= {"b_proj.weight": (heads, hidden), "A_log": (heads,), "dt_bias": (width,)}
        own |= {"o_norm.weight": (size,), "o_proj.weight": (hidden, width)}
        yield from ((f"self_attn.{name}", shape) for name, shape in own.items())
    elif tiny_sparse.selects(config, layer):
        size, prefix = config["index_head_dim"], "self_attn.indexer.index_kpool_compress"
        yield f"{prefix}_ape", (config["index_kpool"], size)
        yield f"{prefix}_gate", (size, hidden)


def adjust(config, weights):
    for number in config.get("ple_layer_ids", ()):
        prefix = f"model.layers.{number - 1}.ple.ple_embedding."
        weights[f"{prefix}layer_multipliers"] = np.int64(_MULTIPLIERS)
        weights[f"{prefix}ngram_heads_vocab_sizes"] = np.int64(_HEAD_SIZES)
        weights[f"{prefix}ngram_heads_offsets"] = np.cumsum([0, *_HEAD_SIZES[:-1]], dtype=np.int64)
    for name in weights:
        if name.endswith("self_attn.dt_bias"):  # some columns keep much, and others little
            weights[name] = 10 * weights[name] - 3
        elif name.endswith("self_attn.A_log"):
            weights[name] = weights[name] / 6


def gguf_metadata(config):
    if config["model_type"] == QWEN:
        layers = range(config["num_hidden_layers"])
        ratio = config["indexer_compress_ratio"]
        return {
            "attention.compress_ratios": [
                0 if tiny_hybrids.is_recurrent(config, layer) else ratio for layer in layers
            ],
            "ple.layers": [number - 1 for number in config["ple_layer_ids"]],
            "ple.eos_token_id": config["eos_token_id"],
            "ple.layer_multipliers": list(_MULTIPLIERS),
            "ple.head_vocab_sizes": list(_HEAD_SIZES),
            "ple.head_offsets": np.cumsum([0, *_HEAD_SIZES[:-1]]).tolist(),
        }
    if config["model_type"] != GLM:
        return {}
    _, size, taps, least = config["linear_attn_config"].values()
    limits = [config["swiglu_limit"]] * config["num_hidden_layers"]
    return {
        "kda.head_dim": size,
        "kda.gate_lower_bound": least,
        "ssm.conv_kernel": taps,
        "swiglu_clamp_exp": limits,
        "swiglu_clamp_shexp": limits,
    }


def gguf_tensors(config, weights, name, values):
    """By their whole names. None for a tensor that other families have too."""
    if config["model_type"] not in (QWEN, GLM):
        return None
    layer, own = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*?)(?:\.weight)?", name).groups()
    if "ple_embedding" in own:
        parts = [each for key, each in weights.items() if ".shard_" in key]
        return {"per_layer_token_embd.weight": np.vstack(parts)}
    if own.endswith("index_qk_proj"):
        halves = np.split(values, [-config["indexer_head_dim"]])
        return {
            f"blk.{layer}.indexer.{r}_proj.weight": w for r, w in zip("qk", halves, strict=True)
        }
    if own == "self_attn.A_log":
        return {f"blk.{layer}.ssm_a": -np.exp(values)}
    if own == "self_attn.dt_bias":
        return {f"blk.{layer}.ssm_dt.bias": values}
    if own not in _GGUF_NAMES:
        return None
    if "conv1d" in own:
        values = values[:, 0] if own.startswith("ple") else values[None]
    return {(f"blk.{layer}." if layer else "") + f"{_GGUF_NAMES[own]}.weight": values}


GGUF_KEYS = {
    "hc_count": "hyper_connection.count",
    "hc_mult": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "hc_eps": "hyper_connection.epsilon",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "index_kpool": "attention.indexer.kpool",
}
_GGUF_NAMES = {
    **{
        f"{owner}.{name}": f"{role}_{part}"
        for owner, role in {
            "attn_hyper_connection": "hc_attn",
            "mlp_hyper_connection": "hc_ffn",
            "hyper_connection_mixer": "output_hc",
        }.items()
        for name, part in {
            "hc_norm": "norm",
            "input_mix_weight_down": "down",
            "input_mix_weight_up": "up",
            "block_inject_weight": "inject",
        }.items()
    },
    **{f"ple.{role}_proj": f"ple_{role}" for role in ("key", "value")},
    **{f"ple.{role}": f"ple_{role}" for role in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"self_attn.indexer.{role}_layernorm": f"indexer.{role}_norm" for role in "qk"},
    **{(n := f"hc_{a}_{b}"): n for a in ("attn", "ffn") for b in ("fn", "base", "scale")},
    **{f"self_attn.{role}_conv1d": f"ssm_conv1d_{role}" for role in "qkv"},
    **{f"self_attn.{role}_proj": f"ssm_{role}" for role in ("f_a", "f_b", "g_a", "g_b")},
    "self_attn.b_proj": "ssm_beta",
    "self_attn.o_norm": "ssm_norm",
    "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape",
    "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate",
}

"""A tiny DeepSeek V4, whose tensors have names like no other family's."""

import re

import gguf
import numpy as np

from tests import tiny_sparse

# Every kind of layer, with groups and a window that are small beside the tests' contexts.
SETTINGS = tiny_sparse.INDEXER | {
    "num_hidden_layers": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 11,
    "layer_types": [
        "sliding_attention",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
        "compressed_sparse_attention",
    ],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    "compress_ratios": [0, 4, 16, 4],
    "compress_rope_theta": 300.0,
    "rope_scaling": {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 32},
    "index_topk": 9,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_hash_layers": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "intermediate_size": 32,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.5,
}
_MXFP4 = gguf.GGMLQuantizationType.MXFP4
_GGUF_KEYS = {
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "compress_ratios": "attention.compress_ratios",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "sliding_window": "attention.sliding_window",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
    "num_hash_layers": "hash_layer_count",
}


def _compressor(name, role, size, group, hidden):
    values = size * (2 if group == 4 else 1)
    yield f"{name}.wkv.weight", f"{role}_compressor_kv", (values, hidden)
    yield f"{name}.wgate.weight", f"{role}_compressor_gate", (values, hidden)
    yield f"{name}.ape", f"{role}_compressor_ape", (group, values)
    yield f"{name}.norm.weight", f"{role}_compressor_norm", (size,)


def _connection(name, role, logits, width):
    yield f"{name}_fn", f"{role}_fn", (logits, width)
    yield f"{name}_base", f"{role}_base", (logits,)
    yield f"{name}_scale", f"{role}_scale", (1 if "head" in name else 3,)


def _block(config, layer):
    hidden, size, narrow = config["hidden_size"], config["head_dim"], config["q_lora_rank"]
    heads, groups, streams = config["num_attention_heads"], config["o_groups"], config["hc_mult"]
    for part in "attn", "ffn":
        yield f"{part}_norm.weight", f"{part}_norm", (hidden,)
        yield from _connection(
            f"hc_{part}", f"hc_{part}", streams * (2 + streams), streams * hidden
        )
    yield "attn.wq_a.weight", "attn_q_a", (narrow, hidden)
    yield "attn.q_norm.weight", "attn_q_a_norm", (narrow,)
    yield "attn.wq_b.weight", "attn_q_b", (heads * size, narrow)
    yield "attn.wkv.weight", "attn_kv", (size, hidden)
    yield "attn.kv_norm.weight", "attn_kv_a_norm", (size,)
    yield "attn.attn_sink", "attn_sinks", (heads,)
    narrowed = groups * config["o_lora_rank"]
    yield "attn.wo_a.weight", "attn_output_a", (narrowed, heads // groups * size)
    yield "attn.wo_b.weight", "attn_output_b", (hidden, narrowed)
    if group := config["compress_ratios"][layer]:
        yield from _compressor("attn.compressor", "attn", size, group, hidden)
    if group == 4:
        heads, size = config["index_n_heads"], config["index_head_dim"]
        yield from _compressor("attn.indexer.compressor", "indexer", size, group, hidden)
        yield "attn.indexer.wq_b.weight", "indexer.attn_q_b", (heads * size, narrow)
        yield "attn.indexer.weights_proj.weight", "indexer.proj", (heads, hidden)
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    yield "ffn.gate.weight", "ffn_gate_inp", (count, hidden)
    if layer < config["num_hash_layers"]:
        yield "ffn.gate.tid2eid", "ffn_gate_tid2eid", (config["vocab_size"], count)
    else:
        yield "ffn.gate.bias", "exp_probs_b", (count,)
    for name, role in ("w1", "gate"), ("w3", "up"), ("w2", "down"):
        shape = (hidden, width) if role == "down" else (width, hidden)
        yield f"ffn.shared_experts.{name}.weight", f"ffn_{role}_shexp", shape
        yield from (
            (f"ffn.experts.{e}.{name}.weight", f"ffn_{role}_exps", shape) for e in range(count)
        )


def _tensors(config):
    """Each one's name, its name in GGUF, and its shape."""
    hidden, streams = config["hidden_size"], config["hc_mult"]
    yield "model.embed_tokens.weight", "token_embd", (config["vocab_size"], hidden)
    yield "lm_head.weight", "output", (config["vocab_size"], hidden)
    yield "norm.weight", "output_norm", (hidden,)
    yield from _connection("hc_head", "output_hc", streams, streams * hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, role, shape in _block(config, layer):
            yield f"layers.{layer}.{name}", f"blk.{layer}.{role}", shape


def shapes(config):
    return [(name, shape) for name, _, shape in _tensors(config)]


def adjust(config, weights):
    """Tables name experts, and experts are numbers that four bits can hold."""
    for name, values in weights.items():
        if name.endswith("tid2eid"):
            weights[name] = values.argsort()[:, : config["num_experts_per_tok"]].astype(np.int64)
        elif ".ffn.experts." in name:
            weights[name] = gguf.dequantize(gguf.quantize(values, _MXFP4), _MXFP4)
        elif name.endswith(("ape", "attn_sink", "_base", "_scale")):
            values /= values.std() if values.size > 3 else 1


def as_published(weights):
    """With DeepSeek's names for the two ends, and its experts of four bits."""
    renamed = {"model.embed_tokens.weight": "embed.weight", "lm_head.weight": "head.weight"}
    published = {renamed.get(name, name): values for name, values in weights.items()}
    for name in (name for name in weights if ".ffn.experts." in name):
        blocks = gguf.quantize(weights[name], _MXFP4).reshape(len(weights[name]), -1, 17)
        codes = np.dstack([blocks[..., 1:] & 15, blocks[..., 1:] >> 4]).reshape(len(blocks), -1)
        published[name] = (codes[:, ::2] | codes[:, 1::2] << 4).view(np.int8)
        published[name.replace("weight", "scale")] = blocks[..., 0].copy()
    return published


def gguf_settings(config):
    limits = [config["swiglu_limit"]] * config["num_hidden_layers"]
    own = {"swiglu_clamp_exp": limits, "expert_gating_func": 4, "expert_weights_norm": True}
    return own | {key: config[name] for name, key in _GGUF_KEYS.items()}


def gguf_tensors(config, weights):
    stacks = {}
    for name, role, _ in _tensors(config):
        values = weights[name].astype(np.int32) if name.endswith("tid2eid") else weights[name]
        stacks.setdefault(role + (".bias" if name.endswith("bias") else ".weight"), []).append(
            values
        )
    return {
        name: np.stack(each) if re.search("_exps", name) else each[0]
        for name, each in stacks.items()
    }

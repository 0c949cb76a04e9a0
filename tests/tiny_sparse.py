"""What tiny models with an indexer have beyond DeepSeek V3."""

# Far fewer keys than the tests' contexts have. With few heads, many scores would tie at zero.
INDEXER = {"index_topk": 40, "index_n_heads": 16, "index_head_dim": 32}
GLM = INDEXER | {
    "index_topk_freq": 4,  # two layers select, and the next three share
    "v_head_dim": 64,
    "rope_scaling": None,
    "n_group": 1,
    "topk_group": 1,
}
GGUF_KEYS = {
    "index_topk": "attention.indexer.top_k",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
}
GGUF_NAMES = {
    f"self_attn.indexer.{name}": f"indexer.{role}"
    for name, role in {
        "wq_b": "attn_q_b",
        "wk": "attn_k",
        "k_norm": "k_norm",
        "weights_proj": "proj",
    }.items()
}


def selects(config, layer):
    return "index_topk" in config and (layer < 2 or config.get("index_topk_freq", 1) == 1)


def gguf_metadata(config):
    kinds = [selects(config, layer) for layer in range(config["num_hidden_layers"])]
    return {"attention.indexer.types": kinds} if "index_topk_freq" in config else {}


def indexer_shapes(config, layer):
    if not selects(config, layer):
        return {}
    heads, size, hidden = config["index_n_heads"], config["index_head_dim"], config["hidden_size"]
    shapes = {
        "wq_b.weight": (heads * size, config["q_lora_rank"]),
        "wk.weight": (size, hidden),
        "k_norm.weight": (size,),
        "k_norm.bias": (size,),
        "weights_proj.weight": (heads, hidden),
    }
    return {f"self_attn.indexer.{name}": shape for name, shape in shapes.items()}

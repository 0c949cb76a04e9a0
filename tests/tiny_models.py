"""Seeded, tiny random models of every family, written without torch or transformers.

    model = tiny_model("qwen3_moe")
    model.write_gguf(tmp_path / "tiny.gguf")
    model.write_safetensors(tmp_path / "tiny")

Both hold the same weights, a byte-level tokenizer and a ChatML template.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from tests import tiny_hybrids, tiny_sparse, tiny_streams, tiny_v4, tiny_windows
from tests.tiny_hybrids import is_centred, is_hybrid

_GRANITE = {
    "attention_multiplier": 0.11,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
# The published models' settings, at small sizes and with a short original context.
_LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
}
_STRETCH = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 32}
_V2 = _LATENT | {
    "n_shared_experts": 2,
    "scoring_func": "softmax",
    "topk_method": "group_limited_greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 4.0,
    "rope_scaling": _STRETCH | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
_V3 = _LATENT | {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rope_scaling": _STRETCH | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
_K2 = _V3 | {
    "n_routed_experts": 12,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "rope_scaling": _V3["rope_scaling"] | {"beta_fast": 1.0, "beta_slow": 1.0},
}
_GLM = {
    key: value for key, value in _V3.items() if not re.search("_rank|_dim|rope|topk_m", key)
} | {
    "num_key_value_heads": 2,
    "head_dim": 32,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_group": 1,
    "topk_group": 1,
}
_MINIMAX = _EXPERTS | {"head_dim": 32, "rotary_dim": 16, "scoring_func": "sigmoid"}
_HYBRID_MOE = tiny_hybrids.SETTINGS | tiny_hybrids.EXPERTS
# GGUF's architecture, transformers' class, and what the family adds to config.json.
_FAMILIES = {
    "deepseek_v2": ("deepseek2", "DeepseekV2", _V2),
    "deepseek_v3": ("deepseek2", "DeepseekV3", _V3),
    "deepseek_v32": ("deepseek32", "DeepseekV32", _V3 | tiny_sparse.INDEXER),
    "deepseek_v4": ("deepseek4", "DeepseekV4", tiny_v4.SETTINGS),
    "glm_moe_dsa": ("glm-dsa", "GlmMoeDsa", _V3 | tiny_sparse.GLM),
    "kimi_k2": ("deepseek2", "DeepseekV3", _K2),
    "glm4_moe": ("glm4moe", "Glm4Moe", _GLM),
    "minimax_m2": ("minimax-m2", "MiniMaxM2", _MINIMAX),
    "qwen3_next": ("qwen3next", "Qwen3Next", _HYBRID_MOE),
    "qwen3_5_text": ("qwen35", "Qwen3_5", tiny_hybrids.SETTINGS),
    "qwen3_5_moe_text": ("qwen35moe", "Qwen3_5Moe", _HYBRID_MOE),
    "granite": ("granite", "Granite", _GRANITE),
    "granitemoe": ("granitemoe", "GraniteMoe", _GRANITE | _EXPERTS),
    "llama": ("llama", "Llama", {}),
    "mistral": ("llama", "Mistral", {"sliding_window": None}),
    "mixtral": ("llama", "Mixtral", _EXPERTS),
    "qwen3": ("qwen3", "Qwen3", {"head_dim": 32}),
    "qwen3_moe": (
        "qwen3moe",
        "Qwen3Moe",
        {
            "head_dim": 32,
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
    ),
    **tiny_streams.families(_V3),
    **tiny_windows.FAMILIES,
}
FAMILIES = tuple(_FAMILIES)

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
MERGES = ["Ġ t", "h e", "i n", "e r", "Ġt he", "o n", "Ġ a", "s t", "a n", "u s", "us er", "Ġ Ġ"]
# Byte b is token b. The model has a few more rows than there are tokens, as real ones do.
TOKENS = [chr(b) if b in _PRINTABLE else chr(256 + _OTHERS.index(b)) for b in range(256)]
TOKENS += [merge.replace(" ", "") for merge in MERGES]
CONTROLS = ["<|begin|>", "<|im_start|>", "<|im_end|>"]
START_ID, END_ID = len(TOKENS), len(TOKENS) + 2
TOKENS += CONTROLS
VOCABULARY_SIZE = 275


@dataclass
class TinyModel:
    """Change `config`, `weights` or `template` before writing to make a faulty model."""

    config: dict
    weights: dict  # float32 arrays, named as in checkpoints on the hub
    template: str | None = TEMPLATE
    # GGUF's tensors for latent attention. Early converters wrote only kv_b.
    latent_layout: tuple = ("k_b", "v_b")

    def write_safetensors(self, folder, dtype="F32", shards=1):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        names, files = list(self.weights), {}
        for i in range(shards):
            file = f"model-{i + 1:05}-of-{shards:05}" if shards > 1 else "model"
            part = {name: self.weights[name] for name in names[i::shards]}
            write_safetensors_file(folder / f"{file}.safetensors", part, dtype)
            files |= dict.fromkeys(part, f"{file}.safetensors")
        tokenizer_config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": TOKENS[START_ID],
            "eos_token": TOKENS[END_ID],
            "add_bos_token": True,
            "chat_template": self.template,
        }
        documents = {
            "config.json": self.config,
            "tokenizer.json": _tokenizer_json(),
            "tokenizer_config.json": tokenizer_config,
        }
        if shards > 1:
            documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": files}
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document, indent=1), encoding="utf-8")
        return folder

    def write_gguf(self, path, dtype="F32", shards=1, metadata=None, tensors=None):
        """Return the first shard. `dtype` is F32, F16, BF16, Q8_0 or Q4_0.

        `metadata` adds to or replaces keys, and None removes one. `tensors` replaces them all.
        """
        tensors = self.gguf_tensors() if tensors is None else tensors
        settings = self.gguf_metadata() | (metadata or {})
        per_shard = -(-len(tensors) // shards) if shards > 1 else 0
        architecture = settings.pop("general.architecture")
        writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_shard)
        for key, value in settings.items():
            if value is not None:
                kind = gguf.GGUFValueType.get_type(value)
                is_count = type(value) is int and value >= 0
                item = gguf.GGUFValueType.UINT64 if key.endswith("multipliers") else None
                writer.add_key_value(
                    key, value, gguf.GGUFValueType.UINT32 if is_count else kind, item
                )
        for name, values in tensors.items():
            if getattr(values, "dtype", None) == np.int32:
                writer.add_tensor(name, values)
                continue
            if isinstance(values, tuple):  # an array and its own type
                values, kind = values
            else:
                kind = (
                    "F32" if values.ndim == 1 or re.search("gate_inp|conv1d|bias", name) else dtype
                )
            kind = gguf.GGMLQuantizationType[kind]
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(Path(path))[0]

    def gguf_metadata(self):
        config = self.config
        architecture = _FAMILIES[config["model_type"]][0]
        own = {key: config.get(name) for name, key in _GGUF_KEYS.items() if name in config}
        if "head_dim" in config:
            own["attention.value_length"] = config["head_dim"]
        if share := config.get("partial_rotary_factor"):
            own["rope.dimension_count"] = int(share * config["head_dim"])
        if architecture == "glm4moe":
            own["expert_weights_norm"] = config["norm_topk_prob"]
        rope = config.get("rope_scaling") or {}
        if rope.get("rope_type", rope.get("type")) in ("linear", "yarn"):
            own |= {
                f"rope.scaling.{key}": rope[n] for n, key in _GGUF_ROPE_KEYS.items() if n in rope
            }
        if "kv_lora_rank" in config:
            own |= self._latent_metadata() | tiny_sparse.gguf_metadata(config)
        own |= tiny_windows.gguf_settings(config)
        own |= tiny_streams.gguf_metadata(config)
        own |= tiny_v4.gguf_settings(config) if architecture == "deepseek4" else {}
        padding = range(len(TOKENS), config["vocab_size"])
        return {f"{architecture}.{key}": value for key, value in own.items()} | {
            "general.architecture": architecture,
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "gpt-2",
            "tokenizer.ggml.tokens": TOKENS + [f"[PAD{id}]" for id in padding],
            "tokenizer.ggml.token_type": [1] * START_ID + [3] * len(CONTROLS) + [5] * len(padding),
            "tokenizer.ggml.merges": MERGES,
            "tokenizer.ggml.bos_token_id": START_ID,
            "tokenizer.ggml.eos_token_id": END_ID,
            "tokenizer.ggml.add_bos_token": True,
            "tokenizer.chat_template": self.template,
        }

    def _latent_metadata(self):
        config = self.config
        latent, rotated = config["kv_lora_rank"], config["qk_rope_head_dim"]
        key, value = config["qk_nope_head_dim"] + rotated, config["v_head_dim"]
        own = {"attention.key_length": key, "attention.value_length": value}
        if "k_b" in self.latent_layout:
            own = {f"{name}_mla": size for name, size in own.items()} | {
                "attention.key_length": latent + rotated,
                "attention.value_length": latent,
                "attention.head_count_kv": 1,
            }
        if weight := (config.get("rope_scaling") or {}).get("mscale_all_dim"):
            own["rope.scaling.yarn_log_multiplier"] = weight / 10
        return own | {
            "expert_gating_func": 2 if config["scoring_func"] == "sigmoid" else 1,
            "expert_weights_norm": config["norm_topk_prob"] or None,
        }

    def _latent_tensors(self, both):
        heads = both.reshape(self.config["num_attention_heads"], -1, both.shape[1])
        keys, values = np.split(heads, [self.config["qk_nope_head_dim"]], axis=1)
        layouts = {"kv_b": both, "k_b": keys.transpose(0, 2, 1), "v_b": values}
        return {role: np.ascontiguousarray(layouts[role]) for role in self.latent_layout}

    def gguf_tensors(self):
        """The weights as llama.cpp's converter names and arranges them."""
        config = self.config
        if config["model_type"] == "deepseek_v4":
            return tiny_v4.gguf_tensors(config, self.weights)
        size = _head_size(config)
        reorders = _FAMILIES[config["model_type"]][0].startswith(("llama", "granite"))
        tensors, experts = {}, {}
        for name, values in self.weights.items():
            layer, stem, kind = re.fullmatch(
                r"(?:model\.layers\.(\d+)\.)?(.*?)\.?(\w+)", name
            ).groups()
            prefix = f"blk.{layer}." if layer else ""
            values = values + 1 if is_centred(config, name) else values
            if own := tiny_streams.gguf_tensors(config, self.weights, name, values):
                tensors |= own
            elif own := tiny_windows.gguf_tensors(config, name, values):
                tensors |= {prefix + role: part for role, part in own.items()}
            elif "linear_attn" in name:
                own = tiny_hybrids.delta_tensors(config, name.split("linear_attn.")[1], values)
                tensors |= {prefix + role: part for role, part in own.items()}
            elif match := re.search(r"experts\.\d+\.(\w+)", stem):
                role = {"w1": "gate", "w3": "up", "w2": "down"}.get(match[1], match[1][:-5])
                experts.setdefault(f"{prefix}ffn_{role}_exps.weight", []).append(values)
            elif stem.endswith("kv_b_proj"):
                for role, part in self._latent_tensors(values).items():
                    tensors[f"{prefix}attn_{role}.weight"] = part
            elif kind == "e_score_correction_bias":
                tensors[f"{prefix}exp_probs_b.bias"] = values
            elif stem.endswith("input_linear"):
                for role, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                    tensors[f"{prefix}ffn_{role}_exps.weight"] = np.ascontiguousarray(half)
            else:
                if stem.endswith(("q_proj", "k_proj")) and reorders:
                    halves = np.arange(len(values)).reshape(-1, 2, size // 2)
                    values = values[halves.transpose(0, 2, 1).ravel()]
                tensors[f"{prefix}{_GGUF_NAMES[stem]}.{kind}"] = values
        rope = config.get("rope_scaling") or {}
        if rope.get("rope_type") == "llama3":
            frequencies = config["rope_theta"] ** -(np.arange(0, size, 2) / size)
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
            bounds = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.interp(turns, bounds, (1 / rope["factor"], 1))
            tensors["rope_freqs.weight"] = (1 / kept).astype(np.float32)
        return tensors | {name: np.stack(values) for name, values in experts.items()}


def tiny_model(family="granitemoe", seed=0, *, talkative=False, **settings):
    """`settings` replace those of config.json.

    A `talkative` model's likely tokens are lower-case letters and spaces, so that greedy replies
    are printable and run to their token limit.
    """
    _, class_name, own = _FAMILIES[family]
    config = {
        "architectures": [f"{class_name}ForCausalLM"],
        "model_type": family,
        "vocab_size": VOCABULARY_SIZE,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "tie_word_embeddings": False,
        "bos_token_id": START_ID,
        "eos_token_id": END_ID,
    }
    config |= own | settings | ({"tie_word_embeddings": False} if talkative else {})
    tiny_windows.complete(config)
    rng = np.random.default_rng(seed)
    weights = {}
    is_v4 = family == "deepseek_v4"
    shapes = tiny_v4.shapes(config) if is_v4 else tiny_streams.shapes(config, _shapes(config))
    for name, shape in shapes:
        if "norm" in name and not name.endswith("bias"):
            values = rng.uniform(0.5, 1.5, shape) - is_centred(config, name)
        elif name.endswith("A_log"):  # from heads that forget nothing to those that keep little
            values = rng.permutation(np.linspace(-6, 1, *shape))
        elif name.endswith("correction_bias"):
            values = rng.normal(0, 0.1, shape)
        elif name.endswith("bias"):
            values = rng.normal(0, 0.3, shape)
        elif "kv_lora_rank" in config and name.endswith(("q_proj.weight", "q_b_proj.weight")):
            # YaRN doubles their scores, which would magnify the rounding of KV.
            values = rng.normal(0, 0.5 * shape[-1] ** -0.5, shape)
        else:
            values = rng.normal(0, (3 if "embed" in name else 1) * shape[-1] ** -0.5, shape)
        weights[name] = values.astype(np.float32)
    tiny_streams.adjust(config, weights)
    tiny_windows.adjust(config, weights)
    if is_v4:
        tiny_v4.adjust(config, weights)
    if talkative:
        letters = list(b" abcdefghijklmnopqrstuvwxyz")
        head = np.zeros_like(weights["lm_head.weight"])
        head[letters] = 12 * weights["lm_head.weight"][letters]
        weights["lm_head.weight"] = head
    return TinyModel(config, weights)


def write_safetensors_file(path, arrays, dtype="F32", misalign=0):
    header, chunks, offset = {"__metadata__": {"format": "pt"}}, [], 0
    for name, values in arrays.items():
        raw = {"int64": "I64", "int8": "I8", "uint8": "F8_E8M0"}.get(values.dtype.name)
        stored = values if raw else gguf.quantize(values, gguf.GGMLQuantizationType[dtype])
        chunks.append(stored.tobytes())
        extent = [offset, offset := offset + len(chunks[-1])]
        header[name] = {"dtype": raw or dtype, "shape": values.shape, "data_offsets": extent}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + misalign)
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + b"".join(chunks))


def _head_size(config):
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def _shapes(config):
    hidden = config["hidden_size"]
    attention = _latent_shapes if "kv_lora_rank" in config else _attention_shapes
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        if tiny_hybrids.is_recurrent(config, layer):
            shapes |= {f"linear_attn.{n}": shape for n, shape in tiny_hybrids.delta_shapes(config)}
        else:
            shapes |= {f"self_attn.{name}": shape for name, shape in attention(config)}
            shapes |= tiny_sparse.indexer_shapes(config, layer)
        if config["model_type"] in tiny_windows.FAMILIES:
            shapes = tiny_windows.block_shapes(config, layer, shapes)
        else:
            shapes |= {f"{n}.weight": shape for n, shape in _feed_forward_shapes(config, layer)}
        if "mlp.gate.weight" in shapes and config.get("scoring_func") == "sigmoid":
            shapes["mlp.gate.e_score_correction_bias"] = (config["n_routed_experts"],)
        if config["model_type"] == "minimax_m2":
            shapes["block_sparse_moe.e_score_correction_bias"] = (config["num_local_experts"],)
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in shapes.items())
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)


def _attention_shapes(config):
    hidden, size = config["hidden_size"], _head_size(config)
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    family, gated = config["model_type"], queries * (1 + is_hybrid(config))
    for role, outputs in {"q": gated, "k": keys, "v": keys, "o": hidden}.items():
        yield f"{role}_proj.weight", (outputs, queries if role == "o" else hidden)
        if config.get("attention_bias") and (role, family) != ("o", "glm4_moe"):
            yield f"{role}_proj.bias", (outputs,)
    if family == "minimax_m2":
        yield from {"q_norm.weight": (queries,), "k_norm.weight": (keys,)}.items()
    elif "qwen" in family or config.get("use_qk_norm"):
        yield from ((f"{role}_norm.weight", (size,)) for role in "qk")


def _latent_shapes(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    latent, value = config["kv_lora_rank"], config["v_head_dim"]
    if narrow := config["q_lora_rank"]:
        yield "q_a_proj.weight", (narrow, hidden)
        yield "q_a_layernorm.weight", (narrow,)
        yield "q_b_proj.weight", (heads * (plain + rotated), narrow)
    else:
        yield "q_proj.weight", (heads * (plain + rotated), hidden)
    yield "kv_a_proj_with_mqa.weight", (latent + rotated, hidden)
    yield "kv_a_layernorm.weight", (latent,)
    yield "kv_b_proj.weight", (heads * (plain + value), latent)
    yield "o_proj.weight", (hidden, heads * value)


def _feed_forward_shapes(config, layer):
    family, hidden, width = config["model_type"], config["hidden_size"], config["intermediate_size"]
    count = config.get("num_local_experts") or config.get("num_experts")
    count = count or config.get("n_routed_experts")

    def mlp(prefix, width, names=("gate_proj", "up_proj", "down_proj")):
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return [(f"{prefix}.{name}", shape) for name, shape in zip(names, shapes, strict=True)]

    dense = layer in config.get("mlp_only_layers", range(config.get("first_k_dense_replace", 0)))
    if not count or dense or (layer + 1) % config.get("decoder_sparse_step", 1):
        yield from mlp("mlp", width)
    elif family == "granitemoe":
        yield "block_sparse_moe.router.layer", (count, hidden)
        yield "block_sparse_moe.input_linear", (count, 2 * width, hidden)
        yield "block_sparse_moe.output_linear", (count, hidden, width)
    elif family in ("mixtral", "minimax_m2"):
        yield "block_sparse_moe.gate", (count, hidden)
        for expert in range(count):
            yield from mlp(f"block_sparse_moe.experts.{expert}", width, ("w1", "w3", "w2"))
    else:
        yield "mlp.gate", (count, hidden)
        for expert in range(count):
            yield from mlp(f"mlp.experts.{expert}", config["moe_intermediate_size"])
        if shared := config.get("n_shared_experts"):
            yield from mlp("mlp.shared_experts", shared * config["moe_intermediate_size"])
        if shared := config.get("shared_expert_intermediate_size"):
            yield from mlp("mlp.shared_expert", shared)
            yield "mlp.shared_expert_gate", (1, hidden)


def _tokenizer_json():
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": TOKENS.index(token), "content": token, "special": True, **flags}
            for token in CONTROLS
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {t: id for id, t in enumerate(TOKENS)}, "merges": MERGES},
    }


_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "rotary_dim": "rope.dimension_count",
    **tiny_hybrids.GGUF_KEYS,
    **tiny_streams.GGUF_KEYS,
    **tiny_windows.GGUF_KEYS,
    **tiny_sparse.GGUF_KEYS,
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_GGUF_ROPE_KEYS = {
    "rope_type": "type",
    "type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{role}_proj": f"attn_{role}" for role in "qkv"},
    **{f"self_attn.{role}_norm": f"attn_{role}_norm" for role in "qk"},
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{role}_proj": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{role}_proj": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    **tiny_sparse.GGUF_NAMES,
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}

"""Real models at their full size, as sparse files with only their headers."""

import json
import math
import os
import re

import gguf
import numpy as np

from tests import tiny_models, tiny_vision
from tests.formats import exl3
from tests.setups import converted_name, write_json

_COMMON = {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_experts_per_tok": 8,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def _config(family, heads, **own):
    config = tiny_models.tiny_model(family).config | _COMMON | own
    config["rope_scaling"] = config["rope_scaling"] | {
        "original_max_position_embeddings": 4096,
        "factor": config["max_position_embeddings"] / 4096,
    }
    return config | {"num_attention_heads": heads, "num_key_value_heads": heads}


R1 = _config(
    "deepseek_v3",
    heads=128,
    vocab_size=129280,
    n_routed_experts=256,
    first_k_dense_replace=3,
    n_group=8,
    topk_group=4,
    max_position_embeddings=163840,
)
KIMI = _config(
    "kimi_k2", heads=64, vocab_size=163840, n_routed_experts=384, max_position_embeddings=262144
)
_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "I16": 2, "I8": 1}
_QWEN3_32B = {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 262144,
}
_QWEN3_TOWER = tiny_vision.TOWER | {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "out_hidden_size": 5120,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}


def write_r1(folder, experts, shards):
    """In GGUF, with `experts` as the type of most experts. Return the shards."""
    model = tiny_models.TinyModel(R1, {}, latent_layout=("kv_b",))
    tensors = dict(_gguf_shapes())
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"DeepSeek-R1-UD-{experts}.gguf"
    writer = gguf.GGUFWriter(path, "deepseek2", split_max_tensors=-(-len(tensors) // shards))
    for key, value in model.gguf_metadata().items():
        if value is not None and key.startswith("deepseek2."):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape in tensors.items():
        kind = gguf.GGMLQuantizationType[_r1_type(name, shape, experts)]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(name, shape, np.float32, math.prod(shape) // weights * size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    sizes = [sum(each.nbytes for each in shard.values()) for shard in writer.tensors]
    writer.close()
    paths = writer.format_shard_names(path)
    for each, size in zip(paths, sizes, strict=True):
        os.truncate(each, gguf.GGUFWriter.ggml_pad(each.stat().st_size, 32) + size)
    return paths


def write_kimi(folder, config=KIMI):
    """As published: BF16 with INT4 experts, and a shard for each layer."""
    shards = [{} for _ in range(config["num_hidden_layers"] + 1)]
    for name, shape in tiny_models._shapes(config):
        shard = shards[int(name.split(".")[2]) if ".layers." in name else -1]
        if ".experts." in name:
            shard[f"{name}_packed"] = "I32", (shape[0], shape[1] // 8)
            shard[f"{name}_scale"] = "BF16", (shape[0], shape[1] // 32)
            shard[f"{name}_shape"] = "I32", (2,)
        else:
            shard[name] = "BF16", shape
    index = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):06}.safetensors"
        _write_sparse(folder / file, shard.items())
        index |= dict.fromkeys(shard, file)
    write_json(folder / "model.safetensors.index.json", {"weight_map": index})
    write_json(folder / "config.json", config)
    return sorted(folder.glob("*.safetensors"))


def write_kimi_converted(folder, parts, config=KIMI):
    """AMXINT4, in shards of 3,000 tensors whose names give no count."""
    experts, dense = [], []
    for name, shape in tiny_models._shapes(config):
        if ".experts." not in name:
            dense.append((converted_name(name), ("BF16", shape)))
            continue
        _, _, layer, _, _, expert, role, _ = name.split(".")
        levels = "I8", (math.prod(shape) // 2 // parts,)
        scales = "F32", (shape[0] if role == "down_proj" else shape[0] // parts,)
        for part in range(parts):
            stem = f"blk.{layer}.ffn_{role[:-5]}_exps.{expert}.numa.{part}"
            experts += (f"{stem}.weight", levels), (f"{stem}.scale", scales)
    tensors = experts + dense
    for number, start in enumerate(range(0, len(tensors), 3000), 1):
        _write_sparse(folder / f"model-{number:05}.safetensors", tensors[start : start + 3000])
    write_json(folder / "config.json", config)
    return sorted(folder.glob("*.safetensors"))


def write_qwen3_vl_exl3(folder, bits=4):
    """The 32B model, with exllamav3's usual head of 6 bits, and a tiny tokenizer."""
    text, tensors = tiny_models.tiny_model("qwen3").config | _QWEN3_32B, {}
    for name, shape in (*tiny_models._shapes(text), *tiny_vision.tower_shapes(_QWEN3_TOWER)):
        if exl3.is_quantised(name):
            stem, width = name.removesuffix(".weight"), 6 if "lm_head" in name else bits
            tensors[f"{stem}.trellis"] = "I16", (shape[1] // 16, shape[0] // 16, 16 * width)
            tensors |= {f"{stem}.suh": ("F16", shape[1:]), f"{stem}.svh": ("F16", shape[:1])}
        else:
            tensors[name] = "BF16", shape
    config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": _QWEN3_TOWER}
    tiny_models.TinyModel(config, {}).write_safetensors(folder)
    renamed = {
        re.sub(r"^model\.(?!visual)", "model.language_model.", n): t for n, t in tensors.items()
    }
    _write_sparse(folder / "model.safetensors", renamed.items())
    return folder


def _write_sparse(path, tensors):
    entries, kinds, end = [], {}, 0
    for name, kind in tensors:
        if kind not in kinds:
            text = f'"dtype":"{kind[0]}","shape":{json.dumps(kind[1])}'
            kinds[kind] = text, _BYTES[kind[0]] * math.prod(kind[1])
        text, size = kinds[kind]
        entries.append(f'"{name}":{{{text},"data_offsets":[{end},{(end := end + size)}]}}')
    header = f"{{{','.join(entries)}}}".encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + end)


def _gguf_shapes():
    for name, shape in tiny_models._shapes(R1 | {"n_routed_experts": 1}):
        layer, stem, kind = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)\.(\w+)", name).groups()
        prefix, count = f"blk.{layer}." if layer else "", R1["n_routed_experts"]
        if stem.startswith("mlp.experts."):
            yield f"{prefix}ffn_{stem.split('.')[-1][:-5]}_exps.weight", (count, *shape)
        elif kind == "e_score_correction_bias":
            yield f"{prefix}exp_probs_b.bias", (count,)
        elif stem == "self_attn.kv_b_proj":
            yield f"{prefix}attn_kv_b.weight", shape
        else:
            shape = (count, shape[1]) if stem == "mlp.gate" else shape
            yield f"{prefix}{tiny_models._GGUF_NAMES[stem]}.weight", shape


def _r1_type(name, shape, experts):
    if len(shape) == 1 or "gate_inp" in name:
        return "F32"
    if "_exps" in name:
        return "IQ2_XXS" if "down" in name and int(name.split(".")[1]) < 9 else experts
    return "Q6_K" if name.startswith("output") or "down" in name or "kv_" in name else "Q4_K"

"""A tiny Qwen3-VL, laid out as the published ones are, and images to show it."""

import base64
import io
import json

import numpy as np
from PIL import Image

from tests.tiny_models import TOKENS, tiny_model

SPELLINGS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
START, PAD, END = range(len(TOKENS), len(TOKENS) + 3)
TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_heads": 2,
    "patch_size": 4,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0, 1],
    "hidden_act": "gelu_pytorch_tanh",
}
PREPROCESSING = {
    "size": {"shortest_edge": 4 * 64, "longest_edge": 96 * 64},
    "patch_size": 4,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.3, 0.4],
}


def write_vision_model(folder, experts=False, dtype="F32", **settings):
    """With `experts`, every token takes all four, so that no routing is a near-tie."""
    rope = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    settings |= {"num_hidden_layers": 4, "rope_scaling": rope}
    if experts:
        settings |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
    model = tiny_model("qwen3_moe" if experts else "qwen3", **settings)
    family = "qwen3_vl_moe" if experts else "qwen3_vl"
    return _write(model, folder, family, f"Qwen3VL{'Moe' * experts}", TOWER, dtype)


def write_hybrid_vision_model(folder):
    """A Qwen3.5-MoE. Its tower gives only embeddings, and its experts are not transposed."""
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    model = tiny_model("qwen3_5_moe_text", rope_scaling=rope, num_experts=4, num_experts_per_tok=4)
    model.weights["mtp.layers.0.input_layernorm.weight"] = np.ones(64, np.float32)
    tower = TOWER | {"deepstack_visual_indexes": []}
    return _write(model, folder, "qwen3_5_moe", "Qwen3_5Moe", tower, "F32")


def _write(model, folder, family, class_name, tower, dtype):
    text = {key: value for key, value in model.config.items() if key != "architectures"}
    model.config = {
        "architectures": [f"{class_name}ForConditionalGeneration"],
        "model_type": family,
        "text_config": text | {"model_type": f"{family}_text"},
        "vision_config": tower,
        "image_token_id": PAD,
        "vision_start_token_id": START,
        "vision_end_token_id": END,
        "tie_word_embeddings": False,
    }
    model.weights = _language_weights(model.weights, "vl" in family) | _tower_weights(tower)
    model.write_safetensors(folder, dtype)
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    for id, spelling in enumerate(SPELLINGS, START):
        tokenizer["added_tokens"] += [
            tokenizer["added_tokens"][0] | {"id": id, "content": spelling}
        ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSING), encoding="utf-8")
    return folder


def _language_weights(weights, transposed):
    renamed = {name.replace("model.", "model.language_model."): v for name, v in weights.items()}
    stacks = {}
    for name in [name for name in renamed if ".experts." in name and transposed]:
        stem, _, role, _ = name.rsplit(".", 3)
        stacks.setdefault(stem, {}).setdefault(role, []).append(renamed.pop(name).T)
    for stem, roles in stacks.items():
        both = np.concatenate([roles["gate_proj"], roles["up_proj"]], axis=2)
        renamed[f"{stem}.gate_up_proj"] = np.ascontiguousarray(both)
        renamed[f"{stem}.down_proj"] = np.ascontiguousarray(roles["down_proj"])
    return renamed


def tower_shapes(tower):
    width, inner, patch = tower["hidden_size"], tower["intermediate_size"], tower["patch_size"]
    merged, layers = 4 * width, {"patch_embed.proj": (width, 3, 2, patch, patch)}
    for n in range(tower["depth"]):
        own = {"norm1": (width,), "norm2": (width,), "attn.qkv": (3 * width, width)}
        own |= {"attn.proj": (width, width)}
        own |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
        layers |= {f"blocks.{n}.{name}": shape for name, shape in own.items()}
    deep = (f"deepstack_merger_list.{n}" for n in range(len(tower["deepstack_visual_indexes"])))
    for stem in ("merger", *deep):
        layers[f"{stem}.norm"] = (width if stem == "merger" else merged,)
        layers[f"{stem}.linear_fc1"] = merged, merged
        layers[f"{stem}.linear_fc2"] = tower["out_hidden_size"], merged
    yield "model.visual.pos_embed.weight", (tower["num_position_embeddings"], width)
    for stem, shape in layers.items():
        yield f"model.visual.{stem}.weight", shape
        yield f"model.visual.{stem}.bias", shape[:1]


def _tower_weights(tower):
    rng, weights = np.random.default_rng(1), {}
    for name, shape in tower_shapes(tower):
        if name.endswith(("bias", "pos_embed.weight")):
            values = rng.normal(0, 0.2 if name.endswith("bias") else 1, shape)
        else:
            values = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
            values = values if len(shape) > 1 else 1 + values / 4
        weights[name] = values.astype(np.float32)
    return weights


def picture(width, height, seed=0):
    values = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(values)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def showing(*parts):
    """A user's message, of texts and images."""
    kinds = ("text" if isinstance(part, str) else "image" for part in parts)
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return {"role": "user", "content": content}

"""Command lines from other engines, each with a tiny model in the files that its user has.

    arguments = write_setup(3, tmp_path)

They come without the program's name, --host and --port. Setups 3 and 5 ask for four GPUs, so a
test adds `--devices cpu,cpu,cpu,cpu`.
"""

import base64
import json
import shlex
from dataclasses import replace
from pathlib import Path

from engine.text.tokenizer import spell_bytes
from tests.formats import layouts
from tests.tiny_models import CONTROLS, END_ID, MERGES, START_ID, TEMPLATE, TOKENS, tiny_model

# A leading @ stands for the folder.
LINES = {
    1: """--model_path @DeepSeek-R1 --gguf_path @DeepSeek-R1-UD-IQ1_S
        --optimize_config_path DeepSeek-V3-Chat.yaml --cpu_infer 28 --backend_type ktransformers""",
    2: """--model @Kimi-K2-Thinking-CPU-weight
        --trust-remote-code --mem-fraction-static 0.92 --chunked-prefill-size 4096
        --served-model-name kimi-k2 --enable-mixed-chunk --kt-method AMXINT4
        --kt-weight-path @Kimi-K2-Thinking-CPU-weight/model-00001.safetensors --kt-cpuinfer 64
        --kt-threadpool-count 4 --kt-num-gpu-experts 12 --kt-max-deferred-experts-per-token 2""",
    3: """--model @kimik2think/
        --kt-amx-weight-path @kimik2thinkcpu/ --kt-cpuinfer 20 --kt-threadpool-count 2
        --kt-num-gpu-experts 4 --kt-amx-method AMXINT4 --attention-backend flashinfer
        --trust-remote-code --mem-fraction-static 0.98 --chunked-prefill-size 4096
        --max-running-requests 1 --max-total-tokens 32768 --enable-mixed-chunk
        --tensor-parallel-size 4 --enable-p2p-check --disable-shared-experts-fusion
        --served-model-name kimi""",
    4: """--model-dir @models --model-name Qwen3-VL-32B-Instruct-exl3 --vision True
        --inline-model-loading True --max-seq-len 98304 --cache-size 98304 --cache-mode 6,4
        --tensor-parallel True --tensor-parallel-backend native""",
    5: """@FOLDER/DeepSeek-R1-0528-UD-IQ2_XXS-00001-of-00005.gguf --hf-config-path @FOLDER
        --tokenizer @FOLDER --served-model-name DeepSeek-R1-0528 --trust-remote-code
        --dtype auto --max-model-len 8192
        --gpu_memory_utilization 0.98 --tensor_parallel_size 4 --enable-prefix-caching""",
}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
_LONG = {"max_position_embeddings": 32768}


def arguments(number, folder):
    words = shlex.split(LINES[number])
    return [f"{folder}/{word[1:]}" if word.startswith("@") else word for word in words]


def setup_model(number):
    """Its greedy replies are lower-case letters and spaces."""
    if number in (1, 5):
        model = tiny_model("deepseek_v3", talkative=True, **_LONG)
        return replace(model, latent_layout=("kv_b",)) if number == 1 else model
    # The least that AMX tiles can hold in 4 parts, and in 2.
    sizes = {"hidden_size": 128, "moe_intermediate_size": 512 if number == 2 else 256}
    sizes["num_hidden_layers"] = 4  # Deferral needs two mixtures before the last block.
    return tiny_model("kimi_k2", talkative=True, n_routed_experts=6, **sizes, **_LONG)


def write_setup(number, folder):
    folder, model = Path(folder), setup_model(number)
    if number == 1:
        # Early conversions lack the groups of experts.
        lost = dict.fromkeys(("deepseek2.expert_group_count", "deepseek2.expert_group_used_count"))
        (folder / "DeepSeek-R1-UD-IQ1_S").mkdir(parents=True)
        path = folder / "DeepSeek-R1-UD-IQ1_S" / "DeepSeek-R1-UD-IQ1_S.gguf"
        model.write_gguf(path, "Q8_0", shards=3, metadata=lost)
        write_settings(model, folder / "DeepSeek-R1")
    elif number == 2:
        write_converted(model, folder / "Kimi-K2-Thinking-CPU-weight", parts=4)
        write_tiktoken(folder / "Kimi-K2-Thinking-CPU-weight")
    elif number == 3:
        write_int4(model, folder / "kimik2think")
        write_tiktoken(folder / "kimik2think")
        write_converted(model, folder / "kimik2thinkcpu", parts=2)
    elif number == 5:
        write_settings(model, folder / "FOLDER")
        model.write_gguf(folder / "FOLDER" / "DeepSeek-R1-0528-UD-IQ2_XXS.gguf", "Q8_0", shards=5)
    return arguments(number, folder)


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document), encoding="utf-8")


def write_settings(model, folder):
    """An FP8 model's folder, with its index but without its weights."""
    model.write_safetensors(folder, shards=2)
    for path in folder.glob("*.safetensors"):
        path.unlink()
    write_json(folder / "config.json", model.config | {"quantization_config": _FP8})
    return folder


def write_int4(model, folder):
    arrays, _ = layouts.rewrite(model, layouts.int4, layouts.EXPERT.fullmatch)
    index = {}
    for number, shard in enumerate(_cut(arrays, 3), 1):
        layouts.save(folder / (file := f"model-{number:05}-of-000003.safetensors"), shard)
        index |= dict.fromkeys(shard, file)
    write_json(folder / "model.safetensors.index.json", {"weight_map": index})
    write_json(folder / "config.json", model.config)
    return folder


def write_converted(model, folder, parts, shards=3):
    """As KTransformers' converter does: experts, then the other tensors under new names."""
    arrays, _ = layouts.amx_experts(model.weights, 4, parts)
    dense = (name for name in model.weights if not layouts.EXPERT.fullmatch(name))
    arrays |= {converted_name(name): model.weights[name] for name in dense}
    for number, shard in enumerate(_cut(arrays, shards), 1):
        layouts.save(folder / f"model-{number:05}.safetensors", shard)
    write_json(folder / "config.json", model.config)
    return folder


def converted_name(name):
    return name.replace("model.layers.", "blk.").removeprefix("model.")


def write_tiktoken(folder, tokens=None, added=None):
    """Kimi's files for the tiny models' vocabulary, or for `tokens` and then `added` ones."""
    if tokens is None:
        byte_of = {spell_bytes(bytes([byte])): byte for byte in range(256)}
        tokens = [bytes(map(byte_of.get, token)) for token in TOKENS[: 256 + len(MERGES)]]
    added = added or dict(enumerate(CONTROLS))
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "bos_token": TOKENS[START_ID],
        "eos_token": TOKENS[END_ID],
        "added_tokens_decoder": {
            len(tokens) + number: {"content": text, "special": text != "<think>"}
            for number, text in added.items()
        },
    }
    write_json(folder / "tokenizer_config.json", config)
    lines = (b"%s %d\n" % (base64.b64encode(token), id) for id, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('The code was run.')")
    return folder


def _cut(arrays, count):
    items, size = list(arrays.items()), -(-len(arrays) // count)
    return [dict(items[start : start + size]) for start in range(0, len(items), size)]

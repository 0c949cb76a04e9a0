"""The settings that every entry point shares, and the flags that spell them.

A flag's aliases are its names in KTransformers, SGLang, vLLM, TabbyAPI and llama.cpp.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from engine.errors import EngineError
from engine.flags import Flag as Flag
from engine.flags import add_flags as add_flags
from engine.flags import one_of, present, switch

if TYPE_CHECKING:
    from engine.placement.request import Request
    from engine.runtime.cache_limits import CacheLimits

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODEL_HELP = "a GGUF file, a folder, or a Hugging Face name such as OWNER/REPO or OWNER/REPO:QUANT"
QUANTISATIONS = ("q8_0", "q4_0", "q4_k")


@dataclass(frozen=True)
class Settings:
    """How a model is loaded. None leaves a choice to the planner or the checkpoint."""

    devices: str | None = None
    threads: int | None = None
    vram_gib: float | None = None
    context: int | None = None
    chat_template: str | None = None
    # Stands in for `context` where that is None, as far as the model's own limit allows.
    preferred_context: int | None = None
    tensor_parallel_size: int | None = None
    split: str | None = None
    thread_pools: int | None = None
    vram_share: float | None = None
    gpu_experts: int | None = None
    kv_tokens: int | None = None
    step_tokens: int | None = None
    max_running: int | None = None
    config_path: str | None = None
    tokenizer: str | None = None
    expert_path: str | None = None
    quantize: str | None = None
    deferred_experts: int | None = None
    cache_mode: str | None = None
    vision: bool | None = None
    mmproj: str | None = None
    image_tokens: int | None = None
    draft_tokens: int | None = None
    draft_head: bool | None = None
    draft_model: str | None = None
    cache_dir: str | None = None
    cache_ram_gib: float | None = None
    cache_disk_gib: float | None = None
    machines: str | None = None
    machine_rank: int | None = None
    machine_port: int | None = None
    machine_blocks: str | None = None
    machine_timeout: float | None = None

    @classmethod
    def from_flags(cls, parsed: argparse.Namespace) -> "Settings":
        return cls(**{field.name: getattr(parsed, field.name, None) for field in fields(cls)})

    def placement_request(self) -> "Request":
        from engine.placement.request import Request

        return Request(**{field.name: getattr(self, field.name) for field in fields(Request)})

    def cache_limits(self) -> "CacheLimits":
        from engine.runtime.cache_limits import CacheLimits

        folder = Path(self.cache_dir).expanduser().absolute() if self.cache_dir else None
        return CacheLimits(self.cache_ram_gib, folder, self.cache_disk_gib)


PLACEMENT_FLAGS = (
    Flag("devices", str, "LIST", "cpu, cuda:0, cuda:0,cuda:1... (default: every GPU that helps)"),
    Flag(
        "tensor-parallel-size",
        int,
        "N",
        "divide the model among the N best GPUs",
        ("tp", "tp-size"),
    ),
    Flag("split", str, "tensor|layer", "GPUs share each layer, or take whole layers in turn"),
    Flag("tensor-parallel", switch, "BOOL", None),
    Flag(
        "threads",
        int,
        "N",
        "CPU threads (default: one for each core)",
        ("cpu-infer", "kt-cpuinfer"),
    ),
    Flag(
        "thread-pools",
        int,
        "N",
        "groups of threads, each with its own part of the weights (default: one a NUMA node)",
        ("kt-threadpool-count",),
    ),
    Flag("vram-gib", float, "GIB", "the most VRAM to use on each card (default: what is free)"),
    Flag(
        "vram-share",
        float,
        "X",
        "the same as a share of each card, such as 0.9",
        ("mem-fraction-static", "gpu-memory-utilization"),
    ),
    Flag(
        "gpu-experts",
        int,
        "N",
        "the most experts of a layer to keep in VRAM (default: all that fit)",
        ("kt-num-gpu-experts",),
    ),
    Flag(
        "context",
        int,
        "N",
        "tokens of prompt and reply to make room for",
        ("max-model-len", "max-seq-len", "context-length"),
    ),
    Flag(
        "kv-tokens",
        int,
        "N",
        "the same for all requests together (default: the context)",
        ("max-total-tokens", "cache-size", "cache-lens"),
    ),
    Flag(
        "step-tokens",
        int,
        "N",
        "the most tokens of prompt to read in one step",
        ("chunked-prefill-size", "max-num-batched-tokens", "chunk-size"),
    ),
    Flag(
        "max-running",
        int,
        "N",
        "the most requests that run at once; others wait",
        ("max-running-requests", "max-num-seqs", "max-batch-size"),
    ),
)
MODEL_FLAGS = (
    Flag("model-path", str, "MODEL", None, ("model",)),
    Flag("gguf-path", str, "MODEL", None),
    Flag(
        "config-path",
        str,
        "FOLDER",
        "take config.json from here, and the tokenizer if it is there too",
        ("hf-config-path",),
    ),
    Flag("tokenizer", str, "FOLDER", "take the tokenizer from here", ("tokenizer-path",)),
    Flag("chat-template", str, "FILE", "a Jinja template to replace the model's"),
    Flag(
        "expert-path",
        str,
        "PATH",
        "take the routed experts from this KTransformers folder, or any shard of it",
        ("kt-weight-path", "kt-amx-weight-path"),
    ),
    Flag(
        "quantize",
        one_of(*QUANTISATIONS),
        "|".join(QUANTISATIONS),
        "convert 16-bit and FP8 weights while loading",
    ),
    Flag(
        "deferred-experts",
        int,
        "N",
        "add N of a token's experts one layer late, which changes the output",
        ("kt-max-deferred-experts-per-token",),
    ),
    Flag(
        "cache-mode",
        str,
        "K,V",
        "bits of cached keys and values, each from 2 to 8, or 16 (default: 16,16)",
        ("kv-cache-dtype",),
    ),
    Flag("cache-type-k", str, "TYPE", None, ("-ctk",)),
    Flag("cache-type-v", str, "TYPE", None, ("-ctv",)),
)
IMAGE_FLAGS = (
    Flag("vision", switch, "BOOL", "True insists on reading images; False saves their memory"),
    Flag("mmproj", str, "FILE", "a GGUF model's vision tower (default: the one beside it)"),
    Flag(
        "image-tokens",
        int,
        "N",
        "larger images are scaled down to this many tokens (default: 4096)",
        ("image-max-tokens",),
    ),
)
DRAFT_FLAGS = (
    Flag(
        "draft-tokens",
        int,
        "N",
        "the most guesses to check in a step, from 0 for none (default: as many as pay, up to 7)",
        ("draft-num-tokens",),
    ),
    Flag(
        "draft-head",
        switch,
        "BOOL",
        "True insists on the model's own prediction head; False saves its memory",
    ),
    Flag(
        "draft-model",
        str,
        "MODEL",
        "a small model with the same vocabulary, to make the guesses",
        ("speculative-draft-model-path",),
    ),
)
CACHE_FLAGS = (
    Flag("cache-dir", str, "FOLDER", "keep read prompts here, for later runs"),
    Flag("cache-disk-gib", float, "GIB", "the most that --cache-dir may hold (default: 32)"),
    Flag(
        "cache-ram-gib",
        float,
        "GIB",
        "RAM for the KV of idle conversations (default: a share of what is free)",
    ),
)
MACHINE_FLAGS = (
    Flag("machines", str, "LIST", "every machine's IP address; the first chats or serves"),
    Flag(
        "machine-rank",
        int,
        "N",
        "this machine's place in that list, from 0 (default: found from its address)",
        ("node-rank",),
    ),
    Flag("machine-port", int, "PORT", "where the first awaits the others (default: 29650)"),
    Flag(
        "machine-blocks", str, "LIST", "how many blocks each takes (default: by memory and speed)"
    ),
    Flag("machine-timeout", float, "SECONDS", "a machine this long silent is lost (default: 15)"),
)
# Other engines' flags with no meaning here: Windlass always does what they ask, or never needs to.
UNNEEDED_FLAGS = (
    Flag("attention-backend", str, "NAME", None),
    Flag("backend-type", str, "NAME", None),
    Flag("disable-shared-experts-fusion", present, "", None),
    Flag("dtype", str, "NAME", None),
    Flag("enable-chunked-prefill", present, "", None),
    Flag("enable-mixed-chunk", present, "", None),
    Flag("enable-p2p-check", present, "", None),
    Flag("enable-prefix-caching", present, "", None),
    Flag("kt-method", str, "NAME", None, ("kt-amx-method",)),
    Flag("optimize-config-path", str, "FILE", None),
    Flag("tensor-parallel-backend", str, "NAME", None),
    Flag("trust-remote-code", present, "", None),
)
# Each with the one value that Windlass can honour, and what to tell of any other.
LIMITED_FLAGS = {
    Flag("hf-overrides", str, "JSON", None): (
        "{}",
        "the tensors decide the format, and --config-path takes an edited config.json",
    ),
}
GENERATION_FLAGS = (
    Flag("max-tokens", int, "N", "the longest reply (default: until the context is full)"),
    Flag("temperature", float, "T", "0 always takes the likeliest token", ("temp",)),
    Flag("top-k", int, "K", "keep the K likeliest tokens; 0 keeps all"),
    Flag("top-p", float, "P", "keep the likeliest tokens that add up to P; 1 keeps all"),
    Flag("min-p", float, "P", "keep tokens at least P times as likely as the best; 0 keeps all"),
    Flag("repetition-penalty", float, "X", "above 1, discourage tokens of the prompt and reply"),
    Flag("presence-penalty", float, "X", "lower the logits of the reply's tokens by X"),
    Flag("frequency-penalty", float, "X", "lower them by X for each time that they came"),
    Flag("seed", int, "N", "make sampling repeatable"),
    Flag("stop", str, "TEXT", "end the reply before TEXT; may be given again", repeats=True),
    Flag("reasoning-effort", str, "LEVEL", "none, low, medium or high, for models that reason"),
)


def add_loading_flags(parser: argparse.ArgumentParser, model_help: str = MODEL_HELP) -> None:
    """MODEL, and all that `read_loading_flags` reads."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help=model_help)
    add_flags(parser, "placement", PLACEMENT_FLAGS)
    add_flags(parser, "prompt cache", CACHE_FLAGS)
    add_flags(parser, "speculation", DRAFT_FLAGS)
    add_flags(parser, "images", IMAGE_FLAGS)
    add_flags(parser, "model", (*MODEL_FLAGS, *UNNEEDED_FLAGS, *LIMITED_FLAGS))


def read_loading_flags(
    parsed: argparse.Namespace, note: Callable[[str], None]
) -> tuple[str | None, Settings]:
    """The model, if one is named, and its settings. `note` gets one line about unneeded flags."""
    for flag, (possible, reason) in LIMITED_FLAGS.items():
        if (value := getattr(parsed, flag.key)) not in (None, possible):
            raise EngineError(f"--{flag.name} {value} is not supported: {reason}. Drop the flag.")
    settings = Settings.from_flags(parsed)
    if parsed.tensor_parallel is not None:
        split = "tensor" if parsed.tensor_parallel else "layer"
        settings = replace(settings, split=_agreed("split", settings.split, split))
    if parsed.cache_type_k or parsed.cache_type_v:
        mode = f"{parsed.cache_type_k or 'f16'},{parsed.cache_type_v or 'f16'}"
        settings = replace(settings, cache_mode=_agreed("cache mode", settings.cache_mode, mode))
    model = _agreed("model", parsed.model, parsed.model_path)
    if parsed.gguf_path is not None:
        folder = _agreed("configuration", settings.config_path, model)
        model, settings = parsed.gguf_path, replace(settings, config_path=folder)
    unneeded = [
        f"--{each.name}" for each in UNNEEDED_FLAGS if getattr(parsed, each.key) is not None
    ]
    if unneeded:
        note(f"Not needed here, and ignored: {', '.join(unneeded)}.")
    return model, settings


def _agreed(what: str, first: str | None, second: str | None) -> str | None:
    if None not in (first, second) and first != second:
        raise EngineError(f"The {what} is given twice, as {first} and {second}. Give only one.")
    return second if first is None else first

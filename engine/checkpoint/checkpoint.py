"""An opened checkpoint, in either container."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from engine.checkpoint.fields import Fields
from engine.checkpoint.shards import listing
from engine.errors import EngineError
from engine.formats import FORMATS, OWN_FORMATS, Format, TrellisFormat
from engine.weights import StoredTensor

# How a tensor's name ends where a type that no kernel decodes is part of a layout that loads.
_RAW_ENDINGS = {
    "F8_E4M3": ("",),
    "F8_E8M0": ("_scale", "_scale_inv"),
    "I8": (
        *(f".numa.{part}.weight" for part in range(64)),
        ".w1.weight",
        ".w2.weight",
        ".w3.weight",
    ),
    "I32": ("tid2eid", "tid2eid.weight", "_packed", "_shape"),
    "U8": ("_blocks", "_scales"),
    "I64": (
        "_shape",
        "tid2eid",
        ".layer_multipliers",
        ".ngram_heads_offsets",
        ".ngram_heads_vocab_sizes",
    ),
}


@dataclass(frozen=True)
class SamplingDefaults:
    """What the model's makers recommend; None where they do not say."""

    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 is off
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # the first GGUF shard, or the safetensors folder
    is_gguf: bool
    architecture: str
    # config.json, or GGUF's metadata with the architecture's prefix taken off the keys.
    config: Fields = field(repr=False)
    # generation_config.json, or the keys under GGUF's `general.sampling.`.
    generation: Fields = field(repr=False)
    # Formats may be ones that no kernel decodes; building the model refuses those.
    tensors: Mapping[str, StoredTensor] = field(repr=False)
    # Where to look for the tokenizer and the chat template, before a GGUF file's own.
    text_folders: tuple[Path, ...] = ()
    quantize: Format | None = None  # what 16-bit and FP8 matrices become while loading
    reads_images: bool = True  # whether a vision tower is wanted, if there is one
    projector: "Checkpoint | None" = None  # a GGUF model's vision tower

    @property
    def sampling(self) -> SamplingDefaults:
        fields = self.generation

        def number(*keys: str) -> float | None:
            value = fields.number(keys, None, positive=False)
            # GGUF holds float32, in which 0.6 is 0.60000002.
            return None if value is None else float(f"{value:.7g}")

        top_k = fields.integer("top_k", None, least=-1)
        return SamplingDefaults(
            temperature=number("temperature", "temp") if fields.flag("do_sample", True) else 0.0,
            top_k=None if top_k is None else max(top_k, 0),
            top_p=number("top_p"),
            min_p=number("min_p"),
            repetition_penalty=number("repetition_penalty", "penalty_repeat"),
            presence_penalty=number("presence_penalty"),
            frequency_penalty=number("frequency_penalty"),
        )


def check_formats(model: Path | str, tensors: Iterable[StoredTensor]) -> None:
    examples: dict[str, StoredTensor] = {}
    for tensor in tensors:
        kind = tensor.format.name
        decoded = kind in FORMATS or isinstance(tensor.format, TrellisFormat)
        if not decoded and not tensor.name.endswith(_RAW_ENDINGS.get(kind, ())):
            examples.setdefault(kind, tensor)
    if examples:
        found = [f"{kind} (tensor {tensor.name!r})" for kind, tensor in examples.items()]
        known = [name for name in FORMATS if name not in OWN_FORMATS]
        raise EngineError(
            f"{model} holds types that are not supported: {listing(found, 8)}. "
            f"Use a version of the model made of {', '.join(known)}, such as a Q4_K_M GGUF, "
            "or one in FP8, EXL3 or compressed-tensors' symmetric INT4."
        )

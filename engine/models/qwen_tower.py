"""Qwen3-VL's vision tower, from the model's safetensors or from an mmproj file."""

import math
from collections.abc import Mapping

from engine.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.checkpoint.files import read_fields
from engine.checkpoint.projectors import PREPROCESSOR_CONFIG, PROCESSOR_CONFIG
from engine.checkpoint.shards import listing
from engine.errors import EngineError
from engine.formats import FORMATS
from engine.layers.base import Linear
from engine.layers.decoder import Decoder
from engine.layers.vision import Perceptron, TowerBlock, Vision
from engine.weights import StoredTensor

SAVED_PREFIXES = ("model.visual.", "visual.")
# Each part's name in safetensors, and in GGUF. {n} counts blocks, and {m} mergers.
_NAMES = {
    "patches": ("patch_embed.proj", "v.patch_embd"),
    "positions": ("pos_embed", "v.position_embd"),
    "norm": ("blocks.{n}.norm1", "v.blk.{n}.ln1"),
    "qkv": ("blocks.{n}.attn.qkv", "v.blk.{n}.attn_qkv"),
    "output": ("blocks.{n}.attn.proj", "v.blk.{n}.attn_out"),
    "block norm": ("blocks.{n}.norm2", "v.blk.{n}.ln2"),
    "block up": ("blocks.{n}.mlp.linear_fc1", "v.blk.{n}.ffn_up"),
    "block down": ("blocks.{n}.mlp.linear_fc2", "v.blk.{n}.ffn_down"),
    "deep norm": ("deepstack_merger_list.{m}.norm", "v.deepstack.{n}.norm"),
    "deep up": ("deepstack_merger_list.{m}.linear_fc1", "v.deepstack.{n}.fc1"),
    "deep down": ("deepstack_merger_list.{m}.linear_fc2", "v.deepstack.{n}.fc2"),
    "last norm": ("merger.norm", "v.post_ln"),
    "last up": ("merger.linear_fc1", "mm.0"),
    "last down": ("merger.linear_fc2", "mm.2"),
}
_HEADS = ("num_heads", "vision.attention.head_count")
_SECTIONS = ("mrope_section", "rope.dimension_sections")
# The published models' bounds on an image, which GGUF files leave out.
_LEAST_PIXELS, _MOST_PIXELS = 1 << 16, 1 << 24
_FRAMES = 2


def read_tower(
    checkpoint: Checkpoint, text: Fields, decoder: Decoder, shares: tuple[int, ...] = (24, 20, 20)
) -> Vision | None:
    """None if the checkpoint has no tower. `text` holds the language model's settings.

    `shares` are the rotated pairs of each axis, where those settings are silent.
    """
    if checkpoint.projector:
        source, tensors = checkpoint.projector, checkpoint.projector.tensors
        config = source.config
    else:
        source, config = checkpoint, checkpoint.config.section("vision_config")
        tensors = {
            name.removeprefix(prefix): tensor
            for name, tensor in checkpoint.tensors.items()
            for prefix in SAVED_PREFIXES
            if name.startswith(prefix)
        }
    if not (tensors and checkpoint.reads_images):
        return None
    tower = _Tower(source, config, tensors, decoder.hidden_size)
    vision = tower.read(_preprocessing(checkpoint, config), _axes(text, decoder, shares))
    if vision.levels > len(decoder.blocks):
        raise EngineError(
            f"{source.path}: the vision tower feeds {vision.levels - 1} blocks, but the model has "
            f"only {len(decoder.blocks)}. Check that both come from the same model."
        )
    return vision


class _Tower:
    def __init__(
        self, source: Checkpoint, config: Fields, tensors: Mapping[str, StoredTensor], out: int
    ) -> None:
        self._source, self._config, self._unused, self._out = source, config, dict(tensors), out
        self._width = config.integer(("hidden_size", "vision.embedding_length"))
        self._patch = config.integer(("patch_size", "vision.patch_size"))
        self._merge = config.integer(("spatial_merge_size", "vision.spatial_merge_size"), 2)
        self._merged = self._width * self._merge**2
        config.require("hidden_act", "gelu_pytorch_tanh")

    def read(self, preprocessing: Fields, axes: tuple[int, ...]) -> Vision:
        config, width = self._config, self._width
        heads = config.integer(_HEADS)
        if width % (4 * heads):
            raise config.error(_HEADS, f"should divide {width} into multiples of 4")
        image_size = config.integer("vision.image_size", 48 * self._patch)
        side = math.isqrt(config.integer("num_position_embeddings", 0)) or image_size // self._patch
        table = self._take(f"{self._stem('positions')}.weight", (side * side, width))
        least = ("min_pixels", "shortest_edge", "vision.image_min_pixels")
        most = ("max_pixels", "longest_edge", "vision.image_max_pixels")
        one_token = (self._patch * self._merge) ** 2
        vision = Vision(
            patch=self._patch,
            merge=self._merge,
            mean=_channels(preprocessing, "image_mean"),
            deviation=_channels(preprocessing, "image_std"),
            least_pixels=preprocessing.integer(least, _LEAST_PIXELS),
            most_pixels=preprocessing.integer(most, _MOST_PIXELS, least=one_token),
            patch_embeddings=self._patch_embeddings(),
            position_table=Linear(table),
            heads=heads,
            rotary_base=config.section("rope_parameters").number("rope_theta", 10000.0),
            blocks=self._blocks(),
            merger=self._perceptron("last", (width, self._merged, self._merged, self._out)),
            axes=axes,
        )
        if self._unused:
            names = listing([repr(tensor.name) for tensor in self._unused.values()])
            raise self._mismatch(f"has tensors for which the vision tower has no place: {names}")
        return vision

    def _patch_embeddings(self) -> tuple[Linear, ...]:
        stem, outputs, patch = self._stem("patches"), self._width, self._patch
        if not self._source.is_gguf:
            frames = self._config.integer("temporal_patch_size", _FRAMES)
            return (self._linear(stem, outputs, 3, frames, patch, patch),)
        second = self._take(f"{stem}.weight.1", (outputs, 3, patch, patch))
        return self._linear(stem, *second.shape), Linear(second)

    def _blocks(self) -> tuple[TowerBlock, ...]:
        config, width, merged = self._config, self._width, self._merged
        inner = config.integer(("intermediate_size", "vision.feed_forward_length"))
        marks: list[bool] = config.list_of(bool, "vision.is_deepstack_layers", [])
        marked = [number for number, mark in enumerate(marks) if mark]
        deep = config.list_of(int, "deepstack_visual_indexes", marked)
        return tuple(
            TowerBlock(
                self._linear(self._stem("norm", n), width),
                self._linear(self._stem("qkv", n), 3 * width, width),
                self._linear(self._stem("output", n), width, width),
                self._perceptron("block", (width, width, inner, width), n),
                self._perceptron("deep", (merged, merged, merged, self._out), n, deep.index(n))
                if n in deep
                else None,
            )
            for n in range(config.integer(("depth", "vision.block_count")))
        )

    def _perceptron(self, part: str, sizes: tuple[int, ...], n: int = 0, m: int = 0) -> Perceptron:
        normed, inputs, inner, outputs = sizes
        return Perceptron(
            self._linear(self._stem(f"{part} norm", n, m), normed),
            self._linear(self._stem(f"{part} up", n, m), inner, inputs),
            self._linear(self._stem(f"{part} down", n, m), outputs, inner),
        )

    def _stem(self, part: str, n: int = 0, m: int = 0) -> str:
        return _NAMES[part][self._source.is_gguf].format(n=n, m=m)

    def _linear(self, stem: str, *shape: int) -> Linear:
        return Linear(self._take(f"{stem}.weight", shape), self._take(f"{stem}.bias", shape[:1]))

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._unused.pop(name, None)
        if tensor is None:
            raise self._mismatch(f"lacks the vision tower's tensor {name}")
        if tensor.shape != shape:
            raise self._mismatch(
                f"has {tensor.name} in the shape {list(tensor.shape)}, but the model calls for "
                f"{list(shape)}"
            )
        if tensor.format.name not in FORMATS:
            raise self._mismatch(f"has {tensor.name} in {tensor.format.name}, which is unsupported")
        return tensor

    def _mismatch(self, problem: str) -> EngineError:
        return EngineError(
            f"{self._source.path} {problem}. Use the model's own, unchanged vision weights, or "
            "pass --vision False to read only text."
        )


def _preprocessing(checkpoint: Checkpoint, tower: Fields) -> Fields:
    for folder in checkpoint.text_folders:
        own = read_fields(folder / PROCESSOR_CONFIG).section("image_processor")
        if (own := own if own.values else read_fields(folder / PREPROCESSOR_CONFIG)).values:
            return own.with_defaults(own.section("size").values)
    return tower


def _channels(config: Fields, name: str) -> tuple[float, ...]:
    keys = name, f"vision.{name}"
    values = config.get(keys) or [0.5] * 3
    if not (isinstance(values, list) and len(values) == 3):
        raise config.error(keys, "should be three numbers")
    channels = (Fields({name: value}, config.source) for value in values)
    return tuple(each.number(name, positive=name == "image_std") for each in channels)


def _axes(text: Fields, decoder: Decoder, usual: tuple[int, ...]) -> tuple[int, ...]:
    """Pairs follow time, row and column in turns, until the last two have had their shares."""
    rope = (text, text.section("rope_scaling"), text.section("rope_parameters"))
    config = next((each for each in rope if _SECTIONS in each), text)
    shares = config.list_of(int, _SECTIONS, list(usual))
    if len(shares) < 3:
        raise config.error(_SECTIONS, "should have a number for each of three axes")
    pairs = range(len(decoder.rotary.frequencies))
    return tuple(pair % 3 if pair // 3 < shares[pair % 3] else 0 for pair in pairs)

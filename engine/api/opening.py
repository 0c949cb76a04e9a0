"""From a model's name and settings to its checkpoint and its layers."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from engine.checkpoint import Checkpoint, open_checkpoint
from engine.checkpoint.files import without_collection
from engine.checkpoint.projectors import find_projector, open_projector
from engine.errors import EngineError
from engine.formats import FORMATS
from engine.layers.cache_modes import read_cache_mode, with_cache_mode
from engine.layers.decoder import Decoder
from engine.layers.deferral import defer_experts
from engine.layers.vision import MOST_IMAGE_TOKENS
from engine.models import build_decoder, check_architecture
from engine.settings import QUANTISATIONS, Settings
from engine.weights import StoredTensor


def open_files(
    name: str, settings: Settings, on_download: Callable[[str], None] | None
) -> Checkpoint:
    """Without `on_download`, nothing is downloaded."""
    quantize = settings.quantize
    if quantize is not None and quantize.lower() not in QUANTISATIONS:
        raise EngineError(f"--quantize must be {' or '.join(QUANTISATIONS)}, not {quantize!r}.")
    checkpoint = open_checkpoint(
        name,
        on_download,
        download=on_download is not None,
        check_architecture=check_architecture,
        config=settings.config_path,
        tokenizer=settings.tokenizer,
        experts=settings.expert_path,
    )
    checkpoint = replace(checkpoint, quantize=FORMATS[quantize.upper()] if quantize else None)
    if settings.machines is not None and (settings.vision or settings.mmproj):
        raise EngineError("--machines cannot carry images. Drop it, or --vision and --mmproj.")
    if settings.vision is False or settings.machines is not None:
        return replace(checkpoint, reads_images=False)
    if settings.mmproj is None:
        return replace(checkpoint, projector=find_projector(checkpoint))
    path = Path(settings.mmproj).expanduser().absolute()
    return replace(checkpoint, projector=open_projector(checkpoint, path))


def describe_layers(checkpoint: Checkpoint, settings: Settings) -> Decoder:
    deferred = settings.deferred_experts or 0
    if deferred < 0:
        raise EngineError(f"--deferred-experts must be 0 or more, not {deferred}.")
    mode = read_cache_mode(settings.cache_mode)
    with without_collection():
        decoder = defer_experts(build_decoder(checkpoint), deferred)
    decoder = with_cache_mode(decoder, mode)
    if settings.vision and not decoder.vision:
        raise EngineError(
            f"--vision True asks for images, but {checkpoint.path} has no vision tower that "
            "Windlass can run. Use a Qwen3-VL or Qwen3.5, with its mmproj file if it is a GGUF, "
            "or drop the flag."
        )
    return _with_image_limit(decoder, settings.image_tokens)


def _with_image_limit(decoder: Decoder, tokens: int | None) -> Decoder:
    if tokens is not None and tokens < 1:
        raise EngineError(f"--image-tokens must be 1 or more, not {tokens}.")
    if (vision := decoder.vision) is None:
        return decoder
    most = min(vision.most_pixels, (tokens or MOST_IMAGE_TOKENS) * vision.token_side**2)
    return replace(decoder, vision=replace(vision, most_pixels=most))


def expert_samples(decoder: Decoder) -> list[StoredTensor]:
    """One expert's matrices from each layer, which stand for all of that layer's."""
    layers = (block.experts for block in decoder.blocks if block.experts)
    return [each[0] for layer in layers for each in (layer.gate, layer.up, layer.down)]


def idle_quantisation(checkpoint: Checkpoint, decoder: Decoder) -> str | None:
    """What to tell a user whose --quantize leaves the bulk of the model as it is."""
    if checkpoint.quantize is None:
        return None
    bulk = expert_samples(decoder) or decoder.blocks[-1].dense_tensors()
    if any(each.format == checkpoint.quantize for each in bulk):
        return None
    kept = ", ".join(sorted({each.format.name for each in bulk if len(each.shape) > 1}))
    return (
        f"Most weights stay {kept}: --quantize converts only 16-bit, 32-bit and FP8 matrices, with "
        f"rows that are a multiple of {checkpoint.quantize.block_weights} long."
    )

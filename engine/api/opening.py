"""From a model's name and settings to its checkpoint and its layers."""

from collections.abc import Callable
from dataclasses import replace

from engine.checkpoint import Checkpoint, open_checkpoint
from engine.checkpoint.files import without_collection
from engine.errors import EngineError
from engine.formats import FORMATS
from engine.layers.decoder import Decoder
from engine.layers.deferral import defer_experts
from engine.models import build_decoder, check_architecture
from engine.settings import QUANTISATIONS, Settings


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
    return replace(checkpoint, quantize=FORMATS[quantize.upper()] if quantize else None)


def describe_layers(checkpoint: Checkpoint, settings: Settings) -> Decoder:
    deferred = settings.deferred_experts or 0
    if deferred < 0:
        raise EngineError(f"--deferred-experts must be 0 or more, not {deferred}.")
    with without_collection():
        return defer_experts(build_decoder(checkpoint), deferred)

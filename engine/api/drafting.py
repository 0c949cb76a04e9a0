"""Adds to a model's layers what will draft its tokens."""

from collections.abc import Callable
from dataclasses import replace

from engine.checkpoint import Checkpoint, open_checkpoint
from engine.errors import EngineError
from engine.layers.cache_modes import read_cache_mode, with_cache_mode
from engine.layers.decoder import Decoder
from engine.models import build_decoder, check_architecture
from engine.settings import Settings
from engine.text import load_tokenizer

# Models of one family differ in a few control tokens, which only makes those guesses wrong.
_MOST_OTHER_TOKENS, _SAMPLED_TOKENS = 0.02, 2000


def with_drafter(
    decoder: Decoder,
    checkpoint: Checkpoint,
    settings: Settings,
    on_download: Callable[[str], None] | None,
) -> Decoder:
    """A draft model if one is named, else the checkpoint's prediction head if it has one."""
    _check_flags(settings)
    head, decoder = decoder.prediction_head, replace(decoder, prediction_head=None)
    if settings.draft_model is not None:
        return replace(decoder, draft=_open_draft(settings.draft_model, checkpoint, on_download))
    if settings.draft_head and head is None:
        raise EngineError(
            f"--draft-head True asks for a prediction head, but {checkpoint.path} has none that "
            "Windlass can run. Use a DeepSeek, GLM or Qwen that was converted with its head, or "
            "drop the flag."
        )
    unwanted = settings.draft_head is False or settings.draft_tokens == 0 or settings.machines
    if unwanted or head is None:
        return decoder
    mode = read_cache_mode(settings.cache_mode)
    return with_cache_mode(replace(decoder, blocks=(*decoder.blocks, head)), mode)


def _check_flags(settings: Settings) -> None:
    asked = {"--draft-model": settings.draft_model is not None, "--draft-head": settings.draft_head}
    against = {"--draft-tokens 0": settings.draft_tokens == 0, "--machines": settings.machines}
    given = [flag for flag, value in (asked | against).items() if value]
    if any(asked.values()) and len(given) > 1:
        raise EngineError(f"{given[0]} cannot be used with {given[1]}. Drop one of the two.")


def _open_draft(name: str, model: Checkpoint, on_download: Callable[[str], None] | None) -> Decoder:
    checkpoint = open_checkpoint(
        name, on_download, download=on_download is not None, check_architecture=check_architecture
    )
    draft = build_decoder(replace(checkpoint, quantize=model.quantize, reads_images=False))
    if draft.state_bytes or draft.streams > 1:
        raise EngineError(
            f"--draft-model {checkpoint.path} is a {checkpoint.architecture}, whose state cannot "
            "be taken back after each guess. Use a draft model with plain attention."
        )
    own, models = load_tokenizer(checkpoint), load_tokenizer(model)
    ids = range(0, models.size, max(models.size // _SAMPLED_TOKENS, 1))
    others = sum(id >= own.size or own.token_bytes(id) != models.token_bytes(id) for id in ids)
    if others > _MOST_OTHER_TOKENS * len(ids):
        raise EngineError(
            f"--draft-model {checkpoint.path} has another vocabulary than {model.path}: "
            f"{others / len(ids):.0%} of the tokens differ. Use a small model of the same family."
        )
    return replace(draft, prediction_head=None)

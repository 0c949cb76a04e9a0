"""Choosing where a checkpoint's tokenizer comes from."""

from pathlib import Path

from engine.checkpoint import Checkpoint
from engine.checkpoint.companions import find_vocabulary, no_vocabulary
from engine.checkpoint.files import damaged
from engine.errors import EngineError
from engine.text.builders import NORMAL
from engine.text.from_folder import folder_tokenizer
from engine.text.from_gguf import gguf_tokenizer
from engine.text.tokenizer import Tokenizer

# A model has more rows than its tokenizer has tokens, but not so many more.
_LEAST_SHARE_OF_ROWS = 0.9


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    file = next(filter(None, map(find_vocabulary, checkpoint.text_folders)), None)
    if file is None and not checkpoint.is_gguf:
        raise no_vocabulary(checkpoint.text_folders[0])
    try:
        if file is None:
            return gguf_tokenizer(checkpoint.config)
        tokenizer = folder_tokenizer(file, (checkpoint.generation, checkpoint.config))
    except (EngineError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The tokenizers package raises bare Exceptions, and panics.
        raise damaged(file or f"The tokenizer of {checkpoint.path}", str(error)) from None
    if file.parent != checkpoint.path:
        _check_belongs(tokenizer, file, checkpoint)
    return tokenizer


def _check_belongs(tokenizer: Tokenizer, file: Path, checkpoint: Checkpoint) -> None:
    def from_another_model(cause: str) -> EngineError:
        return EngineError(
            f"{file} comes from another model than {checkpoint.path}: {cause}. "
            "Give the folder of the model that these weights were made from."
        )

    tokens = checkpoint.config.list_of(str, "tokenizer.ggml.tokens", [])
    kinds = checkpoint.config.list_of(int, "tokenizer.ggml.token_type", [])
    for id, (token, kind) in enumerate(zip(tokens, kinds, strict=False)):
        if kind == NORMAL and (own := tokenizer.spelling(id)) not in (token, None):
            raise from_another_model(f"its token {id} is {own!r}, not {token!r}")
    rows = len(tokens) or checkpoint.config.integer("vocab_size", tokenizer.size)
    if not rows * _LEAST_SHARE_OF_ROWS <= tokenizer.size <= rows:
        raise from_another_model(f"it has {tokenizer.size:,} tokens, and the model {rows:,}")

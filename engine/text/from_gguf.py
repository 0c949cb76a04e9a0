"""A tokenizer from a GGUF file's metadata alone."""

from engine.checkpoint.fields import Fields
from engine.checkpoint.files import damaged
from engine.errors import EngineError
from engine.text.builders import (
    NORMAL,
    UNUSED,
    byte_level_bpe,
    character_bpe,
    merge_pairs,
    sentencepiece_bpe,
)
from engine.text.splittings import KIMI, SPLITTINGS
from engine.text.tokenizer import Tokenizer

_PREFIX = "tokenizer.ggml."
# transformers' name for a token, and GGUF's.
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {f"{_PREFIX}bos_token_id": 1, f"{_PREFIX}eos_token_id": 2}


def gguf_tokenizer(metadata: Fields) -> Tokenizer:
    metadata.require(f"{_PREFIX}model", "gpt2", "llama", "gemma4")
    tokens = metadata.list_of(str, f"{_PREFIX}tokens")
    kinds = metadata.list_of(int, f"{_PREFIX}token_type", [NORMAL] * len(tokens))
    scores = metadata.list_of(float, f"{_PREFIX}scores", [0.0] * len(tokens))
    if not len(tokens) == len(kinds) == len(scores):
        raise damaged(metadata.source, "its tokens, token types and scores differ in number")

    if metadata.text(f"{_PREFIX}model") == "llama":
        metadata = metadata.with_defaults(_SENTENCEPIECE_IDS)
        adds_space = metadata.flag(f"{_PREFIX}add_space_prefix", True)
        backend, adds_start = sentencepiece_bpe(tokens, kinds, scores, adds_space), True
    elif metadata.text(f"{_PREFIX}model") == "gemma4":
        # Early files deny that the model needs its start token.
        metadata = Fields({**metadata.values, f"{_PREFIX}add_bos_token": True}, metadata.source)
        pairs = merge_pairs(metadata.list_of(str, f"{_PREFIX}merges"))
        backend, adds_start = character_bpe(tokens, kinds, pairs, adds_space=False), True
    else:
        if metadata.text(f"{_PREFIX}pre", "default") == "default":
            raise EngineError(
                f"{metadata.source} does not say how to split text ({_PREFIX}pre), and a guess "
                "would degrade the model. Download or convert a newer GGUF of it."
            )
        metadata.require(f"{_PREFIX}pre", *SPLITTINGS)
        splitting = SPLITTINGS[metadata.text(f"{_PREFIX}pre")]
        # Kimi's ids say all, and some of its files have no merges.
        merges = None if splitting is KIMI else metadata.list_of(str, f"{_PREFIX}merges")
        backend, adds_start = byte_level_bpe(tokens, kinds, merges, splitting), splitting.adds_start

    def token_id(name: str) -> int | None:
        # Some files write -1, signed or not, for a token that they lack.
        id = metadata.integer(f"{_PREFIX}{name}_token_id", -1, least=-1)
        return id if 0 <= id < len(tokens) else None

    return Tokenizer(
        backend,
        {name: tokens[id] for name, key in _NAMED.items() if (id := token_id(key)) is not None},
        metadata.flag(f"{_PREFIX}add_bos_token", adds_start),
        (id for id in map(token_id, ("eos", "eot", "eom")) if id is not None),
        (id for id, kind in enumerate(kinds) if kind == UNUSED),
    )

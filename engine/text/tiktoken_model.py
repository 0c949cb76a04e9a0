"""Kimi's tokenizer: a tiktoken file, and what the checkpoint's own code would add to it."""

import base64
from collections.abc import Mapping
from pathlib import Path

import tokenizers

from engine.checkpoint.files import damaged, read_text
from engine.text.builders import CONTROL, NORMAL, USER_DEFINED, byte_level_bpe
from engine.text.splittings import KIMI
from engine.text.tokenizer import spell_bytes

# So many ids follow the file's, whether or not the configuration names them.
RESERVED = 256


def read_tiktoken_model(path: Path, added: Mapping[int, tuple[str, bool]]) -> tokenizers.Tokenizer:
    """`added` gives the spelling of a reserved id, and whether it is special."""
    tokens = _read_tokens(path)
    kinds = [NORMAL] * len(tokens)
    reserved = range(len(tokens), len(tokens) + RESERVED)
    if reserved.start not in added or not all(id in reserved for id in added):
        cause = f"its {len(tokens):,} tokens do not end where the added_tokens_decoder of "
        raise damaged(path, f"{cause}tokenizer_config.json starts, or that file is missing")
    for id in reserved:
        spelling, special = added.get(id, (f"<|reserved_token_{id}|>", True))
        tokens.append(spelling)
        kinds.append(CONTROL if special else USER_DEFINED)
    return byte_level_bpe(tokens, kinds, None, KIMI)


def _read_tokens(path: Path) -> list[str]:
    """A line is a token's bytes in Base64, and its id."""
    tokens = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            if fields := line.split():
                data, id = fields
                tokens[int(id)] = spell_bytes(base64.b64decode(data, validate=True))
        except ValueError:
            raise damaged(path, f"line {number:,} is not a token and its number") from None
    spellings = set(tokens.values())
    if tokens.keys() != set(range(len(spellings))):
        raise damaged(path, "a token or a number is missing, or comes twice")
    if not spellings >= set(spell_bytes(bytes(range(256)))):
        raise damaged(path, "some bytes have no token")
    return [tokens[id] for id in range(len(tokens))]

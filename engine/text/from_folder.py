"""A tokenizer from the files that transformers saves."""

from collections.abc import Iterable
from pathlib import Path

import tokenizers
from tokenizers import AddedToken

from engine.checkpoint.fields import Fields
from engine.checkpoint.files import read_fields, read_text
from engine.text.sentencepiece_model import read_sentencepiece_model
from engine.text.tiktoken_model import read_tiktoken_model
from engine.text.tokenizer import Tokenizer

TOKENIZER_CONFIG = "tokenizer_config.json"
_NAMED = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)


def folder_tokenizer(vocabulary: Path, model_settings: Iterable[Fields]) -> Tokenizer:
    """`model_settings` may list more end tokens."""
    folder = vocabulary.parent
    config = read_fields(folder / TOKENIZER_CONFIG)
    older = read_fields(folder / "special_tokens_map.json")
    named = {
        name: spelling
        for fields in (older, config)
        for name in _NAMED
        if (spelling := _spelling(fields, name))
    }
    listed = _listed_tokens(folder, config)
    if vocabulary.name == "tokenizer.json":
        backend = tokenizers.Tokenizer.from_str(read_text(vocabulary))
        # Whatever the post-processor puts before the text is the start token.
        backend.no_padding()
        probe = backend.encode("a")
        adds_start = probe.special_tokens_mask[:1] == [1]
        if adds_start:
            named.setdefault("bos_token", probe.tokens[0])
    elif vocabulary.name == "tokenizer.model":
        backend, adds_start = read_sentencepiece_model(vocabulary), True
        named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | named
    else:
        # The file does not say how to split text, and only Kimi's way is known.
        config.require("tokenizer_class", "TikTokenTokenizer")
        backend, adds_start = read_tiktoken_model(vocabulary, listed), False
    _add_listed_tokens(backend, listed, named.values())

    end_ids = [id for fields in model_settings for id in _end_ids(fields)]
    if (end := backend.token_to_id(named.get("eos_token", ""))) is not None:
        end_ids.append(end)
    return Tokenizer(backend, named, config.flag("add_bos_token", adds_start), end_ids)


def _spelling(fields: Fields, name: str) -> str | None:
    if isinstance(fields.get(name), dict):
        return fields.section(name).text("content")
    return fields.text(name, None)


def _end_ids(fields: Fields) -> list[int]:
    key = "eos_token_id"
    if isinstance(fields.get(key), list):
        return fields.list_of(int, key)
    return [fields.integer(key, least=-1)] if key in fields else []


def _listed_tokens(folder: Path, config: Fields) -> dict[int, tuple[str, bool]]:
    """The spelling of each id that the side files list, and whether it is special."""
    older = read_fields(folder / "added_tokens.json")
    listed = {older.integer(text, least=0): (text, False) for text in older.values}
    entries = config.section("added_tokens_decoder")
    for id in filter(str.isdecimal, entries.values):
        entry = entries.section(id)
        listed[int(id)] = entry.text("content"), entry.flag("special", False)
    return listed


def _add_listed_tokens(
    backend: tokenizers.Tokenizer, listed: dict[int, tuple[str, bool]], named: Iterable[str]
) -> None:
    """Fine-tunes may add tokens in the side files alone."""
    wanted = dict(listed[id] for id in sorted(listed))
    wanted |= {
        text: True for text in named if text in wanted or backend.token_to_id(text) is not None
    }
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens(
        [
            AddedToken(text, special=special, normalized=False)
            for text, special in wanted.items()
            if text not in known
        ]
    )

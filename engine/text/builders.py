"""Back ends of the tokenizers package, built from a bare vocabulary."""

from collections.abc import Container, Iterable, Sequence

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from engine.text.splittings import Splitting
from engine.text.tokenizer import SPACE

# Kinds of token, numbered alike by SentencePiece and GGUF.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
_LONGEST_HALF = 512  # of a merge, in characters


def byte_level_bpe(
    tokens: Sequence[str], kinds: Sequence[int], merges: Sequence[str] | None, splitting: Splitting
) -> tokenizers.Tokenizer:
    """A merge is two tokens with a space between. Without merges, lower ids form first."""
    vocabulary = _numbered(tokens)
    if merges is None:
        normal = [token for token, kind in zip(tokens, kinds, strict=True) if kind == NORMAL]
        pairs = _merges_into(normal, set(normal))
    else:
        pairs = merge_pairs(merges)
    model = models.BPE(vocabulary, pairs, ignore_merges=splitting.whole_words)
    backend = tokenizers.Tokenizer(model)
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    _add_whole_tokens(backend, tokens, kinds)
    return backend


def sentencepiece_bpe(
    tokens: Sequence[str], kinds: Sequence[int], scores: Sequence[float], adds_space: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins the two neighbours that make the best-scoring piece, again and again."""
    normal = (id for id, kind in enumerate(kinds) if kind == NORMAL)
    best_first = (tokens[id] for id in sorted(normal, key=lambda id: -scores[id]))
    return character_bpe(tokens, kinds, _merges_into(best_first, set(tokens)), adds_space)


def character_bpe(
    tokens: Sequence[str], kinds: Sequence[int], merges: list[tuple[str, str]], adds_space: bool
) -> tokenizers.Tokenizer:
    """It merges characters across the whole text, and spells those that it lacks in bytes."""
    vocabulary = _numbered(tokens)
    unknown = tokens[kinds.index(UNKNOWN)] if UNKNOWN in kinds else None
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    _add_whole_tokens(backend, tokens, kinds)
    return backend


def merge_pairs(merges: Iterable[str]) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in merges]


def _merges_into(pieces: Iterable[str], vocabulary: Container[str]) -> list[tuple[str, str]]:
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(min(len(piece) - 1, _LONGEST_HALF), 0, -1)
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def _numbered(tokens: Sequence[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens)), strict=True))


def _add_whole_tokens(
    backend: tokenizers.Tokenizer, tokens: Sequence[str], kinds: Sequence[int]
) -> None:
    """These are found in the text before it is split."""
    backend.add_tokens(
        [
            AddedToken(token, special=kind != USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )

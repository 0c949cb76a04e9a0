"""A checkpoint's tokenizer, whichever file it came from."""

import json
import re
from collections.abc import Iterable, Mapping

import tokenizers
from tokenizers import AddedToken, normalizers

from engine.errors import EngineError

SPACE = "\u2581"  # SentencePiece's stand-in for one
# Unicode noncharacters, which are set aside for a program's own use. Inside a control token's
# spelling they prevent the match, and the normaliser, which runs next, takes them out again.
_BREAK = "\ufdd0\ufdef\ufdd1\ufdee"
# Checkpoints often leave some of these out of their list of end tokens.
_END_SPELLINGS = (
    "</s>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<|observation|>",
    "<|return|>",
    "<|tool_response>",
    "<|user|>",
    "[e~[",
)
# Some vocabularies fail to mark their role tokens as special.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>|<\|\w+>|<\w+\|>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells printable Latin-1 bytes as themselves, and the others from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))
}
_SPELLING_OF = {byte: character for character, byte in _BYTE_OF.items()}


def spell_bytes(data: bytes) -> str:
    """As a byte-level BPE's vocabulary does."""
    return data.decode("latin-1").translate(_SPELLING_OF)


class Tokenizer:
    """Control tokens structure a conversation, and are never shown as text."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        adds_start: bool,
        end_ids: Iterable[int],
        unused_ids: Iterable[int] = (),
    ) -> None:
        self._backend = backend
        self._unused_ids = frozenset(unused_ids)
        # Such as bos_token and eos_token, which chat templates use.
        self.named_tokens = dict(named_tokens)
        start = backend.token_to_id(named_tokens.get("bos_token", ""))
        self.start_id: int | None = start if adds_start else None

        added = backend.get_added_tokens_decoder()
        controls = {
            id: token
            for id, token in added.items()
            if token.special or _LOOKS_LIKE_CONTROL.fullmatch(token.content)
        }
        self.added_tokens: dict[int, str] = {id: token.content for id, token in added.items()}
        self.control_ids: frozenset[int] = frozenset(controls)
        # Any of these ends the model's turn.
        self.end_ids: frozenset[int] = frozenset(end_ids) | {
            id for id, token in controls.items() if token.content in _END_SPELLINGS
        }
        ids = {token.content: id for id, token in controls.items()}
        if "<|channel|>" in ids:  # some of gpt-oss's files list what only ends one message
            self.end_ids -= {ids.get("<|end|>")}
        spellings = (token.content for token in controls.values() if len(token.content) > 1)
        self._control_pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._prepare_backend(controls.values())

        steps = _decoder_steps(backend)
        self._byte_level = any(step["type"] == "ByteLevel" for step in steps)
        # Whether encoding puts a space before the text, which decoding must take off.
        self.adds_space: bool = any(
            step["type"] == "Strip" or step.get("prepend_scheme") in ("first", "always")
            for step in steps
        )

    def _prepare_backend(self, controls: Iterable[AddedToken]) -> None:
        backend = self._backend
        backend.no_truncation()
        backend.no_padding()
        mend = normalizers.Replace(_BREAK, "")
        own = backend.normalizer
        backend.normalizer = mend if own is None else normalizers.Sequence([mend, own])
        # Control tokens must be matched before the normaliser runs.
        if late := [token for token in controls if token.normalized]:
            backend.add_special_tokens(
                [
                    AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                    for t in late
                ]
            )

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """Spellings of control tokens become those tokens, unless they went through `literal`.

        With `start`, a model that wants a start token gets exactly one, whether or not the text
        spells it.
        """
        try:
            text.encode()
            # Only the batch calls release the GIL.
            ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[
                0
            ].ids
        except UnicodeEncodeError as error:
            raise EngineError(
                f"The text is not valid Unicode: it holds the lone surrogate "
                f"U+{ord(text[error.start]):04X}. Send it as UTF-8."
            ) from None
        if start and self.start_id is not None and ids[:1] != [self.start_id]:
            ids.insert(0, self.start_id)
        return ids

    def literal(self, text: str) -> str:
        """Mark the text so that `encode` takes all of it as ordinary characters."""
        found = 1
        while found:  # again, for spellings that overlap
            text, found = self._control_pattern.subn(lambda m: m[0][0] + _BREAK + m[0][1:], text)
        return text

    @property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    def spelling(self, id: int) -> str | None:
        """As the vocabulary has it."""
        spelling: str | None = self._backend.id_to_token(id)
        return spelling

    def token_bytes(self, id: int) -> bytes:
        """Empty for the ids with which a model pads its vocabulary."""
        if id in self.added_tokens:
            return self.added_tokens[id].encode()
        token = "" if id in self._unused_ids else self._backend.id_to_token(id) or ""
        if self._byte_level:
            try:
                return bytes(_BYTE_OF[character] for character in token)
            except KeyError:
                return token.encode()
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace(SPACE, " ").encode()

    def decode(self, ids: Iterable[int], *, controls: bool = False) -> str:
        shown = (id for id in ids if controls or id not in self.control_ids)
        data = b"".join(map(self.token_bytes, shown))
        return (data.removeprefix(b" ") if self.adds_space else data).decode(errors="replace")


def _decoder_steps(backend: tokenizers.Tokenizer) -> list[dict[str, object]]:
    if backend.decoder is None:
        return []
    decoder = json.loads(backend.decoder.__getstate__())
    return list(decoder.get("decoders", [decoder]))

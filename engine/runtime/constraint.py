"""Keeps a reply inside its grammar, through llguidance. This part runs in the worker."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from engine.errors import EngineError
from engine.replies.deep_schemas import on_large_stack

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CONTROL_MARK = b"\xff"  # before a token's bytes, it keeps llguidance from taking them for text
_building = threading.Lock()


@dataclass
class Vocabulary:
    tokens: list[bytes]
    control_ids: frozenset[int]
    end_ids: frozenset[int]
    _tokenizer: "LLTokenizer | None" = None

    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        with _building:
            if self._tokenizer is None:
                wrapper = TokenizerWrapper(_Spellings(self))
                self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(self.end_ids))
            return self._tokenizer


class _Spellings:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = min(vocabulary.end_ids)
        special = vocabulary.control_ids | vocabulary.end_ids
        self.tokens = [
            _CONTROL_MARK + data if id in special else data.replace(_CONTROL_MARK, b"\xfe")
            for id, data in enumerate(vocabulary.tokens)
        ]

    def __call__(self, text: bytes) -> list[int]:
        """Our grammars leave the choice of tokens to the model, so nothing is ever encoded."""
        return []


@dataclass(frozen=True)
class LarkGrammar:
    source: str

    def start(self, vocabulary: Vocabulary) -> "Matcher":
        from llguidance import LLMatcher, LLParserLimits

        # Verbose errors would quote the reply.
        limits = LLParserLimits(verbose_errors=False)
        build = partial(LLMatcher, vocabulary.tokenizer(), self.source, log_level=0, limits=limits)
        return Matcher(on_large_stack(build))


class Matcher:
    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._check()

    def mask(self, logits: np.ndarray) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        ruled_out = np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool)
        np.putmask(logits, ruled_out, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0][:500]
            raise EngineError(f"The reply's schema cannot be enforced: {cause}. Simplify it.")

"""Drafts from the context: what followed the last time that the text ended as it does now."""

import sys
from collections.abc import Sequence
from itertools import accumulate, cycle, islice
from operator import mul

import numpy as np

from engine.runtime.speculation.hit_rate import HitRate

# How many of the latest tokens are searched.
WINDOW = 1 << 16
# A search is content with a match of this many tokens.
LONGEST = 32
# For matches of 1, 2 to 3, 4 to 7... tokens, until a reply has shown its own.
_USUAL_HIT_RATES = 0.2, 0.4, 0.6, 0.75, 0.85, 0.92
_USUAL_AFTER_EDITS = 0.8
# A match of _QUOTE tokens with the prompt is looked for again within _NEAR tokens of where it
# breaks off, unless there is one of _SURE tokens elsewhere.
_QUOTE, _NEAR, _SURE = 4, 4, 8
# Stands for a token that is never drafted, such as an image's.
_OTHER = sys.maxunicode


class Lookup:
    """Tokens are kept as characters, so that `str.rfind` searches them and no index is built.

    It scores its guess at every token, drafted or not. So knowing when to draft costs no step.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._rates = [HitRate(rate) for rate in _USUAL_HIT_RATES]
        self._resumed_rate = HitRate(_USUAL_AFTER_EDITS)
        self._end, self._length, self._is_resumed = 0, 0, False  # of the match
        self._seen = 0
        self._restart(tokens)

    def follow(self, tokens: Sequence[int]) -> None:
        """Take the same sequence, grown by any number of tokens."""
        if len(tokens) - self._seen > LONGEST or len(self._text) >= 2 * WINDOW:
            self._restart(tokens)
        for token in tokens[self._seen :]:
            self._append(chr(min(token, _OTHER)))
        self._seen = len(tokens)

    def draft(self, most: int) -> list[int]:
        """A match that runs into the end of the text has found a loop, and goes round it."""
        if not self._length:
            return []
        tokens = list(map(ord, islice(cycle(self._text[self._end : self._end + most]), most)))
        return tokens[: tokens.index(_OTHER)] if _OTHER in tokens else tokens

    def chances(self, most: int) -> list[float]:
        """For each token of the draft, that it and all before it are right."""
        lengths = range(self._length, self._length + len(self.draft(most)))
        return list(accumulate((self._rate(length).value for length in lengths), mul))

    def _rate(self, length: int) -> HitRate:
        if self._is_resumed and length < _SURE:
            return self._resumed_rate
        return self._rates[min(length, LONGEST).bit_length() - 1]

    def _restart(self, tokens: Sequence[int]) -> None:
        codes = np.minimum(np.array(tokens[-WINDOW:], "<i4").view("<u4"), _OTHER)
        self._text = codes.tobytes().decode("utf-32-le", "surrogatepass")
        self._seen, self._given = len(tokens), len(self._text)
        self._broke_off: int | None = None
        self._search()

    def _append(self, character: str) -> None:
        hit = self._length > 0 and self._text[self._end] == character
        self._text += character
        if self._length:
            self._rate(self._length).note(hit)
        if hit:
            self._end, self._length = self._end + 1, self._length + 1
        else:
            if (self._length >= _QUOTE or self._is_resumed) and self._end < self._given:
                self._broke_off = self._end
            self._search()
        if self._broke_off is not None and self._length < _SURE:
            self._resume(character, self._broke_off)

    def _resume(self, character: str, start: int) -> None:
        """After an edit, a quotation goes on about where it broke off."""
        found = self._text.find(character, start, min(start + _NEAR, self._given))
        if found >= 0:
            self._end, self._length, self._is_resumed = found + 1, 1, True
            self._broke_off = None

    def _search(self) -> None:
        """Find the latest of the longest matches. A longer one lies no later, so it is one pass."""
        text, end, length = self._text, len(self._text) - 1, 0
        while length < LONGEST and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        self._end, self._length, self._is_resumed = end, length, False

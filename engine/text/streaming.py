"""From a stream of tokens to a stream of text that is safe to show."""

import codecs
from collections.abc import Iterable

from engine.errors import EngineError
from engine.text.tokenizer import Tokenizer


class Detokenizer:
    """Yields whole characters, and no control tokens. Bytes that are not UTF-8 become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, *, continues: bool = False) -> None:
        """`continues`: the tokens go on from other text, so a leading space is real."""
        self._tokenizer = tokenizer
        self._hidden = tokenizer.control_ids
        self._drop_space = tokenizer.adds_space and not continues
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        data = b"" if token in self._hidden else self._tokenizer.token_bytes(token)
        if data and self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def finish(self) -> str:
        """What an unfinished last character comes to."""
        return self._utf8.decode(b"", final=True)


class StopMatcher:
    """Passes text on up to the first stop string to be completed, however the text is cut up.

    Of stops that end at the same character, the longest counts.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._searches = [_Search(stop) for stop in sorted(set(stops), key=len, reverse=True)]
        self._held = ""
        self.stopped: str | None = None  # the stop that was found

    def push(self, text: str) -> str:
        """Return the text that can no longer be part of a stop."""
        if self.stopped is not None:
            return ""
        pending = self._held + text
        for end, character in enumerate(text, len(self._held) + 1):
            for search in self._searches:
                if search.advance(character):
                    self.stopped, self._held = search.stop, ""
                    return pending[: end - len(search.stop)]
        safe = len(pending) - max((search.matched for search in self._searches), default=0)
        self._held = pending[safe:]
        return pending[:safe]

    def finish(self) -> str:
        """The text held back, once nothing can continue it. Later text is searched afresh."""
        for search in self._searches:
            search.matched = 0
        held, self._held = self._held, ""
        return held


class _Search:
    """Knuth, Morris and Pratt's search: constant time a character, on average."""

    def __init__(self, stop: str) -> None:
        if not stop:
            raise EngineError("A stop string is empty. Give it some text, or leave it out.")
        self.stop = stop
        self.matched = 0
        # For each length matched, what is still matched once its first character is given up.
        self._fallback = [0, 0]
        for character in stop[1:]:
            self.advance(character)
            self._fallback.append(self.matched)
        self.matched = 0

    def advance(self, character: str) -> bool:
        while self.matched and self.stop[self.matched] != character:
            self.matched = self._fallback[self.matched]
        self.matched += self.stop[self.matched] == character
        return self.matched == len(self.stop)

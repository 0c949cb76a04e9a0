"""Reads text that is still arriving, as if all of it were there.

A method yields when it needs more text, so a parser is plain code joined by `yield from`. Only what
may be the beginning of a marker is ever looked at twice, so the time is linear.
"""

import json
import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

# A control token is read as a lone surrogate, which decoded text never holds. So a model that only
# quotes a token's spelling has written text.
FIRST_CONTROL = 0xD800
CONTROLS = "\ud800-\udfff"

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_IN_CONTAINER = re.compile(rf'[^"{{}}\[\]<`{CONTROLS}]*')
_SCALAR = re.compile(r"[\w.+-]*")
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._record: list[str] | None = None

    def feed(self, text: str, *, last: bool = False) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def drop_unread(self) -> None:
        """While a method waits, that is at most the beginning of a marker."""
        self._at = len(self._text)

    def start_record(self) -> None:
        """Keep what is read from here on, in case it turns out to be ordinary text."""
        self._record = []

    def end_record(self) -> str:
        record, self._record = self._record, None
        return "".join(record or ())

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def sees(self, *markers: str) -> Reading[str]:
        """The marker that comes next, if any."""
        while True:
            match = _finder(markers, self._ended).match(self._text, self._at)
            if match is None or match.lastgroup == "whole":
                return match[0] if match else ""
            yield

    def take(self, *markers: str) -> Reading[str]:
        marker = yield from self.sees(*markers)
        return self._advance(self._at + len(marker))

    def take_word(self, *markers: str) -> Reading[str]:
        """White space before it is read in any case."""
        yield from self.space()
        return (yield from self.take(*markers))

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text on up to the first marker, which is returned unread, or to the end."""
        while True:
            match = _finder(markers, self._ended).search(self._text, self._at)
            if passed := self._advance(match.start() if match else len(self._text)):
                sink(passed)
            if match is None or match.lastgroup == "whole":
                return match[0] if match else ""
            yield

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """`characters` matches any number of characters of one class."""
        parts: list[str] = []
        yield from self._pass_run(characters, parts.append)
        return "".join(parts)

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def json_value(self, sink: Sink) -> Reading[None]:
        """Pass on one value unchecked. If its brackets stay open, it ends where markup begins."""
        if (yield from self.peek()) not in ('"', "{", "["):
            yield from self._pass_run(_SCALAR, sink)
            return
        depth = 0
        while (character := (yield from self.peek())) in ('"', "{", "[", "}", "]"):
            sink(self._advance(self._at + 1))
            if character == '"':
                yield from self._rest_of_string(sink)
            else:
                depth += 1 if character in "{[" else -1
            if depth == 0:
                return
            yield from self._pass_run(_IN_CONTAINER, sink)

    def _rest_of_string(self, sink: Sink) -> Reading[None]:
        """Models write line breaks and tabs as they are, which no client's JSON parser takes."""
        while True:
            yield from self._pass_run(_IN_STRING, lambda text: sink(text.translate(_ESCAPES)))
            found = yield from self.take('"', "\\")
            sink(found)
            if found != "\\":
                return
            if (yield from self.peek()):
                sink(self._advance(self._at + 1))

    def _pass_run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        while True:
            match = characters.match(self._text, self._at)
            if match and match[0]:
                sink(self._advance(match.end()))
            if self._at < len(self._text) or self._ended:
                return
            yield

    def _advance(self, end: int) -> str:
        passed, self._at = self._text[self._at : end], end
        if self._record is not None:
            self._record.append(passed)
        return passed


@lru_cache(maxsize=512)
def _finder(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Matches a whole marker or, while more may come, an end of the text that may begin one."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    if ended:
        return re.compile(f"(?P<whole>{whole})")
    beginnings = {marker[:length] for marker in markers for length in range(1, len(marker))}
    unfinished = "|".join(map(re.escape, sorted(beginnings)))
    return re.compile(rf"(?:{unfinished}|)\Z|(?P<whole>{whole})")

"""Reads Gemma 4's arguments as JSON. Keys are bare, and strings unescaped between two markers."""

import re

from engine.replies.formats import to_json
from engine.replies.scanner import CONTROLS, Reading, Scanner, Sink
from engine.replies.values import ANY_TYPE, typed_json

_KEY = re.compile(rf"[^:,{{}}<{CONTROLS}]*")
_VALUE = re.compile(rf"[^,}}\]<{CONTROLS}]*")


def read_object(scanner: Scanner, quote: str, write: Sink) -> Reading[None]:
    """At its brace. If its brackets stay open, it ends unfinished where markup begins."""
    brackets: list[str] = []
    is_key, comma = False, ""
    while True:
        mark = yield from scanner.take_word("{", "[", "}", "]", ",", ":")
        if mark in ("}", "]"):
            write(mark)
            brackets.pop()
            is_key, comma = False, ""
            if not brackets:
                return
        elif mark == ",":  # held back, in case nothing follows it
            is_key, comma = brackets[-1] == "{", ", "
        elif mark == ":":
            write(": ")
            is_key = False
        else:
            write(comma + mark)
            comma = ""
            if mark:
                brackets.append(mark)
                is_key = mark == "{"
            elif not (yield from _scalar(scanner, quote, is_key, write)):
                return


def _scalar(scanner: Scanner, quote: str, is_key: bool, write: Sink) -> Reading[bool]:
    """A string streams. Return whether there was a whole key or value."""
    if (yield from scanner.take(quote)):
        write('"')
        yield from scanner.until((quote,), lambda text: write(to_json(text)[1:-1]))
        closed = bool((yield from scanner.take(quote)))
        write('"' * closed)
        return closed
    if (yield from scanner.peek()) == '"':  # the model has slipped into JSON
        yield from scanner.json_value(write)
        return True
    if word := (yield from scanner.run(_KEY if is_key else _VALUE)).strip():
        write(to_json(word) if is_key else typed_json(word, ANY_TYPE))
    return bool(word)

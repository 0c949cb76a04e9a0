"""Reads tool calls as a row of the table lays them out."""

import json
import re
from collections.abc import Mapping

from engine.replies.bare_keys import read_object
from engine.replies.formats import QUOTED, ToolFormat, to_json, words
from engine.replies.output import Output, without_controls
from engine.replies.scanner import CONTROLS, Reading, Scanner
from engine.replies.syntax import Syntax
from engine.replies.values import Schema, allowed_types, typed_json

_NAME = re.compile(rf'[^\s<>"`{{\[{CONTROLS}]*')
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("name", "type", "id", *_ARGUMENT_KEYS)


def tool_name(written: str, tools: Mapping[str, Schema]) -> str:
    """Some models write `functions.NAME` or `functions.NAME:3`."""
    if written in tools:
        return written
    name, colon, number = written.removeprefix("functions.").rpartition(":")
    return name if colon and number.isdecimal() else name + colon + number


class CallReader:
    """A call begins once its name is certain. What fails before that is given back as text."""

    def __init__(
        self,
        row: ToolFormat,
        syntax: Syntax,
        tools: Mapping[str, Schema],
        scanner: Scanner,
        output: Output,
    ) -> None:
        def read(layout: str) -> tuple[str, ...]:
            return tuple(map(syntax.as_read, words(layout)))

        self._row, self._tools, self._scanner, self._output = row, tools, scanner, output
        self.openers = tuple(map(syntax.as_read, row.openers))
        # Llama 3 writes a call with no marker, and small models often forget theirs.
        self.bare_openers = ("{", "[") if row.is_object else ()
        self._cut_short = False
        self._in_markup = False  # a call is being read, or was the last thing read
        head, neck, tail = row.call_parts
        before, after = row.section_parts
        self._head, self._neck, self._tail = read(before) + read(head), read(neck), read(tail)
        self._quote = row.quote and syntax.as_read(row.quote)
        self._id_marker = row.id_marker and syntax.as_read(row.id_marker)
        self._closers = self._tail + read(after)
        if row.is_object:
            self._closers = (*read(tail[1:]), "]", *(f"</{each[1:]}" for each in row.other_openers))
        if row.argument:
            opening, middle, closing = row.argument_parts
            before_flag, _, after_flag = middle.partition(QUOTED)
            self._key_opening, self._key_closing = syntax.as_read(opening), read(before_flag)
            self._flag_closing = read(after_flag)
            self._value_on_own_line = middle.endswith("\n")
            self._value_closings = (syntax.as_read(closing.rstrip()), *read(closing))

    def read(self) -> Reading[None]:
        """At an opener, or at the brace with which a reply begins."""
        scanner = self._scanner
        self._in_markup = bool((yield from scanner.sees(*self.openers)))
        scanner.start_record()
        called = yield from (self._objects() if self._row.is_object else self._named_call())
        if called:
            while (yield from scanner.take_word(*self._closers)):
                pass
        elif not self._in_markup or (yield from self._meant()):
            self._in_markup = False
            self._output.text(scanner.end_record())

    def cut(self) -> None:
        """The text ends where the model did not mean to end, perhaps in the middle of a marker."""
        self._cut_short = True
        if self._in_markup:
            self._scanner.drop_unread()

    def _start(self, name: str) -> None:
        self._in_markup = True
        self._scanner.end_record()
        self._output.start_call(name)

    def _named_call(self) -> Reading[bool]:
        scanner, found = self._scanner, ""
        for word in self._head:
            found = yield from scanner.take_word(word)
        if not found:
            return False
        yield from scanner.space()
        name = tool_name((yield from scanner.run(_NAME)), self._tools)
        if self._id_marker and (yield from scanner.take_word(self._id_marker)):
            yield from scanner.space()
            yield from scanner.run(_NAME)
        for word in self._neck:
            if not (yield from scanner.take_word(word)):
                return False
        yield from scanner.space()
        following = (self._key_opening if self._row.argument else "{", *self._tail)
        if not (name and (yield from scanner.sees(*following))):
            return False
        self._start(name)
        if self._row.argument:
            yield from self._tagged_arguments(name)
        elif self._quote and (yield from scanner.sees("{")):
            yield from read_object(scanner, self._quote, self._output.arguments)
        else:
            yield from self.json_arguments()
        return True

    def json_arguments(self) -> Reading[None]:
        yield from self._scanner.space()
        if (yield from self._scanner.peek()) == "{":
            yield from self._scanner.json_value(self._output.arguments)
        elif (yield from self._meant()):
            self._output.arguments("{}")

    def _meant(self) -> Reading[bool]:
        """Arguments that were cut short stay unfinished, so that nobody runs half a call."""
        return bool((yield from self._scanner.peek())) or not self._cut_short

    # Arguments between tags

    def _tagged_arguments(self, name: str) -> Reading[None]:
        scanner, write = self._scanner, self._output.arguments
        write("{")
        comma = ""
        while (yield from scanner.take_word(self._key_opening)):
            parts: list[str] = []
            yield from scanner.until(self._key_closing[:1], parts.append)
            for word in self._key_closing:
                yield from scanner.take_word(word)
            key = "".join(parts).strip()
            write(f"{comma}{to_json(key)}: ")
            comma = ", "
            types = allowed_types(self._tools.get(name, {}), key)
            if self._flag_closing:
                # The model's word decides where the schema leaves a choice.
                if (yield from scanner.take("true", "false")) == "true" and "string" in types:
                    types = frozenset({"string"})
                yield from scanner.take_word(*self._flag_closing)
            if not (yield from self._value(types)):
                return
        if (yield from scanner.sees(*self._tail)) or not self._cut_short:
            write("}")

    def _value(self, types: frozenset[str]) -> Reading[bool]:
        """A string streams. Return whether the value came to its end."""
        scanner, write = self._scanner, self._output.arguments
        parts: list[str] = []
        streams = types == {"string"}
        sink = (lambda text: write(to_json(text)[1:-1])) if streams else parts.append
        write('"' * streams)
        if self._value_on_own_line:
            yield from scanner.take("\n")
        while closing := (yield from scanner.until(self._value_closings, sink)):
            yield from scanner.take(closing)
            space = yield from scanner.space()
            follows = yield from scanner.sees(self._key_opening, *self._tail)
            if follows or not (yield from scanner.peek()):
                write('"' if streams else typed_json(without_controls("".join(parts)), types))
                return True
            # The tag was part of the value. A last newline may frame the real one.
            framing = space[-1:] == "\n" and self._value_on_own_line
            if framing and (yield from scanner.sees(self._value_closings[-1])):
                space = space[:-1]
            sink(closing + space)
        write("" if streams else to_json("".join(parts))[:-1])
        return False

    # Calls that are JSON objects

    def _objects(self) -> Reading[bool]:
        scanner = self._scanner
        announced = bool((yield from scanner.take(*self.openers)))
        yield from scanner.take_word("[")
        while (yield from self._object(announced)):
            yield from scanner.take_word(",", ";")
            yield from scanner.space()
            if (yield from scanner.peek()) != "{":
                return True
            scanner.start_record()
        return False

    def _object(self, announced: bool) -> Reading[bool]:
        """Unless a marker announced it, only a known tool with arguments makes it a call."""
        scanner = self._scanner
        if not (yield from scanner.take_word("{")):
            return False
        name, arguments, started = "", None, False
        while (key := (yield from self._key())) is not None:
            if not (announced or started or key in _CALL_KEYS):
                return False  # at once, so that an answer in JSON streams
            known = name in self._tools or (announced and bool(name))
            if key in _ARGUMENT_KEYS and known and not started and (yield from scanner.sees("{")):
                self._start(name)
                started = True
                yield from self.json_arguments()
            else:
                value = yield from self._whole_value()
                if key == "name" and not started:
                    name = _string(value) or ""
                elif key in _ARGUMENT_KEYS:
                    arguments = "{}" if value == "null" else _string(value) or value
            yield from scanner.take_word(",")
        closed = yield from scanner.take_word("}")
        if started:
            return True
        if not (closed and name and (announced or (name in self._tools and arguments))):
            return False
        self._start(name)
        self._output.arguments(arguments or "{}")
        return True

    def _key(self) -> Reading[str | None]:
        scanner = self._scanner
        yield from scanner.space()
        if (yield from scanner.peek()) != '"':
            return None
        key = _string((yield from self._whole_value()))
        if not (yield from scanner.take_word(":")):
            return None
        yield from scanner.space()
        return key

    def _whole_value(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._scanner.json_value(parts.append)
        return "".join(parts)


def _string(written: str) -> str | None:
    try:
        return without_controls(json.loads(written, strict=False)) if written[:1] == '"' else None
    except ValueError:
        return None

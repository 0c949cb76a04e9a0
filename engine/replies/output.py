"""Collects what a parser finds, without control tokens or the white space that frames its parts."""

import re
import secrets

from engine.replies.pieces import Piece, Reasoning, Text, ToolArguments, ToolCallStart
from engine.replies.scanner import CONTROLS

_CONTROL = re.compile(f"[{CONTROLS}]")


def without_controls(text: str) -> str:
    return text if text.isascii() else _CONTROL.sub("", text)


class Output:
    def __init__(self, hold_space: bool) -> None:
        """`hold_space`: a call may follow text, and then the white space between them goes."""
        self._hold_space = hold_space
        self._found: list[tuple[type[Piece], ToolCallStart | None, list[str]]] = []
        self._space: list[str] = []  # held until more of the same kind follows
        self._trims = False
        self._begun: set[type[Piece]] = set()
        self._call: ToolCallStart | None = None

    def text(self, text: str) -> None:
        self._prose(Text, text, self._hold_space)

    def reasoning(self, text: str) -> None:
        self._prose(Reasoning, text, True)

    def boundary(self) -> None:
        """A part of the reply ends here, and another may begin."""
        self._space, self._trims = [], True

    def end_text(self) -> None:
        """White space at the very end is the answer's own."""
        self._add(Text, "".join(self._space))
        self._space = []

    def start_call(self, name: str) -> None:
        self.boundary()
        index = self._call.index + 1 if self._call else 0
        self._call = ToolCallStart(index, f"call_{secrets.token_hex(12)}", name)
        self._found.append((ToolCallStart, self._call, []))

    def arguments(self, text: str) -> None:
        self._add(ToolArguments, without_controls(text))

    def take(self) -> list[Piece]:
        pieces: list[Piece] = []
        for kind, call, parts in self._found:
            text = "".join(parts)
            if kind is Text or kind is Reasoning:
                pieces.append(Text(text) if kind is Text else Reasoning(text))
            elif call:
                pieces.append(call if kind is ToolCallStart else ToolArguments(call.index, text))
        self._found = []
        return pieces

    def _prose(self, kind: type[Piece], text: str, hold_space: bool) -> None:
        text = without_controls(text)
        if self._trims:
            if not (text := text.lstrip()):
                return
            self._trims = False
            if kind in self._begun:
                text = "\n\n" + text
        if body := text.rstrip() if hold_space else text:
            self._add(kind, "".join(self._space) + body)
            self._space = []
            self._begun.add(kind)
        if len(body) < len(text):
            self._space.append(text[len(body) :])

    def _add(self, kind: type[Piece], text: str) -> None:
        if not text:
            return
        if self._found and self._found[-1][0] is kind:
            self._found[-1][2].append(text)
        else:
            self._found.append((kind, self._call, [text]))

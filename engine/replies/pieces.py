"""The parts of a reply, as they stream."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallStart:
    index: int  # counts the reply's calls from 0
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class ToolArguments:
    """A call's pieces follow its start with no other piece between, and join to JSON text."""

    index: int
    text: str


Piece: TypeAlias = Text | Reasoning | ToolCallStart | ToolArguments

"""For the APIs whose answer is a series of blocks, each opened, filled and closed in turn."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from engine.api.events import Event, Finish, Reasoning, Text, ToolArguments, ToolCallStart
from engine.server.body import Json
from engine.server.generation import Frame, Generation, Reply

Kind: TypeAlias = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> Json:
        """A call's. They are empty if it was cut short."""
        try:
            arguments = json.loads(self.text, parse_constant=str)
        except (ValueError, RecursionError):
            return {}
        return arguments if isinstance(arguments, dict) else {}


class BlocksReply(Reply):
    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self.blocks: list[Block] = []

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Frame]: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> Iterator[Frame]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Frame]: ...

    def take(self, choice: int, event: Event) -> Iterator[Frame]:
        match event:
            case Reasoning(text):
                yield from self._extend("reasoning", text)
            case Text(text):
                yield from self._extend("text", text)
            case ToolCallStart(_, id, name):
                yield from self._open(Block(len(self.blocks), "call", id, name))
            case ToolArguments(_, text):
                yield from self._extend("call", text)
            case Finish(reason) if self.blocks:
                self.blocks[-1].cut_short = reason in ("max_tokens", "context")
                yield from self.closed(self.blocks[-1])

    def _open(self, block: Block) -> Iterator[Frame]:
        if self.blocks:
            yield from self.closed(self.blocks[-1])
        self.blocks.append(block)
        yield from self.opened(block)

    def _extend(self, kind: Kind, text: str) -> Iterator[Frame]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(Block(len(self.blocks), kind))
        self.blocks[-1].pieces.append(text)
        yield from self.extended(self.blocks[-1], text)

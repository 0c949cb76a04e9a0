"""One model's rows of the table, with what its vocabulary makes of their markers."""

import re
from collections.abc import Mapping
from dataclasses import astuple

from engine.replies.formats import CHANNELS, ReasoningFormat, ToolFormat
from engine.replies.scanner import FIRST_CONTROL


class Syntax:
    def __init__(
        self,
        tools: ToolFormat | None = None,
        reasoning: ReasoningFormat | None = None,
        added_tokens: Mapping[int, str] | None = None,
        control_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.tools = tools
        self.reasoning = reasoning
        self.has_channels = reasoning is CHANNELS
        layouts = " ".join(
            str(field) for row in (tools, reasoning) if row for field in astuple(row)
        )
        # By their spelling, the markers that are single tokens.
        self.tokens = {
            spelling: id
            for id, spelling in (added_tokens or {}).items()
            if spelling in layouts and (id in control_ids or re.fullmatch(r"<.+>|\[.+\]", spelling))
        }
        controls = [id for id in self.tokens.values() if id in control_ids]
        # The character that the parser is given for each of those that is a control token.
        self.stand_ins = {id: chr(FIRST_CONTROL + number) for number, id in enumerate(controls)}
        spellings = map(re.escape, sorted(self.tokens, key=len, reverse=True))
        self._token = re.compile(f"({'|'.join(spellings) or '(?!)'})")

    def split(self, layout: str) -> list[str | int]:
        """Text, and the ids of the markers that are single tokens."""
        return [self.tokens.get(part, part) for part in self._token.split(layout) if part]

    def as_read(self, layout: str) -> str:
        """The layout as the parser gets it from the model."""
        return self._token.sub(lambda m: self.stand_ins.get(self.tokens[m[0]], m[0]), layout)

"""From a reply's tokens to its pieces."""

from collections.abc import Mapping, Sequence

from engine.replies.formats import Phase
from engine.replies.parser import ReplyParser
from engine.replies.pieces import Piece, Text, ToolCallStart
from engine.replies.syntax import Syntax
from engine.replies.values import Schema
from engine.text.streaming import Detokenizer, StopMatcher
from engine.text.tokenizer import Tokenizer


class ReplyReader:
    """Stop strings count in the answer's text, and not in reasoning or a call's arguments."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        syntax: Syntax,
        *,
        continues: bool,
        phase: Phase = "answer",
        tools: Mapping[str, Schema] | None = None,
        one_call: bool = False,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, continues=continues)
        self._stand_ins = syntax.stand_ins
        self._parser = ReplyParser(syntax, tools, phase, continues=continues)
        self._stops = StopMatcher(stops)
        self._one_call = one_call
        self.reasoning_tokens = 0
        self.has_enough = False  # a stop string has come, or a call too many

    @property
    def stop(self) -> str | None:
        return self._stops.stopped

    def push(self, token: int) -> list[Piece]:
        stand_in = self._stand_ins.get(token)
        text = self._detokenizer.finish() + stand_in if stand_in else self._detokenizer.push(token)
        was_reasoning = self._parser.is_reasoning
        pieces = self._parser.push(text)
        self.reasoning_tokens += was_reasoning or self._parser.is_reasoning
        return self._limit(pieces)

    def finish(self, cut_short: bool) -> list[Piece]:
        pieces = self._parser.push(self._detokenizer.finish())
        return self._limit(pieces + self._parser.finish(cut_short=cut_short)) + self._held_text()

    def _limit(self, pieces: list[Piece]) -> list[Piece]:
        passed: list[Piece] = []
        for piece in pieces:
            if isinstance(piece, Text):
                if text := self._stops.push(piece.text):
                    passed.append(Text(text))
                self.has_enough = self.stop is not None
            elif isinstance(piece, ToolCallStart) and self._one_call and piece.index:
                passed += self._held_text()
                self.has_enough = True
            else:
                passed += (*self._held_text(), piece)
            if self.has_enough:
                break
        return passed

    def _held_text(self) -> list[Piece]:
        return [Text(text)] if (text := self._stops.finish()) else []

"""Sorts a reply into reasoning, text and tool calls as it streams, however it is cut up."""

import re
from collections.abc import Mapping

from engine.replies.calls import CallReader, tool_name
from engine.replies.formats import Phase, ReasoningFormat
from engine.replies.output import Output
from engine.replies.pieces import Piece
from engine.replies.scanner import CONTROLS, Reading, Scanner
from engine.replies.syntax import Syntax
from engine.replies.values import Schema

_IS_CONTROL = re.compile(f"[{CONTROLS}]").fullmatch
_RECIPIENT = re.compile(rf"\bto=([^\s<{CONTROLS}]+)")
_CHANNEL = re.compile(r"\b(analysis|commentary|final)\b")
_HEADER_WORDS = re.compile(r"\A(?:\s*(?:assistant|analysis|commentary|final)\b)*")


class ReplyParser:
    def __init__(
        self,
        syntax: Syntax,
        tools: Mapping[str, Schema] | None = None,
        phase: Phase = "start",
        *,
        continues: bool = False,
    ) -> None:
        """`tools` gives each tool's parameters. Without any, calls are left as text.

        `continues`: the prompt holds the first words of the reasoning or the answer.
        """
        self._continues = continues
        self._syntax, self._tools = syntax, tools or {}
        self._scanner = Scanner()
        self._output = Output(hold_space=bool(tools))
        self._calls = None
        if tools and syntax.tools:
            self._calls = CallReader(syntax.tools, syntax, tools, self._scanner, self._output)
        self.is_reasoning = phase == "reasoning"
        self._reading = self._messages(phase) if syntax.has_channels else self._reply(phase)
        self._cut_short = False

    def push(self, text: str) -> list[Piece]:
        self._scanner.feed(text)
        next(self._reading, None)
        return self._output.take()

    def finish(self, *, cut_short: bool = False) -> list[Piece]:
        """What was held back. `cut_short`: the model would have gone on."""
        self._cut_short = cut_short
        if self._calls and cut_short:
            self._calls.cut()
        self._scanner.feed("", last=True)
        next(self._reading, None)
        return self._output.take()

    def _reply(self, phase: Phase) -> Reading[None]:
        scanner, output, calls = self._scanner, self._output, self._calls
        if self._syntax.reasoning and phase != "answer":
            yield from self._reasoning(self._syntax.reasoning, phase == "reasoning")
        if calls and calls.bare_openers and not (self._continues and phase == "answer"):
            output.text((yield from scanner.space()))
            if (yield from scanner.sees(*calls.bare_openers)):
                yield from calls.read()
        while (yield from scanner.until(calls.openers if calls else (), output.text)) and calls:
            yield from calls.read()
        output.end_text()

    def _reasoning(self, row: ReasoningFormat, begun: bool) -> Reading[None]:
        scanner, output = self._scanner, self._output
        opening, closing = self._syntax.as_read(row.opening), self._syntax.as_read(row.closing)
        space = yield from scanner.space()
        if not ((yield from scanner.take(opening)) or begun):
            output.text(space)
            return
        # A call's control token is never quoted, so it also ends the reasoning.
        openers = filter(_IS_CONTROL, self._calls.openers if self._calls else ())
        self.is_reasoning = True
        if self._continues:
            output.reasoning(space)
        else:
            output.boundary()
        yield from scanner.until((closing, *openers), output.reasoning)
        yield from scanner.take(closing)
        output.boundary()
        self.is_reasoning = False

    def _messages(self, phase: Phase) -> Reading[None]:
        """gpt-oss's: `<|start|>`, a header, `<|message|>`, the body and `<|end|>`, many times."""
        scanner, output, as_read = self._scanner, self._output, self._syntax.as_read
        channel, body = as_read("<|channel|>"), as_read("<|message|>")
        ends = tuple(map(as_read, ("<|end|>", "<|start|>", "<|call|>", "<|return|>")))
        while True:
            if phase == "start":
                parts: list[str] = []
                found = yield from scanner.until((body, *ends), parts.append)
                yield from scanner.take(body)
                output.boundary()
                phase = yield from self._after_header("".join(parts), channel, found == body)
            self.is_reasoning = phase == "reasoning"
            sink = output.reasoning if self.is_reasoning else output.text
            if not (yield from scanner.until((channel, *ends), sink)):
                break
            yield from scanner.take(*ends)
            phase = "start"
        if not self.is_reasoning:
            output.end_text()

    def _after_header(self, header: str, channel: str, has_body: bool) -> Reading[Phase]:
        """What the body is. Anything doubtful is reasoning, which keeps it out of the answer."""
        recipient = _RECIPIENT.search(header)
        addressed = recipient is not None and recipient[1] != "assistant"
        if recipient and addressed and self._calls:
            name = tool_name(recipient[1], self._tools)
            if has_body and name and (name in self._tools or name != recipient[1]):
                self.is_reasoning = False
                self._output.start_call(name)
                yield from self._calls.json_arguments()
                return "reasoning"
        _, *named = header.split(channel)
        channels = _CHANNEL.findall(" ".join(named))
        is_preamble = channels == ["commentary"] and len(named) == 1
        # Without a body, the words after the channel's name are the message.
        is_final = channels[-1 if has_body else 0 :][:1] == ["final"]
        is_answer = not addressed and (not named or is_preamble or is_final)
        if not has_body and not (
            named and self._cut_short and not (yield from self._scanner.peek())
        ):
            words = _HEADER_WORDS.sub("", header.replace(channel, " "))
            (self._output.text if is_answer else self._output.reasoning)(words)
        return "answer" if is_answer else "reasoning"

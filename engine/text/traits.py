"""What a chat template can do, found by rendering small conversations with it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from engine.errors import EngineError
from engine.replies.formats import (
    CHANNELS,
    HARMONY,
    HERMES,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
    ToolFormat,
    to_json,
)
from engine.text.chat_template import ChatTemplate

Message = dict[str, Any]

_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_TOOL = {"name": "probe", "description": "(tool)", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]
_SYSTEM: Message = {"role": "system", "content": "(first)"}
_USER: Message = {"role": "user", "content": "(user)"}
_REPLY: Message = {"role": "assistant", "content": "(reply)"}


class Traits:
    def __init__(self, template: ChatTemplate, added_tokens: Mapping[int, str]) -> None:
        self._template = template
        self._tokens = frozenset(added_tokens.values())

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        source = self._template.source
        for row in REASONING_FORMATS:
            if row.opening in source or row.closing in source or row.opening in self._tokens:
                return row
        return None

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """None if the template writes calls in a way that the table lacks."""
        source = self._template.source
        shown = "".join(self._round(self.null_content, self.text_arguments).split())
        for row in TOOL_FORMATS:
            # DeepSeek's own template ends a section only if it has several calls.
            written = "".join(row.write([_call(0)]).removesuffix(row.section_parts[1]).split())
            if row.evidence in source if row.evidence else written in shown:
                return row
        if self.writes_calls:
            return None
        # It may still name the marker, or else the vocabulary may have it.
        for known in (source, self._tokens):
            for row in TOOL_FORMATS:
                if row.openers[0] in known and row is not HARMONY:
                    return row
        return HERMES

    @cached_property
    def keeps_later_system(self) -> bool:
        """Whether a system message can come later, and stays where it is."""
        text = self._render([_SYSTEM, _USER, _SYSTEM | {"content": "(later)"}, _REPLY, _USER])
        return 0 <= text.find("(first)") < text.find("(user)") < text.find("(later)")

    @cached_property
    def keeps_system(self) -> bool:
        return "(first)" in self._render([_SYSTEM, _USER]) or not self._chats

    @cached_property
    def keeps_system_after_results(self) -> bool:
        """Mistral Nemo's writes it into the last message, and only if that is the user's."""
        asked = {**_REPLY, "tool_calls": [_call(0, self.text_arguments)]}
        text = self._render([_SYSTEM, _USER, asked, _result(0)], tools=_TOOLS)
        return "(first)" in text if text else self.keeps_system

    @cached_property
    def needs_alternation(self) -> bool:
        return self._chats and not self._render([_USER, _USER])

    @cached_property
    def needs_text_defaults(self) -> bool:
        """Whether it fails on a parameter with choices and a default that is no string."""
        parameters = {**_PARAMETERS, "properties": {"key": {"enum": [1, 2], "default": 1}}}
        tool = {"type": "function", "function": {**_TOOL, "parameters": parameters}}
        return not self._render([_USER], tools=[tool])

    @cached_property
    def lists_tools(self) -> bool:
        return "(tool)" in self._render([_USER], tools=_TOOLS)

    @cached_property
    def needs_whole_tools(self) -> bool:
        """Whether it fails on a tool with no description or parameters."""
        return not self._render([_USER], tools=[{"type": "function", "function": {"name": "a"}}])

    @cached_property
    def text_arguments(self) -> bool:
        """Whether it takes a call's arguments as JSON text only."""
        return not self._shows_call(False) and self._shows_call(True)

    @cached_property
    def writes_calls(self) -> bool:
        return self._shows_call(self.text_arguments)

    @cached_property
    def null_content(self) -> bool:
        """Whether calls with no text need None as their content. Others would print "None"."""
        with_none, with_empty = (self._round(null, self.text_arguments) for null in (True, False))
        return "(value0)" in with_none and (
            "(value0)" not in with_empty or len(with_none) < len(with_empty)
        )

    @cached_property
    def writes_calls_after_text(self) -> bool:
        return "(value0)" in self._round_with_text

    @cached_property
    def puts_text_after_results(self) -> bool:
        """Gemma 4's does, and then ends the turn that the model is to go on with."""
        return 0 <= self._round_with_text.find("(result0)") < self._round_with_text.find("(reply)")

    @cached_property
    def writes_several_calls(self) -> bool:
        text = self._round(self.null_content, self.text_arguments, calls=2)
        return "(value0)" in text and "(value1)" in text

    @cached_property
    def numbers_calls(self) -> bool:
        """Whether a call in a later turn and its result both show the id `functions.NAME:1`."""
        messages = [_USER]
        for number in range(2):
            id = f"functions.probe:{number}"
            call = _call(number, self.text_arguments) | {"id": id}
            messages.append({**_REPLY, "tool_calls": [call]})
            messages.append(_result(number) | {"tool_call_id": id})
        return self._render(messages, tools=_TOOLS).count("functions.probe:1") == 2

    @cached_property
    def writes_results(self) -> bool:
        """A template that knows nothing of tools may show any role, but its model knows none."""
        knows_tools = self.lists_tools or self.writes_calls
        return knows_tools and "(result0)" in self._round(self.null_content, self.text_arguments)

    @property
    def reasoning_key(self) -> str:
        return "thinking" if self.reasoning_format is CHANNELS else "reasoning_content"

    @cached_property
    def _chats(self) -> bool:
        """Some templates render nothing without tools."""
        return bool(self._render([_USER]))

    @cached_property
    def _round_with_text(self) -> str:
        asked = {**_REPLY, "tool_calls": [_call(0, self.text_arguments)]}
        return self._render([_USER, asked, _result(0)], tools=_TOOLS)

    def _shows_call(self, as_text: bool) -> bool:
        return any("(value0)" in self._round(null, as_text) for null in (False, True))

    def _round(self, null: bool, as_text: bool, calls: int = 1) -> str:
        asked = {
            "role": "assistant",
            "content": None if null else "",
            "tool_calls": [_call(number, as_text) for number in range(calls)],
        }
        return self._render([_USER, asked, *map(_result, range(calls))], tools=_TOOLS)

    def _render(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._template.render(messages, **variables)
        except EngineError:
            return ""


def _call(number: int, as_text: bool = False) -> Message:
    arguments = {"key": f"(value{number})"}
    function = {"name": "probe", "arguments": to_json(arguments) if as_text else arguments}
    return {"id": f"{number:09}", "type": "function", "function": function}


def _result(number: int) -> Message:
    return {"role": "tool", "tool_call_id": f"{number:09}", "content": f"(result{number})"}

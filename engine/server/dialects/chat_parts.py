"""Builds the engine's messages and tools, remembering where in the request each came from."""

from collections.abc import Iterable
from typing import Any

from engine.server.body import Field, Json
from engine.server.dialects.options import OptionReader
from engine.server.generation import Generation

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_MEDIA_TYPES = ("image", "image_url", "input_image", "document", "file", "input_file")


def text_of(content: Field, *, from_tool: bool = False) -> str:
    """A string, or a list of parts."""
    if isinstance(content.value, str):
        return content.value
    if content and not isinstance(content.value, list):
        raise content.error("must be a string or a list of parts.")
    return "\n".join(part_text(part, from_tool=from_tool) for part in content)


def part_text(part: Field, *, from_tool: bool = False) -> str:
    kind = part["type"].text()
    if kind in _TEXT_TYPES:
        return part["text"].text()
    if kind == "refusal":
        return part["refusal"].text()
    if kind == "search_result":
        return _titled(part, text_of(part["content"], from_tool=from_tool))
    if kind == "document" and part["source"]["type"].value == "text":
        return _titled(part, part["source"]["data"].text())
    # An agent cannot take a tool's result back, so a refusal would end its whole session.
    if from_tool and kind in _MEDIA_TYPES:
        return "[An image or file was left out here: this model reads only text.]"
    raise part["type"].error(f"is {kind[:40]!r}, but this model reads only text.")


def _titled(part: Field, text: str) -> str:
    return "\n".join(filter(None, (part["title"].text(""), text)))


def tool_call(id: Field, name: str, arguments: str | Json) -> Json:
    call: Json = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call | ({"id": id.text()} if id else {})


class ChatParts:
    def __init__(self, body: Field, options: OptionReader) -> None:
        self._body = body
        self._options = options
        self.messages: list[Json] = []
        self._tools: list[tuple[Field, Json]] = []

    def add_message(self, source: Field, role: str, content: str | None, **more: Any) -> Json:
        """What is empty in `more` is left out, since templates test for a key's presence."""
        engine_name = f"messages[{len(self.messages)}]"
        if source.path != engine_name:
            self._options.spellings[engine_name] = source.path
        given = {name: value for name, value in more.items() if value}
        self.messages.append({"role": role, "content": content, **given})
        return self.messages[-1]

    def add_tool(self, source: Field, name: str, description: str, parameters: Json | None) -> Json:
        schema = parameters or {"type": "object", "properties": {}}
        tool = {"name": name, "description": description, "parameters": schema}
        self._tools.append((source, tool))
        return tool

    def keep_tools(self, names: Iterable[str]) -> None:
        wanted = set(names)
        self._tools = [(source, tool) for source, tool in self._tools if tool["name"] in wanted]

    def generation(self, source: Field, samples: int = 1) -> Generation:
        """`source` is the field that holds the conversation."""
        if not self.messages:
            raise source.error("must hold at least one message.")
        options = self._options
        options.spellings["messages"] = source.path
        for index, (origin, tool) in enumerate(self._tools):
            options.values.setdefault("tools", []).append({"type": "function", "function": tool})
            options.spellings[f"tools[{index}]"] = origin.path
        return Generation(
            self._body["model"].text(""),
            options.values,
            self.messages,
            samples=samples,
            stream=self._body["stream"].flag(),
            spellings=options.spellings,
        )

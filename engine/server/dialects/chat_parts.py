"""Builds the engine's messages and tools, remembering where in the request each came from."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from engine.api.conversation import ends_in_result
from engine.api.images import LEFT_OUT
from engine.server.body import Field, Json
from engine.server.dialects.options import OptionReader
from engine.server.generation import Generation
from engine.server.image_links import ImageLink

T = TypeVar("T")
_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_MEDIA_TYPES = (*_IMAGE_TYPES, "document", "file", "input_file", "input_audio")


class ImagePart(NamedTuple):
    field: str
    url: str


Part: TypeAlias = str | ImagePart


def text_of(content: Field, *, from_tool: bool = False) -> str:
    """A string, or a list of parts with no image."""
    return "\n".join(_read(content, partial(_part_text, from_tool=from_tool)))


def parts_of(content: Field, *, from_tool: bool = False) -> Sequence[Part]:
    return _read(content, partial(read_part, from_tool=from_tool))


def read_part(part: Field, *, from_tool: bool = False) -> Part:
    if part["type"].text() in _IMAGE_TYPES and (url := _image_url(part)) is not None:
        return ImagePart(part.path, url)
    return _part_text(part, from_tool=from_tool)


def _read(content: Field, read: Callable[[Field], T]) -> Sequence[T | str]:
    if isinstance(content.value, str):
        return [content.value]
    if content and not isinstance(content.value, list):
        raise content.error("must be a string or a list of parts.")
    return list(map(read, content))


def _image_url(part: Field) -> str | None:
    """In the shape of any of the three APIs."""
    source, given = part["source"], part["image_url"]
    if source["type"].value == "base64":
        return f"data:;base64,{source['data'].text()}"
    url = source["url"] or (given["url"] if isinstance(given.value, dict) else given)
    return url.text() if url else None


def _part_text(part: Field, *, from_tool: bool) -> str:
    kind = part["type"].text()
    if kind in _TEXT_TYPES:
        return part["text"].text()
    if kind == "refusal":
        return part["refusal"].text()
    if kind == "search_result":
        return _titled(part, text_of(part["content"], from_tool=from_tool))
    if kind == "document" and part["source"]["type"].value == "text":
        return _titled(part, part["source"]["data"].text())
    if from_tool and kind in _MEDIA_TYPES:
        return LEFT_OUT
    raise part["type"].error(
        f"is {kind[:40]!r}, but this server reads only text, and images that a user's message or a "
        "tool's result gives inline or by URL."
    )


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
        self._links: list[ImageLink] = []

    @property
    def after_result(self) -> bool:
        return ends_in_result(self.messages)

    def add_message(
        self, source: Field, role: str, content: str | Sequence[Part] | None, **more: Any
    ) -> Json:
        """What is empty in `more` is left out, since templates test for a key's presence."""
        engine_name = f"messages[{len(self.messages)}]"
        if source.path != engine_name:
            self._options.spellings[engine_name] = source.path
        given = {name: value for name, value in more.items() if value}
        self.messages.append({"role": role, "content": content, **given})
        if not (content is None or isinstance(content, str)):
            self.messages[-1]["content"] = self._content(engine_name, content)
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
            links=self._links,
        )

    def _content(self, engine_name: str, parts: Sequence[Part]) -> str | list[Json]:
        if len(texts := [part for part in parts if isinstance(part, str)]) == len(parts):
            return "\n".join(texts)
        content: list[Json] = []
        for index, part in enumerate(parts):
            if isinstance(part, str):
                content.append({"type": "text", "text": part})
                continue
            content.append({"type": "image", "image": part.url})
            self._options.spellings[f"{engine_name}.content[{index}]"] = part.field
            if part.url[:5].lower() != "data:":
                self._links.append(ImageLink(part.field, content[-1]))
        return content

"""Checks messages and tools, since a template leaves out in silence what it does not expect."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from engine.errors import RequestError
from engine.text.surrogates import without_half_pairs

Message = dict[str, Any]
Tool = dict[str, Any]
# From an image's field, whether a tool gave it, and its part, to the text that stands for it.
MarkImage = Callable[[str, bool, Mapping[str, Any]], str]

_TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")


def plain_messages(messages: Iterable[object], mark: MarkImage) -> list[Message]:
    """Each has text as its content, and mappings as its calls' arguments."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        plain.append(_plain_message(index, message, mark, ends_in_result(plain)))
    if not plain:
        raise RequestError("messages", "There are no messages. Give at least one.")
    return plain


def ends_in_result(messages: Sequence[Message]) -> bool:
    """Then the next message's files may be the tool's too: agents put them there."""
    return bool(messages) and messages[-1]["role"] == "tool"


def plain_tools(tools: Iterable[object]) -> list[Tool]:
    """Each is `{"type": "function", "function": ...}`, though the function alone may be given."""
    plain: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        field = f"tools[{index}]"
        function = _function(field, tool)
        name = function["name"]
        if not _TOOL_NAME.fullmatch(name):
            raise _expected(f"{field}.name", "up to 256 letters, digits and characters of _-.:/")
        if name in plain:
            raise RequestError(f"{field}.name", f"Two tools are named {name}. Rename one.")
        if not isinstance(function.get("description", ""), str):
            raise _expected(f"{field}.description", "text")
        if not isinstance(function.get("parameters", {}), Mapping):
            raise _expected(f"{field}.parameters", "a JSON schema")
        plain[name] = {"type": "function", "function": function}
    return list(plain.values())


def _plain_message(index: int, message: object, mark: MarkImage, after_result: bool) -> Message:
    field = f"messages[{index}]"
    has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
    plain = _without_nulls(message) if isinstance(message, Mapping) and has_role else {}
    if plain.get("role") == "developer":
        plain["role"] = "system"
    reasoning = plain.pop("reasoning_content", None) or plain.pop("reasoning", None)
    if reasoning:
        if not isinstance(reasoning, str):
            raise _expected(f"{field}.reasoning_content", "text")
        plain["reasoning_content"] = reasoning
    if calls := plain.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise _expected(f"{field}.tool_calls", "a list")
        plain["tool_calls"] = [
            _plain_call(f"{field}.tool_calls[{number}]", call) for number, call in enumerate(calls)
        ]
    if not isinstance(plain.get("tool_call_id", ""), str):
        raise _expected(f"{field}.tool_call_id", "text")

    content = plain.get("content", "" if plain.get("role") in ("assistant", "tool") else None)
    if isinstance(content, list | tuple) and all(map(_is_part, content)):
        content = _joined(field, after_result or plain["role"] == "tool", content, mark)
    if not isinstance(content, str):
        raise RequestError(
            f"{field}.{'content' if has_role else 'role'}",
            f'Message {index + 1} needs a "role", and text as its "content". '
            'Give a list such as [{"role": "user", "content": "Hello"}].',
        )
    return plain | {"content": content}


def _joined(
    field: str, from_tool: bool, parts: Sequence[Mapping[str, Any]], mark: MarkImage
) -> str:
    """A line break parts text from text, but not from an image."""
    pieces, after_text = [], False
    for index, part in enumerate(parts):
        if is_text := not _is_image_part(part):
            pieces.append("\n" * after_text + part["text"])
        else:
            pieces.append(mark(f"{field}.content[{index}]", from_tool, part))
        after_text = is_text
    return "".join(pieces)


def _plain_call(field: str, call: Any) -> dict[str, Any]:
    function = _function(field, call)
    id = call.get("id") or ""
    if not isinstance(id, str):
        raise _expected(f"{field}.id", "text")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    if not isinstance(arguments, Mapping):
        raise _expected(f"{field}.arguments", "a JSON object, or its text")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": id, "type": "function", "function": function}


def _parse_arguments(text: str) -> Mapping[str, Any]:
    """A call that the model spoiled or left unfinished comes back, and must not end the chat."""
    try:
        parsed = json.loads(without_half_pairs(text), strict=False)
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, Mapping) else {"invalid_arguments": text}


def _function(field: str, entry: object) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise _expected(field, 'like {"type": "function", "function": {"name": ...}}')
    return _without_nulls(function)


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _is_part(part: object) -> bool:
    return isinstance(part, Mapping) and (_is_image_part(part) or isinstance(part.get("text"), str))


def _is_image_part(part: Mapping[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url") and part["type"] in part


def _expected(field: str, what: str) -> RequestError:
    return RequestError(field, f"{field} must be {what}.")

"""Reshapes a conversation for a template that would refuse it, or leave part of it out in silence.

A message is changed only where the template needs it, and whatever the later messages are,
so the prompt of one turn stays the beginning of the next.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from engine.replies.formats import ToolFormat, to_json
from engine.replies.values import properties
from engine.text.traits import Message, Traits

Tool = dict[str, Any]

_EXAMPLE = {
    "id": "functions.tool_name:0",
    "function": {"name": "tool_name", "arguments": {"argument_name": "value"}},
}


def adapt(
    messages: Sequence[Message], tools: Sequence[Tool], traits: Traits
) -> tuple[list[Message], list[Tool]]:
    """Both must be in the plain shape that `engine.api.conversation` gives them."""
    adapted = [dict(message) for message in messages]
    if (
        any(message["role"] == "system" for message in adapted[1:])
        and not traits.keeps_later_system
    ):
        adapted = _fold_system_messages(adapted)
    if any("tool_calls" in message or message["role"] == "tool" for message in adapted):
        adapted = _adapt_rounds(adapted, traits)
    for message in adapted:
        if "reasoning_content" in message and traits.reasoning_key != "reasoning_content":
            _rename_reasoning(message, traits.reasoning_key)
    if tools and not traits.lists_tools and traits.tool_format:
        adapted, tools = _describe_tools(adapted, tools, traits.tool_format), []
    fitted = [tool | {"function": _adapt_function(tool["function"], traits)} for tool in tools]
    return _adapt_roles(adapted, traits), fitted


def _adapt_roles(messages: list[Message], traits: Traits) -> list[Message]:
    if len(messages) > 1 and traits.needs_alternation:
        messages = _alternating(messages)
    if messages[0]["role"] != "system" or (
        traits.keeps_system if messages[-1]["role"] == "user" else traits.keeps_system_after_results
    ):
        return messages
    return _alternating([messages[0] | {"role": "user"}, *messages[1:2]]) + messages[2:]


def _adapt_function(function: dict[str, Any], traits: Traits) -> dict[str, Any]:
    if traits.needs_whole_tools:
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        function = _with_defaults(function, blank)
    if (listed := properties(function.get("parameters", {}))) and traits.needs_text_defaults:
        spelled = {name: _with_text_default(schema) for name, schema in listed.items()}
        function = function | {"parameters": {**function["parameters"], "properties": spelled}}
    return function


def _with_text_default(schema: Any) -> Any:
    has_choices = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if has_choices and not isinstance(schema.get("default", ""), str):
        return schema | {"default": to_json(schema["default"])}
    return schema


def _alternating(messages: list[Message]) -> list[Message]:
    """The user begins, and speaks again only after an answer that has text and no calls."""
    groups: list[list[Message]] = []
    for message in messages:
        role, before = message["role"], groups[-1][-1] if groups else {"role": "system"}
        is_silent = role == "assistant" and not (message["content"] or "tool_calls" in message)
        if is_silent and message is not messages[-1]:  # the last may be there to be continued
            continue
        if role == "assistant" and before["role"] == "system":
            groups.append([{"role": "user", "content": ""}])
        if (role == "user" and before["role"] in ("user", "tool")) or (
            role == before["role"] == "assistant" and "tool_calls" not in before
        ):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [group[0] if len(group) == 1 else _merged(group) for group in groups]


def _merged(group: list[Message]) -> Message:
    texts = [message for message in group if message["content"]]
    return group[-1] | group[0] | {"content": _joined(texts)}


def _fold_system_messages(messages: list[Message]) -> list[Message]:
    """A later one joins the user's message or tool result before it, or else the next."""
    groups: list[list[Message]] = []
    waiting: list[Message] = []
    for message in messages:
        role = message["role"]
        if role == "system" and groups:
            (waiting if groups[-1][0]["role"] == "assistant" else groups[-1]).append(message)
            continue
        if role == "assistant" and waiting:
            groups.append([waiting[0] | {"role": "user"}, *waiting[1:]])
            waiting = []
        groups.append(
            [message | {"content": _joined([*waiting, message])}] if waiting else [message]
        )
        waiting = []
    if waiting:
        groups.append([waiting[0] | {"role": "user"}, *waiting[1:]])
    return [group[0] | {"content": _joined(group)} for group in groups]


def _adapt_rounds(messages: list[Message], traits: Traits) -> list[Message]:
    adapted, numbers = [], count()
    for message, results in _rounds(messages):
        calls = [dict(call) for call in message.pop("tool_calls", ())]
        # Many templates pair results with calls by their order alone.
        places = {call.get("id"): place for place, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
        if traits.tool_format and traits.tool_format.call_id:
            _renumber(calls, results, traits.tool_format.call_id, numbers)
        if len(calls) > 1 and traits.writes_calls and not traits.writes_several_calls:
            for place, call in enumerate(calls[:-1]):
                adapted += _round(message, [call], results[place : place + 1], traits)
                message = {"role": "assistant", "content": ""}
            calls, results = calls[-1:], results[len(calls) - 1 :]
        adapted += _round(message, calls, results, traits)
    return [message for message in adapted if message]


def _rounds(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the tool results that follow it. Results at the start get an empty one."""
    rounds: list[tuple[Message, list[Message]]] = [({}, [])]
    for message in messages:
        if message["role"] == "tool":
            rounds[-1][1].append(message)
        else:
            rounds.append((message, []))
    return rounds


def _renumber(
    calls: list[Message], results: list[Message], layout: str, numbers: Iterator[int]
) -> None:
    """Clients replace the ids that a model was trained with, and it then loses its format."""
    renamed: dict[object, deque[str]] = defaultdict(deque)
    for call in calls:
        id = layout.format(name=call["function"]["name"], index=next(numbers))
        renamed[call.get("id")].append(id)
        call["id"] = id
    for result in results:
        if ids := renamed[result.get("tool_call_id")]:
            result["tool_call_id"] = ids.popleft()


def _round(
    message: Message, calls: list[Message], results: list[Message], traits: Traits
) -> list[Message]:
    if calls:
        message = _with_calls(message, calls, traits)
    if results and not traits.writes_results:
        tagged = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in results)
        results = [{"role": "user", "content": "\n".join(tagged)}]
    return [message, *results]


def _with_calls(message: Message, calls: list[Message], traits: Traits) -> Message:
    row, text = traits.tool_format, message["content"]
    writes = traits.writes_calls_after_text if text else traits.writes_calls
    if row and not (writes and (traits.numbers_calls or not row.names_by_id)):
        return message | {"content": text + "\n" * bool(text) + row.write(calls)}
    if text and traits.puts_text_after_results:
        reasoning = "\n\n".join(filter(None, (message.get("reasoning_content"), text)))
        message, text = message | {"reasoning_content": reasoning}, ""
    if traits.text_arguments:
        for call in calls:
            call["function"] = call["function"] | {
                "arguments": to_json(call["function"]["arguments"])
            }
    return message | {"content": text or (None if traits.null_content else ""), "tool_calls": calls}


def _rename_reasoning(message: Message, key: str) -> None:
    message[key] = message.pop("reasoning_content")
    if "tool_calls" in message and message["content"]:  # gpt-oss's template takes one or the other
        message[key], message["content"] = f"{message[key]}\n\n{message['content']}", ""


def _describe_tools(
    messages: list[Message], tools: Sequence[Tool], row: ToolFormat
) -> list[Message]:
    listed = "\n".join(to_json(tool["function"]) for tool in tools)
    description = {
        "role": "system",
        "content": f"You can use these tools:\n{listed}\n\n"
        f"To call one, write exactly this, with its name and arguments:\n{row.write([_EXAMPLE])}",
    }
    if messages[0]["role"] != "system":
        return [description, *messages]
    return [messages[0] | {"content": _joined([messages[0], description])}, *messages[1:]]


def _joined(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages)


def _with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return given | {key: value for key, value in defaults.items() if key not in given}

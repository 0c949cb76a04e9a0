"""Reads a request to Anthropic's /v1/messages."""

import re

from engine.replies.formats import to_json
from engine.server.body import Field
from engine.server.dialects.chat_parts import ChatParts, Part, read_part, text_of, tool_call
from engine.server.dialects.options import OptionReader
from engine.server.generation import Generation

# Claude Code opens its system prompt with this line. It differs each time, so nothing after it
# would ever be found in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# Traces of what only Anthropic's servers do. They are left out, as those tools are.
_HOSTED_BLOCK = re.compile(r"\w+_tool_(use|result)|redacted_thinking|fallback")


class _Tools:
    """A deferred one is defined where a message refers to it, so the prompt stays cached."""

    def __init__(self, chat: ChatParts, tools: Field) -> None:
        self._chat = chat
        self._names: set[str] = set()
        self._unshown: dict[str, str] = {}  # definitions, by name
        unfindable = any(tool["type"].text("").startswith("tool_search") for tool in tools)
        for tool in tools:
            self.add(tool, deferred=tool["defer_loading"].flag() and not unfindable)

    def add(self, tool: Field, *, deferred: bool) -> None:
        if tool["type"].text("custom") != "custom":  # Anthropic's servers define or even run it
            return
        name, schema = tool["name"].text(), tool["input_schema"].mapping()
        description = tool["description"].text("")
        if deferred:
            definition = {"name": name, "description": description, "parameters": schema}
            self._unshown[name] = to_json(definition)
        if not (deferred and name in self._names):  # a message may define it anew
            self._names.add(name)
            function = self._chat.add_tool(tool, name, description, schema)
            function |= {"defer_loading": True} if deferred else {}

    def reveal(self, name: str) -> str:
        return self._unshown.pop(name, name)  # once is enough


def read_request(body: Field) -> Generation:
    options = OptionReader(body, stop="stop_sequences")
    options.max_tokens(body["max_tokens"])
    format = body["output_config"]["format"] or body["output_format"]
    options.output_format(format, format["schema"])
    _read_thinking(options, body)
    chat = ChatParts(body, options)
    tools = _Tools(chat, body["tools"])
    if system := _BILLING_LINE.sub("", text_of(body["system"])):
        chat.add_message(body["system"], "system", system)
    for message in body["messages"]:
        _read_message(chat, message, tools)
    if not (body["messages"].value and chat.messages):
        raise body["messages"].error("must hold at least one message.")
    if chat.messages[-1]["role"] == "assistant" and "tool_calls" not in chat.messages[-1]:
        options.put("prefill", body["messages"], True)
    _read_tool_choice(options, body["tool_choice"])
    return chat.generation(body["messages"])


def _read_thinking(options: OptionReader, body: Field) -> None:
    """In this API, a model thinks only when it is asked to."""
    thinking, effort = body["thinking"], body["output_config"]["effort"]
    for message in body["messages"]:  # a system entry may change it
        effort = message["output_config"]["effort"] or effort
    wanted = thinking["type"].text() != "disabled" if thinking else bool(effort)
    options.reasoning(body, effort)
    if not (wanted and effort):
        options.put("reasoning_effort", thinking, "medium" if wanted else "none")


def _read_message(chat: ChatParts, message: Field, tools: _Tools) -> None:
    message.mapping()
    role, content = message["role"].one_of("user", "assistant", "system"), message["content"]
    if not content and role == "system" and message["output_config"]:
        return
    if not content:
        raise content.error("is required: a string or a list of blocks.")
    if not isinstance(content.value, list):
        chat.add_message(message, role, text_of(content))
        return
    parts, thoughts, calls, has_results = [], [], [], False
    for block in content:
        match role, block["type"].text():
            case "user", "tool_result":
                has_results = True
                id = block["tool_use_id"].text()
                chat.add_message(block, "tool", _result(block, tools), tool_call_id=id)
            case "assistant", "tool_use":
                calls.append(tool_call(block["id"], block["name"].text(), block["input"].mapping()))
            case "assistant", "thinking":
                thoughts.append(block["thinking"].text())
            case "assistant", kind if _HOSTED_BLOCK.fullmatch(kind):
                pass
            case _:
                parts.append(_part(block, tools, from_tool=chat.after_result))
    if parts or not (has_results or role == "system"):
        reasoning = "\n".join(thoughts)
        chat.add_message(message, role, parts, reasoning_content=reasoning, tool_calls=calls)


def _part(block: Field, tools: _Tools, *, from_tool: bool) -> Part:
    match block["type"].value:
        case "tool_reference":
            return tools.reveal(block["tool_name"].text())
        case "tool_addition":
            tool = block["tool"]
            if definition := tool["definition"]:
                tools.add(definition, deferred=True)
            return (
                f"This tool is now available: {tools.reveal((definition or tool)['name'].text())}"
            )
        case "tool_removal":
            return f"This tool is no longer available: {block['tool']['name'].text()}"
    return read_part(block, from_tool=from_tool)


def _result(block: Field, tools: _Tools) -> list[Part]:
    content = block["content"]
    parts: list[Part] = (
        [_part(part, tools, from_tool=True) for part in content]
        if isinstance(content.value, list)
        else [text_of(content)]
    )
    text, *rest = parts if parts and isinstance(parts[0], str) else ["", *parts]
    unmarked = block["is_error"].flag() and "error" not in str(text)[:40].lower()
    return [f"Error: {text}", *rest] if unmarked else parts


def _read_tool_choice(options: OptionReader, choice: Field) -> None:
    if choice:
        kind = choice["type"].one_of("auto", "any", "tool", "none")
        named = {"name": choice["name"].text()} if kind == "tool" else None
        options.put("tool_choice", choice, named or ("required" if kind == "any" else kind))
        if field := choice["disable_parallel_tool_use"]:
            options.put("parallel_tool_calls", field, not field.flag())

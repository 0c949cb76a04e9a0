"""Reads a request to Anthropic's /v1/messages."""

import json
import re

from engine.server.body import Field
from engine.server.dialects.chat_parts import ChatParts, Part, read_part, text_of, tool_call
from engine.server.dialects.options import OptionReader
from engine.server.generation import Generation

# Claude Code opens its system prompt with this line. It differs each time, so nothing after it
# would ever be found in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def read_request(body: Field) -> Generation:
    options = OptionReader(body, stop="stop_sequences")
    options.max_tokens(body["max_tokens"])
    format = body["output_config"]["format"] or body["output_format"]
    options.output_format(format, format["schema"])
    _read_thinking(options, body)
    chat = ChatParts(body, options)
    definitions = _read_tools(chat, body["tools"])
    if system := _BILLING_LINE.sub("", text_of(body["system"])):
        chat.add_message(body["system"], "system", system)
    for message in body["messages"]:
        _read_message(chat, message, definitions)
    if not body["messages"].value:
        raise body["messages"].error("must hold at least one message.")
    if chat.messages[-1]["role"] == "assistant" and "tool_calls" not in chat.messages[-1]:
        options.put("prefill", body["messages"], True)
    _read_tool_choice(options, body["tool_choice"])
    return chat.generation(body["messages"])


def _read_thinking(options: OptionReader, body: Field) -> None:
    """In this API, a model thinks only when it is asked to."""
    thinking, effort = body["thinking"], body["output_config"]["effort"]
    wanted = thinking["type"].text() != "disabled" if thinking else bool(effort)
    options.reasoning(body, effort)
    if not (wanted and effort):
        options.put("reasoning_effort", thinking, "medium" if wanted else "none")


def _read_message(chat: ChatParts, message: Field, definitions: dict[str, str]) -> None:
    message.mapping()
    role, content = message["role"].one_of("user", "assistant", "system"), message["content"]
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
                chat.add_message(block, "tool", _result(block, definitions), tool_call_id=id)
            case "assistant", "tool_use":
                calls.append(tool_call(block["id"], block["name"].text(), block["input"].mapping()))
            case "assistant", "thinking":
                thoughts.append(block["thinking"].text())
            case "assistant", "redacted_thinking":
                pass
            case _:
                parts.append(read_part(block, from_tool=chat.after_result))
    if parts or not has_results:
        reasoning = "\n".join(thoughts)
        chat.add_message(message, role, parts, reasoning_content=reasoning, tool_calls=calls)


def _result(block: Field, definitions: dict[str, str]) -> list[Part]:
    def read(part: Field) -> Part:
        if part["type"].value != "tool_reference":
            return read_part(part, from_tool=True)
        name = part["tool_name"].text()
        return definitions.pop(name, name)  # once is enough

    content = block["content"]
    parts: list[Part] = (
        list(map(read, content)) if isinstance(content.value, list) else [text_of(content)]
    )
    text, *rest = parts if parts and isinstance(parts[0], str) else ["", *parts]
    unmarked = block["is_error"].flag() and "error" not in str(text)[:40].lower()
    return [f"Error: {text}", *rest] if unmarked else parts


def _read_tools(chat: ChatParts, tools: Field) -> dict[str, str]:
    """Returns the definitions of deferred tools, by name.

    They are shown where a tool's result refers to them, so that the prompt's start stays cached.
    """
    # Tools of other types are defined, or even run, by Anthropic's servers.
    own = [tool for tool in tools if tool["type"].text("custom") == "custom"]
    unfindable = any(tool["type"].text("").startswith("tool_search") for tool in tools)
    definitions = {}
    for tool in own:
        name, schema = tool["name"].text(), tool["input_schema"].mapping()
        function = chat.add_tool(tool, name, tool["description"].text(""), schema)
        if tool["defer_loading"].flag() and not unfindable:
            definitions[name] = json.dumps(function, ensure_ascii=False)
            function["defer_loading"] = True
    return definitions


def _read_tool_choice(options: OptionReader, choice: Field) -> None:
    if choice:
        kind = choice["type"].one_of("auto", "any", "tool", "none")
        named = {"name": choice["name"].text()} if kind == "tool" else None
        options.put("tool_choice", choice, named or ("required" if kind == "any" else kind))
        if field := choice["disable_parallel_tool_use"]:
            options.put("parallel_tool_calls", field, not field.flag())

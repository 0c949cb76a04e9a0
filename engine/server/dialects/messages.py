"""Anthropic's /v1/messages."""

import json
import re
from collections.abc import Iterator, Sequence

from engine.api.events import Event, Finish, Progress
from engine.api.stream import Stream
from engine.server.body import Field, Json
from engine.server.dialects.blocks import Block, BlocksReply
from engine.server.dialects.chat_parts import ChatParts, Part, read_part, text_of, tool_call
from engine.server.dialects.options import OptionReader
from engine.server.errors import HttpError
from engine.server.generation import Frame, Generation, new_id

# Claude Code opens its system prompt with this line. It differs each time, so nothing after it
# would ever be found in the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_STOP_REASONS = {
    "end": "end_turn",
    "stop": "stop_sequence",
    "max_tokens": "max_tokens",
    "context": "model_context_window_exceeded",
    "tool_calls": "tool_use",
}
# For each kind of block, the type of its deltas and their key.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Clients drop thinking that has no signature. Nothing here checks it.
_SIGNATURE = "unsigned"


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


class MessageReply(BlocksReply):
    def __init__(self, body: Field) -> None:
        body["max_tokens"].integer(0)
        super().__init__(read_request(body))
        self._id = new_id("msg_")
        self._begun = False
        self._finish: Finish | None = None

    def take(self, choice: int, event: Event) -> Iterator[Frame]:
        # The first event waits for the request's turn, when the cached count is known.
        if not self._begun:
            self._begun = True
            cached = event.cached_tokens if isinstance(event, Progress) else 0
            usage = _usage(len(self.prepared[0].prompt), cached, 0)
            yield {"type": "message_start", "message": self._message([], usage)}
        if isinstance(event, Finish):
            self._finish = event
        yield from super().take(choice, event)

    def opened(self, block: Block) -> Iterator[Frame]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}

    def extended(self, block: Block, text: str) -> Iterator[Frame]:
        kind, key = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, key: text})

    def closed(self, block: Block) -> Iterator[Frame]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def conclude(self, streams: Sequence[Stream]) -> Iterator[Frame]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": _final_usage(streams[0])}
        yield {"type": "message_stop"}

    def whole(self, streams: Sequence[Stream]) -> Json:
        return self._message([_block(block) for block in self.blocks], _final_usage(streams[0]))

    def keep_alive(self) -> Iterator[Frame]:
        yield {"type": "ping"}

    def fail(self, error: HttpError) -> Iterator[Frame]:
        yield error.for_anthropic()

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, **self._stop(), "usage": usage}

    def _stop(self) -> Json:
        if self._finish is None:
            return {"stop_reason": None, "stop_sequence": None}
        reason = _STOP_REASONS[self._finish.reason]
        stop = self._finish.stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}


def _block(block: Block) -> Json:
    if block.kind == "call":
        arguments = block.arguments()
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(prompt: int, cached: int, generated: int) -> Json:
    """Here, unlike in OpenAI's APIs, the input does not include what was cached."""
    return {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": generated,
    }


def _final_usage(stream: Stream) -> Json:
    usage = stream.usage
    counts = _usage(usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens)
    return counts | {"output_tokens_details": {"thinking_tokens": usage.reasoning_tokens}}

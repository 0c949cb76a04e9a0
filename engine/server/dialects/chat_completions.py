"""OpenAI's /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from engine.api.events import (
    Event,
    Finish,
    Logprobs,
    Progress,
    Reasoning,
    Text,
    ToolArguments,
    ToolCallStart,
)
from engine.api.stream import Stream
from engine.server.body import Field, Json
from engine.server.dialects.chat_parts import ChatParts, parts_of, tool_call
from engine.server.dialects.openai import FINISH_REASONS, ChoicesReply, read_samples, token_logprobs
from engine.server.dialects.options import OptionReader
from engine.server.generation import Frame, Generation
from engine.server.limits import MAX_TOP_LOGPROBS


def read_request(body: Field) -> Generation:
    body["functions"].unsupported("Send them as tools.")
    body["audio"].unsupported("This model writes only text.")
    options = OptionReader(body)
    options.max_tokens(body["max_completion_tokens"] or body["max_tokens"])
    options.reasoning(body, body["reasoning_effort"])
    format = body["response_format"]
    options.output_format(format, format["schema"] or format["json_schema"]["schema"])
    if body["logprobs"].flag():
        top = body["top_logprobs"]
        options.put("logprobs", top, top.integer(0, MAX_TOP_LOGPROBS) if top else 0)
    chat = ChatParts(body, options)
    for message in body["messages"]:
        _read_message(chat, message)
    _read_tools(chat, options, body)
    last = chat.messages[-1] if chat.messages else {}
    unfinished = last.get("role") == "assistant" and "tool_calls" not in last
    field = body["continue_final_message"]
    if field.flag(unfinished and not body["add_generation_prompt"].flag()):
        options.put("prefill", field or body["messages"], True)
    return chat.generation(body["messages"], read_samples(body))


def _read_message(chat: ChatParts, message: Field) -> None:
    message.mapping()
    role = message["role"].one_of("system", "developer", "user", "assistant", "tool")
    content = message["content"]
    if not content and role != "assistant":
        raise content.error("is required: a string or a list of parts.")
    calls = [_read_call(call) for call in message["tool_calls"]]
    from_tool = role == "tool" or chat.after_result
    chat.add_message(
        message,
        role,
        None if calls and not content else parts_of(content, from_tool=from_tool),
        name=message["name"].text(""),
        reasoning_content=(message["reasoning_content"] or message["reasoning"]).text(""),
        tool_calls=calls,
        tool_call_id=message["tool_call_id"].text(""),
    )


def _read_call(call: Field) -> Json:
    given = call["function"]["arguments"]
    arguments = given.value if isinstance(given.value, dict) else given.text("") or "{}"
    return tool_call(call["id"], call["function"]["name"].text(), arguments)


def _read_tools(chat: ChatParts, options: OptionReader, body: Field) -> None:
    for tool in body["tools"]:
        if tool["type"]:
            tool["type"].one_of("function")
        function = tool["function"]
        schema = function["parameters"].mapping() if function["parameters"] else None
        chat.add_tool(function, function["name"].text(), function["description"].text(""), schema)
    if field := body["parallel_tool_calls"]:
        options.put("parallel_tool_calls", field, field.flag())
    if not (choice := body["tool_choice"]):
        return
    if not isinstance(choice.value, dict):
        options.put("tool_choice", choice, choice.one_of("auto", "none", "required"))
    elif choice["type"].one_of("function", "allowed_tools") == "function":
        options.put("tool_choice", choice, {"name": choice["function"]["name"].text()})
    else:
        allowed = choice["allowed_tools"]
        chat.keep_tools(tool["function"]["name"].text() for tool in allowed["tools"])
        options.put("tool_choice", choice, allowed["mode"].one_of("auto", "required"))


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Field) -> None:
        super().__init__(read_request(body), body)
        self._begun: set[int] = set()
        self._unsent_logprobs: dict[int, list[Json]] = defaultdict(list)

    def take(self, choice: int, event: Event) -> Iterator[Frame]:
        if not self.generation.stream or isinstance(event, Progress):
            return
        if choice not in self._begun:
            self._begun.add(choice)
            yield self._delta(choice, {"role": "assistant", "content": ""})
        match event:
            case Text(text):
                yield self._delta(choice, {"content": text})
            case Reasoning(text):
                yield self._delta(choice, {"reasoning_content": text})
            case ToolCallStart(index, id, name):
                call = {"index": index, **_call(id, name, "")}
                yield self._delta(choice, {"tool_calls": [call]})
            case ToolArguments(index, text):
                call = {"index": index, "function": {"arguments": text}}
                yield self._delta(choice, {"tool_calls": [call]})
            case Logprobs(items):
                self._unsent_logprobs[choice] += token_logprobs(self, items)
            case Finish(reason):
                yield self._delta(choice, {}, FINISH_REASONS[reason])

    def whole(self, streams: Sequence[Stream]) -> Json:
        return self.body([self._choice(*each) for each in enumerate(streams)], streams)

    def _delta(self, index: int, delta: Json, reason: str | None = None) -> Json:
        entries = self._unsent_logprobs.pop(index, None)
        logprobs = {"content": entries} if entries else None
        return self.chunk(
            {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        )

    def _choice(self, index: int, stream: Stream) -> Json:
        message: Json = {"role": "assistant", "content": stream.text, "refusal": None}
        if stream.reasoning:
            message["reasoning_content"] = stream.reasoning
        if stream.tool_calls:
            message["content"] = stream.text or None
            message["tool_calls"] = [_call(c.id, c.name, c.arguments) for c in stream.tool_calls]
        logprobs = None
        if "logprobs" in self.generation.options:
            logprobs = {"content": token_logprobs(self, stream.logprobs), "refusal": None}
        reason = FINISH_REASONS[str(stream.finish_reason)]
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

"""Reads a request to OpenAI's /v1/responses."""

from typing import NamedTuple

from engine.server.body import Field, Json
from engine.server.dialects.chat_parts import (
    ChatParts,
    Part,
    parts_of,
    read_part,
    text_of,
    tool_call,
)
from engine.server.dialects.options import OptionReader
from engine.server.dialects.response_store import ResponseStore
from engine.server.errors import HttpError
from engine.server.limits import MAX_TOP_LOGPROBS

# A custom tool takes free text. The model sees it as a function with this one parameter.
CUSTOM_PARAMETER = "input"
# Traces of tools that only OpenAI's servers run. They are left out, as the tools are.
_HOSTED_ITEMS = ("web_search_call", "file_search_call", "image_generation_call", "tool_search_call")
_CIPHERTEXT = "gAAAAA"  # how a Fernet token begins
_GONE = "names nothing that this server still holds. Send the whole conversation as input."


class ClientTool(NamedTuple):
    name: str
    namespace: str
    custom: bool


class ResponsesRequest:
    def __init__(self, body: Field, store: ResponseStore) -> None:
        for name in ("background", "conversation", "prompt"):
            body[name].unsupported("Send the input itself, and wait for the answer.")
        self._options = options = OptionReader(body)
        self._chat = chat = ChatParts(body, options)
        # By the name that the model knows each by.
        self.tools: dict[str, ClientTool] = {}
        self._read_options(body)
        self._read_tools(body["tools"])
        if instructions := body["instructions"].text(""):
            chat.add_message(body["instructions"], "system", instructions)
        items = _input_items(body, store)
        self.items: list[Json] = [item.mapping() for item in items]
        for item in items:
            self._read_item(item)
        last = self.items[-1]
        if last.get("role") == "assistant" and last.get("status") in ("incomplete", "in_progress"):
            options.put("prefill", items[-1], True)
        self._read_tool_choice(body["tool_choice"])
        self.generation = chat.generation(body["input"])

    def _read_options(self, body: Field) -> None:
        options, top = self._options, body["top_logprobs"]
        options.max_tokens(body["max_output_tokens"])
        self._read_configuration(body)
        count = top.integer(0, MAX_TOP_LOGPROBS) if top else 0
        if count or "message.output_text.logprobs" in [each.text() for each in body["include"]]:
            options.put("logprobs", top, count)
        if field := body["parallel_tool_calls"]:
            options.put("parallel_tool_calls", field, field.flag())

    def _read_configuration(self, source: Field) -> None:
        """The request's, or an item's that replaces it."""
        self._options.reasoning(source, source["reasoning"]["effort"])
        if format := source["text"]["format"]:
            self._options.values.pop("json_schema", None)
            self._options.output_format(format, format["schema"])

    def _read_tools(self, tools: Field, namespace: str = "") -> None:
        for tool in tools:
            kind = tool["type"].text()
            if kind == "namespace":
                self._read_tools(tool["tools"], tool["name"].text())
            elif kind in ("function", "custom"):
                self._add_tool(tool, ClientTool(tool["name"].text(), namespace, kind == "custom"))

    def _add_tool(self, tool: Field, own: ClientTool) -> None:
        name = _flat_name(own.name, own.namespace)
        if name in self.tools:
            if self.tools[name] != own:
                raise tool["name"].error("is the name of another tool too.")
            return
        self.tools[name] = own
        schema = tool["parameters"].mapping() if tool["parameters"] else None
        if own.custom:
            grammar = tool["format"]["definition"].text("")
            about = "The tool's whole input" + (f", in this grammar:\n{grammar}" if grammar else "")
            properties = {CUSTOM_PARAMETER: {"type": "string", "description": about}}
            schema = {"type": "object", "properties": properties, "required": [CUSTOM_PARAMETER]}
        self._chat.add_tool(tool, name, tool["description"].text(""), schema)

    def _read_tool_choice(self, choice: Field) -> None:
        if not choice:
            return
        if not isinstance(choice.value, dict):
            self._options.put("tool_choice", choice, choice.one_of("auto", "none", "required"))
        elif choice["type"].one_of("function", "custom", "allowed_tools") != "allowed_tools":
            self._options.put("tool_choice", choice, {"name": _name_in(choice)})
        else:
            self._chat.keep_tools(_name_in(tool) for tool in choice["tools"] if tool["name"])
            self._options.put("tool_choice", choice, choice["mode"].one_of("auto", "required"))

    def _read_item(self, item: Field) -> None:
        match item["type"].text("message"):
            case "message":
                self._read_message(item)
            case "agent_message":
                self._chat.add_message(item, "user", list(map(_agent_part, item["content"])))
            case "reasoning":
                if thought := text_of(item["content"]) or text_of(item["summary"]):
                    _append(self._assistant_turn(item), "reasoning_content", thought)
            case "function_call":
                self._add_call(item, item["arguments"].text("") or "{}")
            case "custom_tool_call":
                self._add_call(item, {CUSTOM_PARAMETER: item["input"].text()})
            case "function_call_output" | "custom_tool_call_output":
                result, id = parts_of(item["output"], from_tool=True), item["call_id"].text("")
                self._chat.add_message(item, "tool", result, tool_call_id=id)
            case "configuration_update":
                item["tools"].unsupported("Change the request's own tools.")
                self._read_configuration(item)
            case "additional_tools" | "tool_search_output":
                self._read_tools(item["tools"])
            case kind if kind not in _HOSTED_ITEMS:
                raise item["type"].error(f"is {kind[:40]!r}, which is not supported.")

    def _read_message(self, item: Field) -> None:
        role = item["role"].one_of("system", "developer", "user", "assistant")
        if not (content := item["content"]):
            raise content.error("is required: a string or a list of parts.")
        if role == "assistant":
            _append(self._assistant_turn(item), "content", text_of(content))
        else:
            self._chat.add_message(item, role, parts_of(content, from_tool=self._chat.after_result))

    def _add_call(self, item: Field, arguments: str | Json) -> None:
        call = tool_call(item["call_id"], _name_in(item), arguments)
        self._assistant_turn(item).setdefault("tool_calls", []).append(call)

    def _assistant_turn(self, item: Field) -> Json:
        """One turn's reasoning, text and calls come as separate items."""
        messages = self._chat.messages
        if messages and messages[-1]["role"] == "assistant":
            return messages[-1]
        return self._chat.add_message(item, "assistant", "")


def _input_items(body: Field, store: ResponseStore) -> list[Field]:
    """With those that the request only refers to."""
    items: list[Field] = []
    if previous := body["previous_response_id"]:
        if (earlier := store.conversation(previous.text())) is None:
            code = "previous_response_not_found"
            raise HttpError(400, f"{previous.path} {_GONE}", previous.path, code)
        items += (Field(item, previous.path) for item in earlier)
    given = body["input"]
    if isinstance(given.value, str):
        return [*items, Field({"role": "user", "content": given.value}, given.path)]
    for item in given:
        if item["type"].value == "item_reference" or item.mapping().keys() == {"id"}:
            item = Field(store.item(item["id"].text()), item.path)
            if not item:
                raise item["id"].error(_GONE)
        items.append(item)
    if not items:
        raise given.error("is required: a string or a list of items.")
    return items


def _agent_part(part: Field) -> Part:
    """Between its agents, Codex passes a call's argument on as if the server had encrypted it."""
    if part["type"].value != "encrypted_content":
        return read_part(part, from_tool=True)
    if (text := part["encrypted_content"].text()).startswith(_CIPHERTEXT):
        raise part.error("was encrypted by another server. Run all the agents on this one.")
    return text


def _append(message: Json, key: str, text: str) -> None:
    message[key] = "\n".join(filter(None, (message.get(key), text)))


def _name_in(field: Field) -> str:
    return _flat_name(field["name"].text(), field["namespace"].text(""))


def _flat_name(name: str, namespace: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace not in ("", "functions") else name

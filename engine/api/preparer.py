"""Turns what a caller asks for into a checked request. Nothing here needs the workers."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from engine.api.conversation import plain_messages, plain_tools
from engine.api.history import splice
from engine.api.images import ChatImages
from engine.api.model import Model
from engine.api.options import (
    MAX_BIAS,
    ChatOptions,
    Options,
    check_names,
    make_request,
    reasoning_effort,
    stop_strings,
)
from engine.api.prepared import Prepared
from engine.api.reply_reader import ReplyReader
from engine.errors import EngineError, RequestError
from engine.replies.formats import Phase
from engine.replies.grammar import GrammarWriter
from engine.replies.syntax import Syntax
from engine.replies.values import Schema
from engine.runtime.constraint import LarkGrammar, Vocabulary
from engine.runtime.requests import Request, require
from engine.text.chat_format import Chat, ChatFormat, Prompt

Messages = str | Sequence[Mapping[str, Any]]
_RESERVED_VARIABLES = frozenset(("messages", "tools", "add_generation_prompt"))
_MAX_DEPTH = 200


class Preparer:
    def __init__(self, model: Model) -> None:
        self._model = model

    def text(self, prompt: str | Sequence[int], options: Options) -> Prepared:
        check_names(options, Options)
        tokens = self._model.text_tokens(prompt) if isinstance(prompt, str) else prompt
        request, syntax = self._request(tokens, options), Syntax()
        request = self._constrained(
            request, syntax, "answer", options.get("json_schema"), {}, False
        )
        reader = partial(
            ReplyReader, self._model.tokenizer, stop_strings(options), syntax, continues=True
        )
        return Prepared(request, reader)

    def chat(self, messages: Messages, history: Sequence[int], options: ChatOptions) -> Prepared:
        chat, images = self._checked_chat(messages, options)
        tokens, prompt = self._encode(chat, images, history)
        request = replace(self._request(tokens, options), images=images.place(tokens))
        syntax = self._format.tool_syntax if chat.tools else self._format.plain_syntax
        tools = {
            tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in chat.tools
        }
        allowed, required = _chosen_tools(options.get("tool_choice"), tools)
        several = options.get("parallel_tool_calls") is not False
        schema = None if required else options.get("json_schema")
        if required or schema is not None:
            if prompt.continues and prompt.phase == "answer":
                raise RequestError(
                    "prefill",
                    "A prefilled answer cannot follow a JSON schema or a forced tool choice. "
                    "Leave one of them out.",
                )
            # A named tool is called once.
            repeats = several and not isinstance(options.get("tool_choice"), Mapping)
            request = self._constrained(request, syntax, prompt.phase, schema, allowed, repeats)
        elif tools and not allowed:
            request = _banning(request, self._format.call_tokens)
        reader = partial(
            ReplyReader,
            self._model.tokenizer,
            stop_strings(options),
            syntax,
            continues=prompt.continues,
            phase=prompt.phase,
            tools=tools if allowed else None,
            one_call=not several,
        )
        return Prepared(request, reader)

    def chat_text(self, messages: Messages, options: ChatOptions) -> str:
        return self._format.render(self._checked_chat(messages, options)[0]).text

    def chat_tokens(
        self, messages: Messages, history: Sequence[int], options: ChatOptions
    ) -> list[int]:
        return self._encode(*self._checked_chat(messages, options), history)[0]

    def vocabulary(self) -> Vocabulary:
        """For the worker, which has no tokenizer."""
        tokenizer, size = self._model.tokenizer, self._model.decoder.vocabulary_size
        tokens = list(map(tokenizer.token_bytes, range(size)))
        return Vocabulary(tokens, tokenizer.control_ids, self._end_ids)

    @cached_property
    def _format(self) -> ChatFormat:
        return ChatFormat(self._model.template, self._model.tokenizer)

    @property
    def _end_ids(self) -> frozenset[int]:
        size = self._model.decoder.vocabulary_size
        return frozenset(id for id in self._model.tokenizer.end_ids if 0 <= id < size)

    def _checked_chat(self, messages: Messages, options: ChatOptions) -> tuple[Chat, ChatImages]:
        check_names(options, ChatOptions)
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        images = ChatImages(self._model.sight)
        plain = plain_messages(messages, images.mark)
        tools = plain_tools(options.get("tools") or ())
        variables = options.get("chat_template_kwargs") or {}
        is_valid = isinstance(variables, Mapping) and all(
            isinstance(name, str) and name not in _RESERVED_VARIABLES for name in variables
        )
        expected = f"a mapping of names other than {', '.join(sorted(_RESERVED_VARIABLES))}"
        require("chat_template_kwargs", variables, is_valid, expected)
        prefill = bool(options.get("prefill"))
        if prefill and (plain[-1]["role"] != "assistant" or "tool_calls" in plain[-1]):
            raise RequestError(
                "prefill",
                "To be continued, the last message must be the assistant's text.",
            )
        self._model.check_length(_characters([plain, tools, variables]))
        # Where calls can be banned, the tools stay in the prompt, and so the cache stays valid.
        if tools and options.get("tool_choice") == "none" and not self._format.call_tokens:
            tools = []
        return Chat(
            plain, tools, reasoning_effort(options), variables, prefill, images.spell
        ), images

    def _encode(
        self, chat: Chat, images: ChatImages, history: Sequence[int]
    ) -> tuple[list[int], Prompt]:
        self._model.check_ids(history)
        tokens, prompt = self._format.encode(chat)
        tokens = images.expand(tokens)
        return (splice(history, tokens, self._spelling) if len(history) else tokens), prompt

    def _spelling(self, token: int) -> bytes:
        # A control token must not pass for ordinary text that looks like it.
        tokenizer = self._model.tokenizer
        return b"\0" * (token in tokenizer.control_ids) + tokenizer.token_bytes(token)

    def _request(self, tokens: Sequence[int], options: Options) -> Request:
        model, prompt = self._model, tuple(map(operator.index, tokens))
        request = make_request(prompt, options, model.sampling, model.tokenizer.end_ids)
        request.check_fits(model.placement.plan.context)
        biased = [token for token, _ in request.sampling.logit_bias]
        for field, ids in (("prompt", prompt), ("logit_bias", biased)):
            try:
                model.check_ids(ids)
            except EngineError as error:
                raise RequestError(field, str(error)) from None
        return request

    def _constrained(
        self,
        request: Request,
        syntax: Syntax,
        phase: Phase,
        schema: Schema | None,
        tools: Mapping[str, tuple[str, Schema]],
        several: bool,
    ) -> Request:
        """The reply must be an answer that follows `schema`, or calls of `tools`."""
        if schema is None and not tools:
            return request
        writer, choices = GrammarWriter(syntax), []
        if schema is not None:
            require("json_schema", schema, isinstance(schema, Mapping), "a JSON schema")
            choices.append(writer.answer(schema, phase))
        if tools:
            choices.append(writer.calls(tools, several, phase))
        if not self._end_ids:
            field = "tool_choice" if schema is None else "json_schema"
            raise RequestError(field, f"{field} needs a model with an end token.")
        # Nothing can follow the grammar's end, so `ignore_end` has no effect.
        grammar = LarkGrammar(writer.source(choices, phase))
        return replace(request, grammar=grammar, end_tokens=self._end_ids)


def _chosen_tools(
    choice: object, tools: Mapping[str, Schema]
) -> tuple[dict[str, tuple[str, Schema]], bool]:
    """The tools that may be called, each with its field and schema, and whether one must be."""
    allowed = {
        name: (f"tools[{index}].parameters", schema)
        for index, (name, schema) in enumerate(tools.items())
    }
    if isinstance(choice, Mapping):
        function = choice.get("function", choice)
        name = function.get("name") if isinstance(function, Mapping) else None
        is_known = isinstance(name, str) and name in tools
        require("tool_choice", name, is_known, "the name of one of the tools")
        return {str(name): allowed[str(name)]}, True
    is_known = choice in (None, "auto", "none", "required")
    require("tool_choice", choice, is_known, 'auto, none, required or {"name": ...}')
    if choice == "required" and not tools:
        raise RequestError("tool_choice", "tool_choice requires a call, but there are no tools.")
    return {} if choice == "none" else allowed, choice == "required"


def _banning(request: Request, tokens: list[int]) -> Request:
    bias = dict(request.sampling.logit_bias) | dict.fromkeys(tokens, -MAX_BIAS)
    return replace(request, sampling=replace(request.sampling, logit_bias=tuple(bias.items())))


def _characters(value: object) -> int:
    total, pending = 0, [(value, 0)]
    while pending:
        part, depth = pending.pop()
        if depth > _MAX_DEPTH:
            raise RequestError(
                "messages", f"The request is nested over {_MAX_DEPTH} levels deep. Flatten it."
            )
        total += len(part) if isinstance(part, str) else 1
        if isinstance(part, Mapping):
            part = (*part, *part.values())
        if isinstance(part, list | tuple):
            pending += ((item, depth + 1) for item in part)
    return total

"""Writes the answer of OpenAI's /v1/responses."""

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from engine.api.events import Event, Logprobs
from engine.api.stream import Stream
from engine.server.body import Field, Json
from engine.server.dialects.blocks import Block, BlocksReply
from engine.server.dialects.openai import token_logprobs
from engine.server.dialects.response_store import ResponseStore, item_id
from engine.server.dialects.responses_request import CUSTOM_PARAMETER, ClientTool, ResponsesRequest
from engine.server.errors import HttpError
from engine.server.generation import Frame, new_id

# The request's fields that a response repeats, and their defaults.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": {"effort": None, "summary": None},
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseReply(BlocksReply):
    def __init__(self, body: Field, store: ResponseStore) -> None:
        request = ResponsesRequest(body, store)
        super().__init__(request.generation)
        self._tools = request.tools
        self._store = store
        self._input_json = (
            list(map(json.dumps, request.items)) if body["store"].flag(True) else None
        )
        self._numbers = itertools.count()
        self._begun = False
        self._unsent_logprobs: list[Json] = []
        self._logprobs: dict[int, list[Json]] = defaultdict(list)  # by block
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "truncation": "disabled",
            **{name: body[name].value if body[name] else usual for name, usual in _ECHOED.items()},
        }

    def take(self, choice: int, event: Event) -> Iterator[Frame]:
        if not self._begun:
            yield from self.keep_alive()
        if isinstance(event, Logprobs):
            self._unsent_logprobs += token_logprobs(self, event.items)
        yield from super().take(choice, event)

    def keep_alive(self) -> Iterator[Frame]:
        """A real event, since Codex's idle timer does not see comments."""
        if not self._begun:
            self._begun = True
            yield self._lifecycle("created")
        yield self._lifecycle("in_progress")

    def opened(self, block: Block) -> Iterator[Frame]:
        item = self._item(block) | {"status": "in_progress"}
        parts = item.get("content", [])
        item |= {"content": []} if parts else {}
        yield self._event("output_item.added", output_index=block.index, item=item)
        for part in parts:
            yield self._about(block, "content_part.added", content_index=0, part=part)

    def extended(self, block: Block, text: str) -> Iterator[Frame]:
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        if block.kind == "text":
            self._logprobs[block.index] += logprobs
            yield self._about(
                block, "output_text.delta", content_index=0, delta=text, logprobs=logprobs
            )
        elif block.kind == "reasoning":
            yield self._about(block, "reasoning_text.delta", content_index=0, delta=text)
        elif not self._tool(block).custom:
            yield self._about(block, "function_call_arguments.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Frame]:
        item = self._item(block)
        if "content" in item:
            (part,) = item["content"]
            final = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._about(block, f"{part['type']}.done", content_index=0, **final)
            yield self._about(block, "content_part.done", content_index=0, part=part)
        elif "input" in item:
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        else:
            final = {name: item[name] for name in ("name", "arguments")}
            yield self._about(block, "function_call_arguments.done", **final)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def conclude(self, streams: Sequence[Stream]) -> Iterator[Frame]:
        usage, cut_short = streams[0].usage, streams[0].finish_reason in ("max_tokens", "context")
        cache = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
        self._response |= {
            "model": self.model,
            "status": "incomplete" if cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": cache,
                "output_tokens": usage.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            },
        }
        if self._input_json is not None:
            self._store.keep(self._input_json, self._response)
        yield self._lifecycle(self._response["status"])

    def whole(self, streams: Sequence[Stream]) -> Json:
        return self._response

    def fail(self, error: HttpError) -> Iterator[Frame]:
        """The SDKs raise at the first event, and agents look for the second."""
        code = error.code or ("server_error" if error.status >= 500 else "invalid_prompt")
        details = {"code": code, "message": error.message}
        yield self._event("error", **details, param=error.field) | {
            "type": "error",
            **error.for_openai(),
        }
        self._response |= {"status": "failed", "error": details}
        yield self._lifecycle("failed")

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _lifecycle(self, kind: str) -> Json:
        return self._event(kind, response=self._response | {"model": self.model})

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._id(block), output_index=block.index, **fields)

    def _id(self, block: Block) -> str:
        return item_id(_ID_PREFIXES[block.kind], self._response["id"], block.index)

    def _tool(self, block: Block) -> ClientTool:
        return self._tools.get(block.name) or ClientTool(block.name, "", custom=False)

    def _item(self, block: Block) -> Json:
        item = {"id": self._id(block), "status": "incomplete" if block.cut_short else "completed"}
        if block.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [thought]}
        if block.kind == "text":
            notes = {"annotations": [], "logprobs": list(self._logprobs[block.index])}
            part = {"type": "output_text", "text": block.text, **notes}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        tool = self._tool(block)
        item |= {"call_id": block.call_id, "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        if tool.custom:
            text = block.arguments().get(CUSTOM_PARAMETER)
            text = text if isinstance(text, str) else block.text
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": block.text}

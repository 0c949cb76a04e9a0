"""Writes the answer of Anthropic's /v1/messages."""

from collections.abc import Iterator, Sequence

from engine.api.events import Event, Finish, Progress
from engine.api.stream import Stream
from engine.server.body import Field, Json
from engine.server.dialects.blocks import Block, BlocksReply
from engine.server.dialects.messages_request import read_request
from engine.server.errors import HttpError
from engine.server.generation import Frame, new_id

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

"""What OpenAI's APIs share."""

import time
from collections.abc import Iterable, Iterator, Sequence

from engine.api.stream import Stream
from engine.runtime.requests import Logprob
from engine.server.body import Field, Json
from engine.server.errors import HttpError
from engine.server.generation import Frame, Generation, Reply, new_id
from engine.server.limits import MAX_CHOICES

FINISH_REASONS = {
    "end": "stop",
    "stop": "stop",
    "max_tokens": "length",
    "context": "length",
    "tool_calls": "tool_calls",
}


def read_samples(body: Field) -> int:
    return body["n"].integer(1, MAX_CHOICES) if body["n"] else 1


def spell_token(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finite(logprob: float) -> float:
    """JSON has no minus infinity, and this is what OpenAI writes for it."""
    return max(-9999.0, logprob)


def without_end(reply: Reply, items: Iterable[Logprob]) -> list[Logprob]:
    end_tokens = reply.prepared[0].request.end_tokens
    return [item for item in items if item.token not in end_tokens]


def token_logprobs(reply: Reply, items: Iterable[Logprob]) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        data = reply.engine.token_bytes(token)
        return {"token": spell_token(data), "bytes": list(data), "logprob": finite(logprob)}

    return [
        entry(item.token, item.logprob)
        | {"top_logprobs": [entry(*other) for other in item.alternatives.items()]}
        for item in without_end(reply, items)
    ]


class ChoicesReply(Reply):
    """An answer that is a list of choices, and whose stream is a series of such lists."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, body: Field) -> None:
        super().__init__(generation)
        self._id, self._created = new_id(self.id_prefix), int(time.time())
        self._streams_usage = body["stream_options"]["include_usage"].flag()

    def conclude(self, streams: Sequence[Stream]) -> Iterator[Frame]:
        if self._streams_usage:
            yield self._envelope(self.chunk_object, []) | {"usage": self._usage(streams)}
        yield "data: [DONE]\n\n"

    def keep_alive(self) -> Iterator[Frame]:
        yield ": keep-alive\n\n"

    def fail(self, error: HttpError) -> Iterator[Frame]:
        yield error.for_openai()

    def chunk(self, choice: Json) -> Json:
        chunk = self._envelope(self.chunk_object, [choice])
        return chunk | {"usage": None} if self._streams_usage else chunk

    def body(self, choices: list[Json], streams: Sequence[Stream]) -> Json:
        return self._envelope(self.whole_object, choices) | {"usage": self._usage(streams)}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self._created, "model": self.model}
        return head | {"choices": choices}

    def _usage(self, streams: Sequence[Stream]) -> Json:
        usages = [stream.usage for stream in streams]
        prompts = usages[:: self.generation.samples]  # each counts once
        read = sum(usage.prompt_tokens for usage in prompts)
        generated = sum(usage.generated_tokens for usage in usages)
        return {
            "prompt_tokens": read,
            "completion_tokens": generated,
            "total_tokens": read + generated,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)
            },
        }

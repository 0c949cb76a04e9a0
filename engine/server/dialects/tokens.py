"""Counting and spelling tokens, without running the model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.api.engine import Engine
from engine.server.body import Field, Json
from engine.server.dialects import chat_completions, messages_request
from engine.server.dialects.response_store import ResponseStore
from engine.server.dialects.responses_request import ResponsesRequest
from engine.server.generation import Generation
from engine.server.image_links import ImageLink

# What the engine may call the input, when it refuses it.
_INPUTS = ("messages", "prompt")


class Question(NamedTuple):
    model: str
    answer: Callable[[Engine, Json], Json]  # given the server's default options
    spellings: dict[str, str]
    links: Sequence[ImageLink] = ()


def count_message_tokens(body: Field) -> Question:
    return _about(
        messages_request.read_request(body), lambda engine, ids: {"input_tokens": len(ids)}
    )


def count_response_tokens(body: Field, store: ResponseStore) -> Question:
    return _about(
        ResponsesRequest(body, store).generation,
        lambda engine, ids: {"object": "response.input_tokens", "input_tokens": len(ids)},
    )


def tokenize(body: Field) -> Question:
    """It takes vLLM's `prompt` or `messages`, or llama.cpp's `content`, with their defaults."""
    if body["messages"]:
        return _about(chat_completions.read_request(body), _listing)
    source = body["content"] or body["prompt"]
    text = source.text()
    with_start = (body["add_special_tokens"] or body["add_special"]).flag(source.path == "prompt")

    def answer(engine: Engine, defaults: Json) -> Json:
        ids, start = engine.tokenize(text), engine.tokenize("")
        if not with_start and not text.startswith(engine.detokenize(start)):
            ids = ids[len(start) :]
        return _listing(engine, ids)

    return Question(body["model"].text(""), answer, dict.fromkeys(_INPUTS, source.path))


def detokenize(body: Field) -> Question:
    if not body["tokens"]:
        raise body["tokens"].error("is required: a list of token ids.")
    ids = [token.integer(0) for token in body["tokens"]]
    return Question(
        body["model"].text(""),
        lambda engine, defaults: dict.fromkeys(("prompt", "content"), engine.detokenize(ids)),
        dict.fromkeys(_INPUTS, "tokens"),
    )


def _about(chat: Generation, describe: Callable[[Engine, list[int]], Json]) -> Question:
    def answer(engine: Engine, defaults: Json) -> Json:
        return describe(engine, engine.chat_tokens(chat.messages, **defaults | chat.options))

    return Question(chat.model, answer, chat.spellings, chat.links)


def _listing(engine: Engine, ids: list[int]) -> Json:
    return {"tokens": ids, "count": len(ids), "max_model_len": engine.context}

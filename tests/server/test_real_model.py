"""The official SDKs against `python -m engine.serve` with SmolLM2."""

import json
import os

import pytest
from pydantic import BaseModel, Field

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from tests.end_to_end.programs import CPU
from tests.peer_files import give_up
from tests.server.programs import running
from tests.server.scripted import anthropic_client, openai_client

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions
MODEL = os.environ.get("WINDLASS_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Oslo?"}]
RESULT = "It is snowing in Oslo."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
GREEDY = {"model": "smol", "extra_body": {"temperature": 0}}


class Capital(BaseModel):
    city: str = Field(pattern="^[A-Z][a-z]{1,9}$")


@pytest.fixture(scope="module")
def smol():
    try:
        path = open_checkpoint(MODEL).path
    except EngineError as error:
        give_up(str(error))
    flags = ("--port", 0, "--context", 2048, "--served-model-name", "smol", "--api-key", "k")
    with running(path, *CPU, *flags) as program:
        yield program


# Each SDK has one test, so that parallel runs load the model at most twice.
def test_openai_sdk(smol):
    client = openai_client(smol.url, "k")
    check_chat(client.chat.completions)
    check_chat_tools(client.chat.completions)
    check_responses(client.responses)
    check_completions(client.completions)
    assert "France" not in smol.log


def check_chat(chat):
    request = {"messages": QUESTION, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    (whole,) = chat.create(**GREEDY, **request).choices
    assert "Paris" in whole.message.content
    entries = whole.logprobs.content
    assert b"".join(bytes(each.bytes) for each in entries).decode() == whole.message.content
    assert all(each.token == each.top_logprobs[0].token for each in entries)
    with chat.stream(**GREEDY, **request, stream_options={"include_usage": True}) as stream:
        streamed = stream.current_completion_snapshot if list(stream) else None
    assert streamed.choices[0].message.content == whole.message.content
    assert len(streamed.choices[0].logprobs.content) == len(entries)
    assert streamed.usage.prompt_tokens_details.cached_tokens == streamed.usage.prompt_tokens - 1

    parsed = chat.parse(**GREEDY, messages=QUESTION, response_format=Capital, max_tokens=40)
    assert parsed.choices[0].message.parsed.city == "Paris"


def check_chat_tools(chat):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    forced = {"type": "function", "function": {"name": "weather"}}
    request = {**GREEDY, "tools": tools, "max_tokens": 60}
    with chat.stream(messages=WEATHER, tool_choice=forced, **request) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    assert choice.finish_reason == "tool_calls"
    history = [
        *WEATHER,
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": RESULT},
    ]
    answer = chat.create(messages=history, **request | {"max_tokens": 8})
    assert answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > answer.usage.prompt_tokens // 2


def check_responses(responses):
    request = {**GREEDY, "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}]}
    forced = {"type": "function", "name": "weather"}
    with responses.stream(input=WEATHER, tool_choice=forced, **request) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert json.loads(call.arguments) == {"city": "Oslo"}
    answer = responses.create(
        previous_response_id=first.id,
        input=[{"type": "function_call_output", "call_id": call.call_id, "output": RESULT}],
        max_output_tokens=8,
        top_logprobs=1,
        **request,
    )
    (part,) = answer.output[0].content
    assert part.text.strip() == "".join(each.token for each in part.logprobs).strip() != ""
    assert answer.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def check_completions(completions):
    request = {"model": "smol", "prompt": "Once upon a", "max_tokens": 4, "temperature": 1.5}
    first, second = (each.text for each in completions.create(**request, seed=1, n=2).choices)
    assert completions.create(**request, seed=2).choices[0].text == second != first

    request = {**GREEDY, "logprobs": 1}
    (next_word,) = completions.create(prompt="Once upon a", max_tokens=1, **request).choices
    text = "Once upon a" + next_word.text
    (scored,) = completions.create(prompt=text, echo=True, max_tokens=0, **request).choices
    assert (scored.text, scored.logprobs.text_offset) == (text, [0, 4, 9, 11])
    expected = next_word.logprobs.token_logprobs[0]
    assert scored.logprobs.token_logprobs[::3] == [None, pytest.approx(expected, abs=1e-2)]


def test_anthropic_sdk(smol):
    messages = anthropic_client(smol.url, "k").messages
    begun = [*QUESTION, {"role": "assistant", "content": "It is the city of"}]
    reply = messages.create(**GREEDY, messages=begun, max_tokens=20, stop_sequences=[".", ","])
    assert (reply.content[0].text, reply.stop_reason) == (" Paris", "stop_sequence")

    tools = [{"name": "weather", "input_schema": SCHEMA}]
    forced = {"type": "tool", "name": "weather"}
    asked = messages.create(
        **GREEDY, messages=WEATHER, tools=tools, tool_choice=forced, max_tokens=60
    )
    (call,) = asked.content
    assert (call.input, asked.stop_reason) == ({"city": "Oslo"}, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": asked.content}, {"role": "user", "content": [result]}]
    request = {"messages": WEATHER + turns, "tools": tools}
    count = messages.count_tokens(model="smol", **request).input_tokens
    for hash in ("1a2b", "3c4d"):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={hash};"}]
        with messages.stream(**GREEDY, system=system, max_tokens=8, **request) as stream:
            usage = next(iter(stream)).message.usage
            assert usage.input_tokens + usage.cache_read_input_tokens == count
            assert stream.get_final_text()
    assert usage.input_tokens == 1

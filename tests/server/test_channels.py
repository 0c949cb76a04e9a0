"""gpt-oss and Gemma 4 think, call a tool, and get their own turn back, in every dialect."""

import json

import pytest

from tests.server.scripted import HELLO
from tests.server.test_dialects import CHAT_TOOLS, MESSAGES_TOOLS, RESPONSES_TOOLS, chat_reply

# What the model writes, and how the next prompt ends.
TURNS = {
    "openai-gpt-oss-120b": (
        "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}',
        "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant to=functions.weather"
        '<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|><|start|>functions.weather '
        'to=assistant<|channel|>commentary<|message|>"rain"<|end|><|start|>assistant',
    ),
    "google-gemma-4-31B-it": (
        turn := '<|channel>thought\nhmm\n<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>}'
        "<tool_call|>",
        turn + '<|tool_response>response:weather{value:<|"|>rain<|"|>}<tool_response|>',
    ),
}
CITY = {"city": "Oslo"}


@pytest.mark.parametrize("template", TURNS)
def test_a_round_of_tool_use(server_with, template):
    script, ending = TURNS[template]
    server, fields = server_with(template, script), {"reasoning_effort": "high"}
    assert chat_reply(server, True, tools=CHAT_TOOLS, **fields) == ("hmm", "", [CITY])

    route, fields = "/v1/chat/completions", fields | {"tools": CHAT_TOOLS}
    asked = server.post(route, **fields).json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "rain"}
    server.post(route, messages=[*HELLO, asked, result], **fields)
    assert server.prompt.endswith(ending)

    route, fields = "/v1/responses", {"tools": RESPONSES_TOOLS, "reasoning": {"effort": "high"}}
    thought, call = server.post(route, **fields).json()["output"]
    assert (thought["content"][0]["text"], json.loads(call["arguments"])) == ("hmm", CITY)
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "rain"}
    server.post(route, input=[*HELLO, thought, call, result], **fields)
    assert server.prompt.endswith(ending)

    fields = {"tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}, "max_tokens": 999}
    thought, call = blocks = server.post("/v1/messages", **fields).json()["content"]
    assert (thought["thinking"], call["input"]) == ("hmm", CITY)
    result = [{"type": "tool_result", "tool_use_id": call["id"], "content": "rain"}]
    turns = [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": result}]
    server.post("/v1/messages", messages=turns, **fields)
    assert server.prompt.endswith(ending)

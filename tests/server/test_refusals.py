"""Bad requests, and requests past a limit."""

import copy
import json
import socket
from functools import reduce
from operator import getitem

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.server.limits import MAX_BODY_BYTES, MAX_NESTING
from tests.server.scripted import BODIES, HELLO, events_in, scripted, write_model

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
TEXT = [{"type": "text", "text": "hi"}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SHARED = {
    "model": "m",
    "stream": False,
    "temperature": 1,
    "top_p": 1,
    "top_k": 1,
    "min_p": 0,
    "seed": 1,
    "logit_bias": {"5": 1},
    "ignore_eos": False,
    "presence_penalty": 0,
}
CHAT = {
    "messages": [
        {"role": "user", "content": TEXT, "name": "n"},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "r"},
        {"role": "tool", "tool_call_id": "c", "content": "x"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": "auto",
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "stream_options": {"include_usage": True},
    "chat_template_kwargs": {"enable_thinking": True},
    "n": 1,
    "stop": ["x"],
    "logprobs": True,
    "top_logprobs": 1,
    "max_completion_tokens": 9,
    "reasoning_effort": "low",
    "parallel_tool_calls": True,
}
MESSAGES = {
    "system": TEXT,
    "messages": [
        *HELLO,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "r"},
                {"type": "tool_use", "id": "c", "name": "f", "input": {}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "max_tokens": 9,
    "stop_sequences": ["x"],
    "thinking": {"type": "enabled"},
}
RESPONSES = {
    "input": [
        {"type": "message", "role": "user", "content": TEXT},
        {"type": "reasoning", "summary": TEXT},
        {"type": "function_call", "call_id": "c", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "x"},
    ],
    "tools": [
        {"type": "function", **FUNCTION},
        {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]},
    ],
    "tool_choice": "auto",
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "instructions": "i",
    "max_output_tokens": 9,
    "reasoning": {"effort": "low"},
    "store": True,
    "include": [],
    "previous_response_id": None,
    "metadata": {},
}
FULL_BODIES = {
    "/v1/chat/completions": SHARED | CHAT,
    "/v1/completions": SHARED | {"prompt": [[1], "x"], "echo": True, "logprobs": 1, "best_of": 1},
    "/v1/responses": SHARED | RESPONSES,
    "/v1/messages": SHARED | MESSAGES,
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": {"prompt": "hi", "add_special_tokens": True},
    "/detokenize": {"tokens": [1]},
}
ODD = (None, True, 0, -2, 1.5, 300, 10**30, 10**400, float("nan"), "", "x", "\ud800", "<|im_end|>")
JUNK = st.recursive(
    st.sampled_from(ODD),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(("type", "role", "name", "x")), inner, max_size=2)
    ),
    max_leaves=3,
)


def paths_in(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (*path, key)
        yield from paths_in(value[key], (*path, key))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model") / "tiny.gguf", "Qwen3-Coder")
    with scripted(model) as server:
        yield server


def complaint(response, status=400):
    """Checks the error's shape, and returns its message."""
    assert response.status_code == status, response.text
    body = response.json()
    if response.url.path.startswith("/v1/messages"):
        assert (body["type"], body["error"].keys()) == ("error", {"type", "message"})
    else:
        assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]["message"]


@pytest.mark.parametrize("route", FULL_BODIES)
def test_a_damaged_request_is_answered_or_refused_by_field(shared, route):
    full = json.loads(json.dumps(FULL_BODIES[route]))
    assert shared.http.post(route, json=full).status_code == 200

    @settings(derandomize=True, deadline=None, database=None, max_examples=2 * len(str(full)) // 20)
    @given(st.sampled_from(list(paths_in(full))), JUNK)
    def check(path, junk):
        body = copy.deepcopy(full)
        reduce(getitem, path[:-1], body)[path[-1]] = junk
        response = shared.http.post(route, content=json.dumps(body))
        if response.status_code != 200:
            assert complaint(response).startswith(path[0])

    check()


@pytest.mark.parametrize(
    ("route", "fields", "field"),
    [
        ("/v1/chat/completions", {"top_p": 2}, "top_p"),
        ("/v1/chat/completions", {"messages": [*HELLO, {"role": "cat"}]}, "messages[1].role"),
        ("/v1/chat/completions", {"tool_choice": "required"}, "tool_choice"),
        ("/v1/chat/completions", {"functions": [FUNCTION]}, "functions"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        ("/v1/completions", {"prompt": [99999]}, "prompt"),
        ("/v1/completions", {"prompt": ["x"] * 65, "n": 2}, "prompt"),
        ("/v1/responses", {"reasoning": {"effort": "lots"}}, "reasoning.effort"),
        (
            "/v1/responses",
            {"text": {"format": {"type": "json_schema", "schema": {"type": "cat"}}}},
            "text.format.schema",
        ),
        ("/v1/messages", {"max_tokens": None}, "max_tokens"),
        ("/v1/messages", {"stop_sequences": ["x"] * 65}, "stop_sequences"),
    ],
)
def test_the_field_has_the_clients_own_name(shared, route, fields, field):
    assert complaint(shared.post(route, stream=True, **fields)).startswith(
        (f"{field} ", f"{field}:")
    )


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe{\0}\0", b"[" * 100_000])
def test_a_body_that_is_no_json_object(shared, body):
    for route in BODIES:
        assert complaint(shared.http.post(route, content=body)).startswith("The body")


def test_nesting_is_limited(shared):
    def nested(levels):
        return reduce(lambda inner, _: [inner], range(levels - 1), [])

    assert shared.post("/v1/responses", metadata=nested(MAX_NESTING - 1)).status_code == 200
    message = complaint(shared.post("/v1/responses", metadata=nested(MAX_NESTING)))
    assert message.startswith("metadata") and str(MAX_NESTING) in message


def test_a_large_body_is_refused_before_it_is_read(shared):
    with socket.create_connection(shared.address) as connection:
        head = f"Host: localhost\r\nContent-Length: {MAX_BODY_BYTES + 1}"
        connection.sendall(f"POST /v1/messages HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    unannounced = (b" " * (1 << 20) for _ in range((MAX_BODY_BYTES >> 20) + 1))
    assert "32 MiB" in complaint(shared.http.post("/v1/messages", content=unannounced), 413)


def test_an_overlong_prompt_is_refused_with_both_counts(tiny):
    result = "x" * 800
    history = [{"role": "system", "content": "s"}, *HELLO, CHAT["messages"][1]]
    blocks = [{"type": "tool_result", "tool_use_id": "c", "content": result}]
    overlong = {
        "/v1/chat/completions": {"messages": [*history, {"role": "tool", "content": result}]},
        "/v1/responses": {"input": [*RESPONSES["input"][:3], {"role": "user", "content": result}]},
        "/v1/messages": {
            "messages": [*MESSAGES["messages"][:2], {"role": "user", "content": blocks}]
        },
        "/v1/completions": {"prompt": result},
    }
    counters = {"/v1/responses": "/input_tokens", "/v1/messages": "/count_tokens"}
    with scripted(tiny, context=512) as server:
        for route, fields in overlong.items():
            counter = route + counters[route] if route in counters else "/tokenize"
            counts = server.post(counter, **fields).json()
            count = counts.get("input_tokens") or counts["count"]
            response = server.post(route, stream=True, **fields)
            assert f"too long: {count} tokens" in complaint(response) and count > 800
            assert "holds 512" in complaint(response)
            assert response.json()["error"].get("code") in (None, "context_length_exceeded")
            assert events_in(server.post(route, stream=True))
        assert len(server.workers.requests) == len(overlong)


@pytest.mark.parametrize("characters", [9000, 2_000_000])
def test_codex_and_aider_recognise_an_overlong_prompt(shared, characters):
    body, codex = {"input": "x" * characters, "stream": True}, {"originator": "codex_cli_rs"}
    last = events_in(shared.http.post("/v1/responses", json=body, headers=codex))[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    # One of the phrases that LiteLLM, and so Aider, knows this error by.
    phrase = "is longer than the model's context length"
    assert phrase in complaint(shared.http.post("/v1/responses", json=body))


def test_unknown_routes_and_methods(shared):
    assert "/v1" in complaint(shared.http.post("/chat/completions"), 404)
    assert "GET" in complaint(shared.http.get("/v1/messages"), 405)
    assert shared.http.get("/docs").status_code == 404


def test_the_log_holds_nothing_of_a_request(shared):
    secret = [{"role": "user", "content": "swordfish"}]
    shared.workers.script = "swordfish"
    assert shared.post("/v1/chat/completions", messages=secret).status_code == 200
    complaint(shared.post("/v1/chat/completions", messages=secret, reasoning_effort="swordfish"))
    assert "400" in shared.log[-1] and "swordfish" not in "".join(shared.log)

"""What clients send and expect, with scripted model output. The SDKs' types are the reference."""

import json

import pytest
from pydantic import TypeAdapter

from engine.server.dialects.response_store import ResponseStore
from tests.server.scripted import CHAT_ROUTES, ENDING, HELLO, events_in, scripted, tokens
from tests.tiny_models import START_ID

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions
QWEN, CODER, GLM = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "GLM-4.6"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells the weather", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSES_TOOLS = [{"type": "function", **FUNCTION}]
MESSAGES_TOOLS = [{"name": "weather", "description": "Tells the weather", "input_schema": SCHEMA}]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


BUSY_REPLY = (
    f"<think>hmm</think>Sure.\n{call('weather', city='Oslo')}\n{call('weather', city='Lima')}"
)
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]


def past_call(id, arguments='{"city": "Oslo"}', result="rain"):
    made = {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [made]},
        {"role": "tool", "tool_call_id": id, "content": result},
    ]


def chat_reply(server, stream, **fields):
    """Reasoning, content, and each call's arguments."""
    response = server.post("/v1/chat/completions", stream=stream, **fields)
    assert response.status_code == 200, response.text
    if stream:
        parts = [event["choices"][0]["delta"] for event in events_in(response)]
    else:
        parts = [response.json()["choices"][0]["message"]]
    arguments = {}
    for part in parts:
        for number, each in enumerate(part.get("tool_calls", ())):
            index = each.get("index", number)
            arguments[index] = arguments.get(index, "") + each["function"]["arguments"]
    texts = ("".join(p.get(key) or "" for p in parts) for key in ("reasoning_content", "content"))
    return *texts, list(map(json.loads, arguments.values()))


def test_two_streamed_calls_have_their_own_indexes_and_ids(server_with):
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    server = server_with(QWEN, BUSY_REPLY)
    with server.openai.chat.completions.stream(model="m", messages=HELLO, tools=CHAT_TOOLS) as s:
        (choice,) = s.get_final_completion().choices
    calls = choice.message.tool_calls
    assert [each.index for each in calls] == [0, 1]
    assert len({each.id for each in calls}) == 2
    assert [json.loads(each.function.arguments) for each in calls] == CITIES
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "hmm")

    fields = {"tools": CHAT_TOOLS, "stream_options": {"include_usage": True}}
    whole = ChatCompletion.model_validate(server.post("/v1/chat/completions", **fields).json())
    chunks = events_in(server.post("/v1/chat/completions", stream=True, **fields))
    assert [ChatCompletionChunk.model_validate(each) for each in chunks][-1].usage == whole.usage
    assert whole.usage.completion_tokens_details.reasoning_tokens > 0


def test_responses_events_have_the_sdks_types_and_order(server_with):
    from openai.types.responses import Response, ResponseStreamEvent

    server = server_with(QWEN, BUSY_REPLY)
    events = events_in(server.post("/v1/responses", tools=RESPONSES_TOOLS, stream=True))
    types = {kind.model_fields["type"].annotation.__args__[0]: kind
             for kind in ResponseStreamEvent.__origin__.__args__}  # fmt: skip
    for event in events:
        types[event["type"]].model_validate(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]

    with server.openai.responses.stream(model="m", input="hi", tools=RESPONSES_TOOLS) as stream:
        streamed = stream.get_final_response()
    whole = Response.model_validate(server.post("/v1/responses", tools=RESPONSES_TOOLS).json())
    for response in (streamed, whole):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text.strip()) == ("hmm", "Sure.")
        assert [json.loads(each.arguments) for each in calls] == CITIES


def test_messages_events_have_the_sdks_types_and_order(server_with):
    from anthropic.types import Message, RawMessageStreamEvent

    server = server_with(QWEN, BUSY_REPLY)
    fields = {"tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}, "max_tokens": 999}
    validate = TypeAdapter(RawMessageStreamEvent).validate_python
    for event in events_in(server.post("/v1/messages", stream=True, **fields)):
        validate(event)
    with server.anthropic.messages.stream(model="m", messages=HELLO, **fields) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, Message.model_validate(server.post("/v1/messages", **fields).json())):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text.strip()) == ("hmm", "Sure.")
        assert thought.signature
        assert ([each.input for each in calls], message.stop_reason) == (CITIES, "tool_use")


def test_one_conversation_gives_one_prompt_in_every_dialect(server_with):
    server = server_with(QWEN)
    asked, answered = past_call("c1")
    asked |= {"content": "Sure.", "reasoning_content": "hmm"}
    messages = [{"role": "system", "content": "Be brief."}, *HELLO, asked, answered]
    server.post("/v1/chat/completions", messages=messages, tools=CHAT_TOOLS)
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hmm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Sure."}]},
        {"type": "function_call", "call_id": "c1", **asked["tool_calls"][0]["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "rain"},
    ]
    server.post("/v1/responses", instructions="Be brief.", input=items, tools=RESPONSES_TOOLS)
    blocks = [
        {"type": "thinking", "thinking": "hmm", "signature": "x"},
        {"type": "text", "text": "Sure.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = [{"type": "tool_result", "tool_use_id": "c1", "content": "rain"}]
    turns = [*HELLO, {"role": "assistant", "content": blocks}, {"role": "user", "content": result}]
    fields = {"system": "Be brief.", "tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}}
    server.post("/v1/messages", messages=turns, **fields)
    first, second, third = (request.prompt for request in server.workers.requests)
    assert first == second == third
    assert all(word in server.prompt for word in ("Be brief.", "hmm", "Oslo", "rain", "Tells"))
    assert server.post("/tokenize", messages=messages, tools=CHAT_TOOLS).json()["tokens"] == [
        *first
    ]
    counted = server.openai.responses.input_tokens.count(
        instructions="Be brief.", input=items, tools=RESPONSES_TOOLS
    )
    assert counted.input_tokens == len(first)


def test_every_chat_route_gives_one_start_token(server):
    for route in CHAT_ROUTES:
        assert server.post(route).status_code == 200
        assert server.workers.requests[-1].prompt.count(START_ID) == 1


@pytest.mark.parametrize("template", [CODER, GLM])
def test_past_arguments_reach_the_template_parsed(server_with, template):
    server = server_with(template)
    history = [*HELLO, *past_call("c1")]
    assert server.post("/v1/chat/completions", messages=history, tools=CHAT_TOOLS).is_success
    history[1] = past_call("c1", {"city": "Oslo"})[0] | {"content": ""}
    plain = server.service.library.resident.engine._model.template
    assert server.prompt.removeprefix("<|begin|>") == plain.render(history, tools=CHAT_TOOLS)


def test_reasoning_that_the_prompt_opened(server_with):
    server = server_with("Qwen3.5-4B", "hmm</think>Four")
    for stream in (False, True):
        assert chat_reply(server, stream) == ("hmm", "Four", [])
        assert chat_reply(server, stream, max_tokens=3) == ("hmm", "", [])


def test_each_dialect_switches_reasoning(server_with):
    server = server_with(QWEN)
    for route, fields, thinks in (
        ("/v1/chat/completions", {}, True),
        ("/v1/chat/completions", {"reasoning_effort": "none"}, False),
        ("/v1/chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}, False),
        ("/v1/responses", {"reasoning": {"effort": "none", "summary": "auto"}}, False),
        ("/v1/messages", {}, False),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ("/v1/messages", {"output_config": {"effort": "max"}}, True),
    ):
        assert server.post(route, **fields).status_code == 200
        assert ("</think>" not in server.prompt) == thinks, fields


def test_the_effort_can_change_within_a_conversation(server_with):
    server = server_with("openai-gpt-oss-120b")
    item = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    entry = {"role": "system", "output_config": {"effort": "high"}}
    for route, fields in {
        "/v1/responses": {"input": [item, *HELLO], "reasoning": {"effort": "low"}},
        "/v1/messages": {"messages": [*HELLO, entry], "output_config": {"effort": "low"}},
    }.items():
        assert server.post(route, **fields).status_code == 200
        assert "Reasoning: high" in server.prompt


@pytest.mark.parametrize(
    ("template", "frame", "argument"),
    [
        (CODER, "\n<function=write>\n{}</function>\n", "<parameter={}>\n{}\n</parameter>\n"),
        (GLM, "write\n{}", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"),
    ],
)
def test_xml_arguments_keep_their_spaces_and_declared_types(server_with, template, frame, argument):
    values = {"text": "    pass\n", "code": "00742", "flag": "false", "count": 3}
    kinds = {name: {"type": "integer" if name == "count" else "string"} for name in values}
    function = {"name": "write", "parameters": {"type": "object", "properties": kinds}}
    inner = frame.format("".join(argument.format(*pair) for pair in values.items()))
    server = server_with(template, f"<tool_call>{inner}</tool_call>")
    for stream in (False, True):
        tools = [{"type": "function", "function": function}]
        assert chat_reply(server, stream, tools=tools)[2] == [values]


def test_malformed_channel_headers_still_give_the_answer(server_with):
    server = server_with("openai-gpt-oss-120b")
    for opening in ("<|channel|>junk", "<|channel|>analysis<|channel|>analysis"):
        final = "<|start|>assistant<|channel|>final<|message|>ok"
        server.workers.script = f"{opening}<|message|>hmm<|end|>{final}"
        assert chat_reply(server, stream=True)[1] == "ok"


def test_kimi_gets_call_ids_in_its_own_form(server_with):
    server = server_with("Kimi-K2-Instruct")
    ids = ("call_a", "toolu_b", "x9")
    history = HELLO + [m for n, id in enumerate(ids) for m in past_call(id, result=f"result {n}")]
    assert server.post("/v1/chat/completions", messages=history, tools=CHAT_TOOLS).is_success
    for number in range(len(ids)):
        assert f"begin|>functions.weather:{number}<" in server.prompt
        assert f"functions.weather:{number}\nresult {number}" in server.prompt


def test_codex_tools(server_with):
    patch = "*** Begin Patch\n+  é\n"
    server = server_with(QWEN, call("apply_patch", input=patch) + call("mcp__maps__weather"))
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    request = {
        "tools": [
            *RESPONSES_TOOLS,
            {"type": "web_search", "external_web_access": False},
            {"type": "image_generation", "output_format": "png"},
            {"type": "namespace", "name": "mcp__maps__", "tools": RESPONSES_TOOLS},
            {"type": "custom", "name": "apply_patch", "format": grammar},
        ],
        "instructions": "You are a coding agent.",
        "include": ["reasoning.encrypted_content"],
        "reasoning": None,
        "store": False,
        "prompt_cache_key": "a",
        "text": {"verbosity": "low"},
        "stream": True,
    }
    items = [{"type": "message", "role": "developer", "content": "No network."}, *HELLO]
    last = events_in(server.post("/v1/responses", input=items, **request))[-1]
    assert last["type"] == "response.completed"
    assert all(word in server.prompt for word in ('"weather"', "start: PATCH", "No network."))
    custom, spaced = output = last["response"]["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", patch)
    assert (spaced["namespace"], spaced["name"]) == ("mcp__maps__", "weather")

    image = [{"type": "input_image", "image_url": "data:image/png;base64,"}]
    results = [
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "applied"},
        {"type": "function_call_output", "call_id": spaced["call_id"], "output": image},
    ]
    events_in(server.post("/v1/responses", input=items + output + results, **request))
    turn = server.prompt.partition("<|im_start|>assistant")[2]
    assert all(word in turn for word in ("Begin Patch", "maps__weather", "applied", "left out"))
    assert server.http.get(f"/v1/responses/{last['response']['id']}").status_code == 404


def test_codex_gives_a_subagent_its_task(server):
    def send(payload):
        content = [
            {"type": "input_text", "text": "Task:"},
            {"type": "encrypted_content", "encrypted_content": payload},
        ]
        item = {"type": "agent_message", "author": "/root", "recipient": "/root/a"}
        return server.post("/v1/responses", input=[item | {"content": content}])

    assert send("Count the files.").status_code == 200
    assert "user\nTask:\nCount the files." in server.prompt
    assert send("gAAAAABo").json()["error"]["param"] == "input[0].content[1]"


def test_requests_can_refer_to_stored_responses(server):
    import openai

    responses = server.openai.responses
    first = responses.create(model="m", instructions="Be brief.", input="one")
    second = responses.create(model="m", previous_response_id=first.id, input="two")
    referred = server.prompt
    assert "Be brief." not in referred
    one, two = ({"role": "user", "content": text} for text in ("one", "two"))
    for middle in ({"type": "item_reference", "id": first.output[0].id}, first.output[0]):
        responses.create(model="m", input=[one, middle, two])
        assert server.prompt == referred
    assert responses.retrieve(second.id) == second
    responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        responses.create(model="m", previous_response_id=first.id, input="two")


def test_the_store_drops_what_was_used_least_recently():
    store = ResponseStore(most_bytes=250)
    for id in "abc":
        store.keep([json.dumps(id * 80)], {"id": id, "output": []})
        store.response("a")
    assert [id for id in "abc" if store.response(id)] == ["a", "c"]


def test_a_long_conversation_can_still_refer_to_its_first_answer(tiny, monkeypatch):
    monkeypatch.setattr("engine.server.app.ResponseStore", lambda: ResponseStore(20_000))
    items = [{"role": "user", "content": "x" * 5000}]
    with scripted(tiny) as server:
        for _ in range(6):
            response = server.post("/v1/responses", input=items)
            assert response.status_code == 200, response.text
            items += [{"type": "item_reference", "id": response.json()["output"][0]["id"]}, *HELLO]


def test_claude_codes_system_entries_and_billing_line_keep_the_prefix(server_with):
    server = server_with("Qwen3.5-4B")  # which takes a system message only first
    later = [
        {"role": "system", "content": [{"type": "text", "text": "Plan mode is on."}]},
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "Go on."},
    ]
    prompts = []
    for hash, messages in (("1a2b", HELLO), ("3c4d", HELLO + later)):
        texts = (f"x-anthropic-billing-header: cc_version=2.1; cch={hash};", "You write code.")
        system = [{"type": "text", "text": text} for text in texts]
        tools = [*MESSAGES_TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
        body = {"system": system, "messages": messages, "tools": tools, "max_tokens": 32000}
        assert server.http.post("/v1/messages?beta=true", json=body).status_code == 200
        prompts.append(server.prompt)
    assert "Plan mode is on." in prompts[1]
    assert prompts[1].startswith(prompts[0].rpartition("<|im_end|>")[0])
    assert "You write code." in prompts[0]


def test_files_that_agents_put_after_a_result_are_left_out_like_its_own(server):
    url = "data:image/png;base64,"
    files = [{"type": "image_url", "image_url": {"url": url}}, {"type": "file", "file": {}}]
    items = [
        {"type": "function_call_output", "call_id": "c", "output": "read"},
        {"role": "user", "content": [{"type": "input_image", "image_url": url}] * 2},
    ]
    blocks = [
        {"type": "tool_result", "tool_use_id": "c", "content": "read"},
        *(
            {"type": kind, "source": {"type": "base64", "data": ""}}
            for kind in ("document", "image")
        ),
    ]
    for route, fields in {
        "/v1/chat/completions": {"messages": [*past_call("c"), {"role": "user", "content": files}]},
        "/v1/responses": {"input": items},
        "/v1/messages": {"messages": [{"role": "user", "content": blocks}]},
    }.items():
        assert server.post(route, **fields).status_code == 200, route
        assert server.prompt.count("was left out") == 2


def test_a_deferred_tool_is_defined_where_it_was_found(server_with):
    server = server_with(QWEN, call("forecast", city="Oslo"))
    server.post("/v1/messages", tools=MESSAGES_TOOLS)
    earlier = server.prompt.rpartition("<|im_end|>")[0]
    found = [{"type": "tool_reference", "tool_name": "forecast"}]
    blocks = {
        "assistant": {"type": "tool_use", "id": "c", "name": "weather", "input": {}},
        "user": {"type": "tool_result", "tool_use_id": "c", "content": found},
    }
    turns = [{"role": role, "content": [block]} for role, block in blocks.items()]
    deferred = {"name": "forecast", "description": "Looks ahead", "defer_loading": True}
    tools = [deferred | {"input_schema": SCHEMA}, *MESSAGES_TOOLS]
    reply = server.post("/v1/messages", messages=HELLO + turns, tools=tools).json()
    assert server.prompt.startswith(earlier) and "Looks ahead" in server.prompt
    assert reply["content"][0]["name"] == "forecast"


def test_tools_come_and_go_in_system_entries(server_with):
    server = server_with(QWEN, call("inline", city="Oslo"))
    server.post("/v1/messages", tools=MESSAGES_TOOLS)
    earlier = server.prompt.rpartition("<|im_end|>")[0]
    inline = {"name": "inline", "description": "Defined late", "input_schema": SCHEMA}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "forecast"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": inline}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    hosted = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "text", "text": "Searched."},
    ]
    turns = [{"role": "assistant", "content": hosted}, {"role": "system", "content": changes}]
    deferred = {"name": "forecast", "description": "Looks ahead", "defer_loading": True}
    tools = [deferred | {"input_schema": SCHEMA}, *MESSAGES_TOOLS]
    reply = server.post("/v1/messages", messages=HELLO + turns, tools=tools)
    assert reply.status_code == 200, reply.text
    assert reply.json()["content"][0]["name"] == "inline"
    assert server.prompt.startswith(earlier)
    words = ("Searched.", "Looks ahead", "Defined late", "no longer available: weather")
    assert all(each in server.prompt for each in words)


def test_characters_that_span_tokens_arrive_whole(server):
    text, server.workers.script = "🦊龘ñ\u2028", None
    server.service.keep_alive_seconds = 0.01  # so that the headers come before the first token
    pieces = []
    with server.openai.chat.completions.create(model="m", messages=HELLO, stream=True) as stream:
        for character in text:
            for token in tokens(character):
                server.workers.job(0).deliver([token])
            pieces.append(next(filter(None, (chunk.choices[0].delta.content for chunk in stream))))
        server.workers.job(0).deliver(ENDING)
    assert pieces == list(text)


def test_half_a_surrogate_pair_does_not_end_a_conversation(server):
    text = "a\ud83e 🦊 \udd8a\ud83e🦊 \\ud83e"
    history = [*HELLO, *past_call("c", json.dumps({"city": "O\ud99c"}), text)]
    response = server.http.post("/v1/chat/completions", content=json.dumps({"messages": history}))
    assert response.status_code == 200, response.text
    assert text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") in server.prompt
    assert "O\ufffd" in server.prompt


def test_stops_limits_and_prefill_in_each_dialect(server):
    server.workers.script = "one two three"
    chat = server.post("/v1/chat/completions", stop=" tw").json()["choices"][0]
    assert (chat["message"]["content"], chat["finish_reason"]) == ("one", "stop")
    message = server.post("/v1/messages", stop_sequences=["x", " th"]).json()
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", " th")
    assert server.post("/v1/messages", max_tokens=2).json()["stop_reason"] == "max_tokens"
    last = events_in(server.post("/v1/responses", max_output_tokens=2, stream=True))[-1]
    assert last["type"] == "response.incomplete"

    begun = [*HELLO, {"role": "assistant", "content": "Well,", "status": "in_progress"}]
    for route in CHAT_ROUTES:
        assert server.post(route, messages=begun, input=begun).status_code == 200
        assert server.prompt.endswith("assistant\nWell,")
    server.post("/v1/chat/completions", messages=begun, continue_final_message=False)
    assert server.prompt.endswith("Well,<|im_end|>\n<|im_start|>assistant\n")


def test_several_prompts_and_samples(server):
    done = server.openai.completions.create(model="m", prompt=[[1, 2], [3]], n=2, seed=5, echo=True)
    assert [choice.text for choice in done.choices] == ["\1\2ok", "\1\2ok", "\3ok", "\3ok"]
    assert [request.sampling.seed for request in server.workers.requests] == [5, 6, 5, 6]
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (3, 12)


def test_a_request_overrides_the_servers_defaults(tiny):
    with scripted(tiny, defaults={"temperature": 0.25, "top_k": 7}) as server:
        server.post("/v1/chat/completions", top_k=-1, seed=-1, logit_bias={"5": -100}, stop=[""])
        sampling = server.workers.requests[0].sampling
    assert (sampling.temperature, sampling.top_k, sampling.seed) == (0.25, 0, None)
    assert sampling.logit_bias == ((5, -100),)


def test_a_default_effort_is_counted_and_leaves_completions_alone(server_with):
    server = server_with(QWEN, defaults={"reasoning_effort": "none"})
    assert server.post("/v1/completions").status_code == 200
    server.post("/v1/chat/completions")
    assert server.prompt.endswith("</think>\n\n")
    counted = server.post("/tokenize", messages=HELLO).json()["tokens"]
    assert counted == [*server.workers.requests[-1].prompt]


def test_tokenize_and_models(server):
    assert server.post("/tokenize", prompt="xy").json()["tokens"] == [START_ID, *b"xy"]
    assert server.post("/tokenize", content="xy").json()["tokens"] == [*b"xy"]
    assert server.post("/detokenize", tokens=[*b"xy"]).json()["prompt"] == "xy"
    for client in (server.openai, server.anthropic):
        (model,) = client.models.list()
        assert type(model).model_validate(model.to_dict(mode="json")).id == "tiny"
        assert client.models.retrieve("tiny") == model

"""Each family's real template, from the messages to the prompt and from the reply to messages."""

import json
import re
from functools import partial
from itertools import takewhile
from operator import eq

import pytest

from engine.errors import RequestError
from engine.text.traits import Traits
from tests.replies.families import (
    FAMILIES,
    TOOLS,
    USER,
    asks,
    call,
    calls_of,
    family,
    result,
    source,
)
from tests.tiny_models import TEMPLATE

each_family = pytest.mark.parametrize("name", FAMILIES)
VALUES = {"code": 'print("é")\n', "count": 3}
R1 = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
QWEN, OSS = "Qwen-Qwen3-0.6B", "openai-gpt-oss-120b"


@each_family
def test_a_call_as_the_template_writes_it_is_read_back(name):
    model = family(name)
    assert Traits(model.template, model.tokenizer.added_tokens).tool_format.name == FAMILIES[name]
    options = {"tools": TOOLS, "reasoning_effort": "none"}
    before = model.prepare([USER], **options).prompt
    after = model.prepare([USER, asks(call("a", **VALUES)), result("a", "fine")], **options).prompt
    tokens = after[sum(takewhile(bool, map(eq, before, after))) :]
    # R1's template does not end a turn that has one call.
    ends = model.tokenizer.end_ids | {model.tokenizer.encode("<｜tool▁outputs▁begin｜>")[1]}
    end = next(at for at, id in enumerate(tokens) if id in ends & model.tokenizer.control_ids)
    reply = model.reply(tokens[:end], **options)
    assert (calls_of(reply), reply.finish_reason) == ([("run", VALUES)], "tool_calls")
    assert reply.text.replace("</think>", "").strip() == ""


@pytest.mark.parametrize("name", [*FAMILIES, TEMPLATE], ids=[*FAMILIES, "no tools"])
def test_no_part_of_an_agent_s_history_is_left_out(name):
    messages = [
        {"role": "developer", "content": "(0)"},
        {"role": "system", "content": "(1)"},
        {"role": "user", "content": "(2)"},
        {"role": "system", "content": "(3)"},
        asks(call("a", code="(4)"), call("b", "check", code="(5)")),
        result("b", "(7)"),
        result("a", "(6)"),
        asks(call("c", code="(8)"), content="Next.") | {"reasoning_content": "So."},
        result("c", [{"type": "text", "text": "(9)"}]),
        {"role": "assistant", "content": "(10)", "tool_calls": []},
        {"role": "system", "content": "(11)"},
        {"role": "user", "content": "(12)"},
    ]
    bare = {"name": "bare_tool", "description": None}
    text = family(name).text(messages, tools=[*TOOLS, bare])
    assert [number for number in range(13) if f"({number})" not in text] == []
    assert text.index("(6)") < text.index("(7)")
    assert "bare_tool" in text
    assert "None" not in text


# Gemma 2's has no system role either, like those of Mixtral and the first Mistrals.
@pytest.mark.parametrize("name", [*FAMILIES, "google-gemma-2-2b-it"])
def test_roles_may_come_in_the_orders_that_clients_send(name):
    roles = ["system", "assistant", "user", "user", "call", "tool", "user"]
    roles += ["assistant", "assistant", "user", "call", "tool"]
    shapes = {"call": lambda text: asks(call("a", code=text)), "tool": partial(result, "a")}
    messages = [
        shapes[role](f"({number})") if role in shapes else {"role": role, "content": f"({number})"}
        for number, role in enumerate(roles)
    ]
    messages[10:10] = [{"role": "assistant", "content": ""}, USER]
    for end, count in ((7, 7), (None, len(roles))):
        text = family(name).text(messages[:end], tools=TOOLS)
        assert list(map(int, re.findall(r"\((\d+)\)", text))) == list(range(count))


def test_a_template_that_needs_tools_is_not_taken_for_a_strict_one():
    messages = [{"role": "system", "content": "Rules"}, USER, USER]
    text = family("NousResearch-Hermes-3-Llama-3.1-8B-tool_use").text(messages, tools=TOOLS)
    assert "system\nRules" in text and text.count("user\nGo") == 2


def test_gpt_oss_takes_choices_whose_default_is_no_string():
    level = {"type": "integer", "enum": [1, 2], "default": 2}
    mode = {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None}
    tool = {"name": "run", "parameters": {"properties": {"level": level, "mode": mode}}}
    text = family(OSS).text([USER], tools=[tool])
    assert "level?: number, // default: 2" in text and "// default: null" in text


@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM-4.6", "GLM-4.7-Flash"])
def test_null_content_and_arguments_as_text_render_as_in_transformers(name):
    reference = pytest.importorskip("transformers.utils.chat_template_utils")
    given = call("a", **VALUES)
    parsed = given | {"function": {"name": "run", "arguments": VALUES}}
    (expected,), _ = reference.render_jinja_template(
        [[USER, asks(parsed, content=""), result("a", "fine")]],
        tools=TOOLS,
        chat_template=source(name),
        add_generation_prompt=True,
    )
    assert family(name).text([USER, asks(given), result("a", "fine")], tools=TOOLS) == expected


@pytest.mark.parametrize("name", [name for name in FAMILIES if "Kimi" in name])
@pytest.mark.parametrize("together", [False, True])
def test_kimi_sees_its_own_call_ids(name, together):
    ids = ["call_a", "toolu_b", "x9"]
    calls, results = [call(id, code=id) for id in ids], [result(id, f"of {id}") for id in ids]
    turns = [each for pair in zip(map(asks, calls), results, strict=True) for each in pair]
    messages = [asks(*calls), *reversed(results)] if together else turns
    text = family(name).text([USER, *messages], tools=TOOLS)
    expected = [(str(number), id) for number, id in enumerate(ids)]
    assert re.findall(r'functions\.run:(\d)<\|\w+\|>\{"code": "(\w+)"', text) == expected
    assert re.findall(r"Return of functions\.run:(\d)(?:\n|\\n)of (\w+)", text) == expected


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "deepseek-ai-DeepSeek-V3.1", OSS, "MiniMax-M2"])
def test_a_later_system_message_leaves_the_earlier_prompt_as_it_was(name):
    earlier = [{"role": "system", "content": "Rules"}, USER]
    later = [{"role": "system", "content": "Extra"}, {"role": "assistant", "content": "Yes"}, USER]
    before, after = family(name).text(earlier), family(name).text(earlier + later)
    kept = before[: before.rindex("Go") + 2]
    assert after.startswith(kept)
    assert "Extra" in after[len(kept) :]


@each_family
def test_one_start_token_and_no_control_token_from_any_message(name):
    model = family(name)
    controls = model.tokenizer.control_ids

    def control_tokens(text):
        escaped = call("a", code=text)
        escaped["function"]["arguments"] = escaped["function"]["arguments"].replace("<", "\\u003c")
        messages = [
            {"role": "user", "content": text},
            asks(escaped, content=text),
            result("a", text),
        ]
        tools = [
            {"name": "run", "description": text, "parameters": TOOLS[0]["function"]["parameters"]}
        ]
        return [id for id in model.prepare(messages, tools=tools).prompt if id in controls]

    plain = control_tokens("plain")
    assert plain.count(model.tokenizer.start_id) == 1
    assert control_tokens(" ".join(model.tokenizer.added_tokens[id] for id in controls)) == plain


def test_reasoning_that_the_prompt_opens():
    assert family(R1).text([USER]).endswith("<think>\n")
    reply = family(R1).reply("hmm</think>Four")
    assert (reply.reasoning, reply.text, reply.usage.reasoning_tokens) == ("hmm", "Four", 4)
    cut = family(R1).reply("hmm</thi", reason="max_tokens")
    assert (cut.reasoning, cut.text) == ("hmm</thi", "")


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        (QWEN, "assistant\n", "<think>\n\n</think>\n\n"),
        ("deepseek-ai-DeepSeek-V3.1", "｜><think>", "<think></think>"),
        (R1, "<think>\n", "<think>\n\n</think>\n\n"),
    ],
)
def test_reasoning_is_switched(name, on, off):
    assert family(name).text([USER], reasoning_effort="high").endswith(on)
    assert family(name).text([USER], reasoning_effort="none").endswith(off)
    assert family(name).reply("Four", reasoning_effort="none").text == "Four"


def test_template_variables_outrank_the_effort():
    assert "Reasoning: high" in family(OSS).text([USER], reasoning_effort="xhigh")
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert family(QWEN).text([USER], reasoning_effort="high", **off).endswith("</think>\n\n")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis",
        "<|channel|>junk??",
        "<|channel|><|channel|>analysis",
        "<|channel|>commentary<|channel|>commentary",
        "<|channel|>analysis to=browser.open",
    ],
)
@pytest.mark.parametrize("final", ["<|channel|>final", "<|channel|>analysis<|channel|>final"])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_gpt_oss_s_malformed_headers(header, final, tools):
    output = f"{header}<|message|>hm<|end|><|start|>assistant{final}<|message|>ok"
    reply = family(OSS).reply(output, tools=tools)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("hm", "ok", "end")


def test_gpt_oss_without_a_header_or_quoting_a_token():
    model = family(OSS)
    assert model.reply("ok").text == model.reply("<|channel|>final ok").text == "ok"
    quoting = "<|channel|>final<|message|>" + model.tokenizer.literal("Write <|end|> last.")
    assert model.reply(quoting).text == "Write <|end|> last."


@pytest.mark.parametrize("name", [QWEN, R1, OSS, "meta-llama-Llama-3.1-8B-Instruct"])
def test_a_prefilled_answer_goes_on(name):
    messages = [USER, {"role": "assistant", "content": "It is "}]
    assert family(name).text(messages, prefill=True).endswith("It is ")
    reply = family(name).reply(" four", messages, prefill=True)
    assert (reply.reasoning, reply.text) == ("", " four")


@pytest.mark.parametrize("last", [{"reasoning_content": "Let me"}, {"content": "<think>Let me"}])
def test_prefilled_reasoning_goes_on(last):
    messages = [USER, {"role": "assistant"} | last]
    assert family(QWEN).text(messages, prefill=True).endswith("assistant\n<think>Let me")
    reply = family(QWEN).reply(" see</think>Four", messages, prefill=True)
    assert (reply.reasoning, reply.text) == (" see", "Four")


def test_stops_count_in_the_answer_alone():
    output = (
        '<think>a.b</think>c<tool_call>{"name": "run", "arguments": {"code": "."}}</tool_call>d.e'
    )
    reply = family(QWEN).reply(output, tools=TOOLS, stop=".")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("a.b", "c\n\nd", "stop")
    assert calls_of(reply) == [("run", {"code": "."})]


def test_parallel_calls_and_tool_choice_none():
    model, output = (
        family(QWEN),
        '<tool_call>\n{"name": "run", "arguments": {}}\n</tool_call>\n' * 2,
    )
    assert len({each.id for each in model.reply(output, tools=TOOLS).tool_calls}) == 2
    one = model.reply(output, tools=TOOLS, parallel_tool_calls=False)
    assert (len(one.tool_calls), one.finish_reason) == (1, "tool_calls")
    assert model.reply(output, tools=TOOLS, tool_choice="none").text == output
    none, auto = model.prepare(tools=TOOLS, tool_choice="none"), model.prepare(tools=TOOLS)
    assert none.prompt == auto.prompt
    ((banned, _),) = none.request.sampling.logit_bias
    assert model.tokenizer.token_bytes(banned) == b"<tool_call>"
    assert family(OSS).text([USER], tools=TOOLS, tool_choice="none") == family(OSS).text([USER])


def test_a_spoiled_call_can_be_sent_back():
    cut = family(QWEN).reply('<tool_call>{"name": "run", "arguments": {"co', tools=TOOLS)
    answer = result(cut.tool_calls[0].id, "Not JSON")
    assert json.dumps('{"co') in family(QWEN).text([USER, cut.message, answer], tools=TOOLS)


@pytest.mark.parametrize(
    ("field", "messages", "options"),
    [
        ("messages", [], {}),
        ("messages[1].content", [USER, {"role": "user"}], {}),
        ("messages[0].tool_calls[0]", [asks({"id": "a"})], {}),
        ("messages[0].tool_calls[0].arguments", [asks({"name": "a", "arguments": [1]})], {}),
        ("tools[0].name", [USER], {"tools": [{"name": "a b"}]}),
        ("tools[2].name", [USER], {"tools": TOOLS * 2}),
        ("tool_choice", [USER], {"tools": TOOLS, "tool_choice": {"name": "other"}}),
        ("tool_choice", [USER], {"tool_choice": "required"}),
        ("reasoning_effort", [USER], {"reasoning_effort": "some"}),
        ("chat_template_kwargs", [USER], {"chat_template_kwargs": {"messages": []}}),
        ("prefill", [USER], {"prefill": True}),
        ("logit_bias", [USER], {"logit_bias": {1: float("nan")}}),
        ("top_p", [USER], {"top_p": 2}),
        ("json_schema", [USER], {"json_schema": {"type": "nothing"}}),
        ("json_schema", [USER], {"json_schema": {"$ref": "#/missing"}}),
        ("json_schema", [USER], {"json_schema": {"type": "array", "uniqueItems": True}}),
        (
            "tools[0].parameters",
            [USER],
            {"tools": [{"name": "a", "parameters": {"type": 1}}], "tool_choice": "required"},
        ),
    ],
)
def test_a_bad_request_names_its_field(field, messages, options):
    with pytest.raises(RequestError) as refusal:
        family(QWEN).prepare(messages, **options)
    assert refusal.value.field == field


def test_tools_are_refused_where_their_calls_could_not_be_read():
    with pytest.raises(RequestError, match="cannot read"):
        family("ByteDance-Seed-OSS").prepare(tools=TOOLS)

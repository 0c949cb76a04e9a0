"""Gemma 4's arguments, which are not JSON, and what else is peculiar to its template."""

import pytest

from tests.replies.families import TOOLS, USER, asks, call, calls_of, family, result
from tests.replies.test_grammar import accepts

GEMMA = "google-gemma-4-31B-it"
TREE = {
    "type": "object",
    "properties": {
        "size": {"type": "integer", "minimum": 1},
        "Kind": {"enum": ["oak", 2]},
        "parts": {"type": "array", "items": {"$ref": "#"}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "rest": {"type": "object"},
    },
    "required": ["size"],
}


def written(arguments):
    """With ' for the model's quote."""
    return "<|tool_call>call:run" + arguments.replace("'", '<|"|>') + "<tool_call|>"


@pytest.mark.parametrize(
    ("arguments", "values"),
    [
        (
            "{a:'{\"x\\n,}',b:{c d:[1.5,None,'',[]]}}",
            {"a": '{"x\\n,}', "b": {"c d": [1.5, None, "", []]}},
        ),
        ('{ \'a\' : true, "b": "x\\n", c: word,}', {"a": True, "b": "x\n", "c": "word"}),
    ],
)
def test_arguments_are_read_as_json(arguments, values):
    assert calls_of(family(GEMMA).reply(written(arguments), tools=TOOLS)) == [("run", values)]


@pytest.mark.parametrize(
    ("arguments", "is_valid"),
    [
        ("{size:1}", True),
        ("{Kind:'oak',note:null,parts:[{note:'a,}',size:2},{Kind:2,size:3}],size:1}", True),
        ("{rest:{any key:[true,'x',{a:-1.5}]},size:1}", True),
        ("{Kind:'oak'}", False),
        ("{Kind:'elm',size:1}", False),
        ("{size:0}", False),
        ("{,size:1}", False),
        ("{parts:[{}],size:1}", False),
        ("{other:1,size:1}", False),
    ],
)
def test_a_forced_call_follows_a_nested_schema(arguments, is_valid):
    tools = [{"name": "run", "parameters": TREE}]
    assert accepts(GEMMA, written(arguments), tools=tools, tool_choice="required") == is_valid


def test_reasoning_is_off_unless_it_is_asked_for():
    model = family(GEMMA)
    assert model.text([USER]).endswith("<|channel>thought\n<channel|>")
    reply = model.reply("<|channel>thought\nhm\n<channel|>Four", reasoning_effort="high")
    assert (reply.reasoning, reply.text) == ("hm", "Four")
    begun = [USER, {"role": "assistant", "reasoning_content": "So"}]
    assert model.text(begun, prefill=True, reasoning_effort="high").endswith("thought\nSo")


def test_text_before_a_call_does_not_end_the_turn():
    messages = [USER, asks(call("a", code="x"), content="First."), result("a", "fine")]
    text = family(GEMMA).text(messages, tools=TOOLS)
    assert text.endswith("<tool_response|>")
    assert text.index("First.") < text.index("call:run")

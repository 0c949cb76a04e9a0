"""Whatever a grammar lets a model write, the parser reads as what was asked for."""

import json
from functools import cache

import numpy as np
import pytest

from engine.errors import EngineError
from engine.replies.deep_schemas import MAX_REFERENCE_DEPTH
from tests.replies.families import FAMILIES, TOOLS, calls_of, family

ONE_OF_EACH = list({row: name for name, row in reversed(FAMILIES.items())}.values())
each_format = pytest.mark.parametrize("name", ONE_OF_EACH)
SCHEMA = {
    "type": "object",
    "properties": {"mood": {"$ref": "#/$defs/mood"}, "age": {"type": "integer", "maximum": 9}},
    "required": ["mood", "age"],
    "additionalProperties": False,
    "$defs": {"mood": {"enum": ["glad", "sad"]}},
}


@cache
def vocabulary(name):
    return family(name).preparer.vocabulary()


def babble(name, seed, **options):
    """The reply of a model that writes at random, but soon ends any free text."""
    model, random = family(name), np.random.default_rng(seed)
    request = model.prepare(**options).request
    matcher = request.grammar.start(vocabulary(name))
    endings = ['"', "</think>", "[/THINK]", "<|end|>", "</parameter>", "</arg_value>"]
    endings += ['<|"|>', "<channel|>", "</｜DSML｜parameter>"]
    tokens, planned = [], []
    while not tokens or tokens[-1] not in request.end_tokens:
        logits = random.random(len(vocabulary(name).tokens)).astype(np.float32)
        matcher.mask(logits)
        if np.isfinite(logits).sum() > 100 and not planned and random.random() < 0.5:
            planned = model.tokenizer.encode(random.choice(endings), start=False)
        if planned:
            logits[planned.pop(0)] += 1
        tokens.append(int(logits.argmax()))
        matcher.accept(tokens[-1])
        assert len(tokens) < 20_000
    return model.reply(tokens, **options)


@each_format
def test_a_forced_call_is_a_valid_one(name):
    for seed in range(3):
        named = babble(name, seed, tools=TOOLS, tool_choice={"name": "check"})
        required = babble(name, seed, tools=TOOLS, tool_choice="required")
        assert [each.name for each in named.tool_calls] == ["check"]
        for reply in (named, required):
            assert (reply.text, reply.finish_reason) == ("", "tool_calls")
            for _, arguments in calls_of(reply):
                assert isinstance(arguments.pop("code"), str)
                assert isinstance(arguments.pop("flag", ""), str)
                assert isinstance(arguments.pop("count", 0), int)
                assert arguments == {}


@each_format
def test_an_answer_follows_its_schema(name):
    for seed in range(3):
        answer = json.loads(babble(name, seed, json_schema=SCHEMA).text)
        assert answer.keys() == {"mood", "age"}
        assert answer["mood"] in ("glad", "sad")
        assert answer["age"] <= 9


def accepts(name, output, **options):
    model = family(name)
    matcher = model.prepare(**options).request.grammar.start(vocabulary(name))
    try:
        for token in model.tokenizer.encode(output + "</s>", start=False):
            matcher.accept(token)
    except EngineError:
        return False
    return True


def test_reasoning_may_come_first_unless_it_is_off():
    name, mode = "Qwen-Qwen3-0.6B", {"json_schema": {"type": "object"}}
    assert accepts(name, '<think>\n{ hm\n</think>\n\n{"a": [1]}', **mode)
    assert accepts(name, "{}", **mode)
    assert not accepts(name, "<think>hm</think>{}", reasoning_effort="none", **mode)
    assert not accepts(name, "<think>hm", **mode)
    assert not accepts(name, "{" + " " * 100 + "}", **mode)


def test_with_tools_and_a_schema_the_model_may_call_or_answer():
    name, options = "Qwen-Qwen3-0.6B", {"json_schema": SCHEMA, "tools": TOOLS}
    call = '<tool_call>\n{"name": "run", "arguments": {"code": "x"}}\n</tool_call>'
    assert accepts(name, call, **options)
    assert accepts(name, '{"mood": "sad", "age": 1}', **options)
    assert not accepts(name, call, tool_choice="none", **options)
    assert not accepts(name, "Hello", **options)


@pytest.mark.parametrize("levels", [1, 50])
def test_the_longest_chain_of_references_compiles_and_a_longer_one_is_refused(levels):
    def chain(links):
        definitions = {str(links): {"type": "null"}}
        for link in range(links):
            part = {"$ref": f"#/$defs/{link + 1}"}
            for _ in range(levels):
                part = {"type": "array", "items": part}
            definitions[str(link)] = part
        return {"$ref": "#/$defs/0", "$defs": definitions}

    most = (MAX_REFERENCE_DEPTH - 1) // (levels + 3)
    assert accepts("Qwen3-Coder", "[[]]", json_schema=chain(most))
    with pytest.raises(EngineError, match="depths of its references"):
        family("Qwen3-Coder").prepare(json_schema=chain(most + 1))

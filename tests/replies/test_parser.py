import json
import sys
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.replies.formats import CHANNELS, HARMONY, REASONING_FORMATS, TOOL_FORMATS, words
from engine.replies.parser import ReplyParser
from engine.replies.pieces import Reasoning, Text, ToolArguments, ToolCallStart
from engine.replies.syntax import Syntax
from engine.replies.values import allowed_types, typed_json
from tests.replies.families import PARAMETERS

ROWS = {row.name: row for row in TOOL_FORMATS}
THINK = REASONING_FORMATS[1]
SCHEMAS = {"run": PARAMETERS, "check": PARAMETERS}
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
each_row = pytest.mark.parametrize("name", ROWS)


def new_parser(name, phase="start"):
    row = ROWS[name]
    return ReplyParser(Syntax(row, CHANNELS if row is HARMONY else THINK), SCHEMAS, phase)


def parse(name, text, cuts=(), phase="start", cut_short=False):
    """Pairs of a kind and its text, with neighbours of one kind joined."""
    parser = new_parser(name, phase)
    edges = pairwise([0, *sorted(cuts), len(text)])
    pieces = [piece for start, end in edges for piece in parser.push(text[start:end])]
    pieces += parser.finish(cut_short=cut_short)
    groups = groupby(pieces, lambda piece: (type(piece), getattr(piece, "index", None)))
    return [
        (kind, "".join(each.name if kind is ToolCallStart else each.text for each in group))
        for (kind, _), group in groups
    ]


def arguments_of(parsed):
    return [json.loads(text) for kind, text in parsed if kind is ToolArguments]


def written(name, *arguments):
    calls = [
        {"id": f"functions.run:{index}", "function": {"name": "run", "arguments": values}}
        for index, values in enumerate(arguments)
    ]
    return ROWS[name].write(calls)


def markers(name):
    row = ROWS[name]
    layouts = [*row.call_parts, *row.argument_parts, *row.section_parts, *row.other_openers]
    tags = ["<|end|>", "<|start|>", "final"] if row is HARMONY else ["<think>", "</think>"]
    return [*tags, *filter(None, layouts), *(word for each in layouts for word in words(each))]


@each_row
@settings(seeded, max_examples=40)
@given(st.data())
def test_any_chunking_of_any_text_gives_one_parse(name, data):
    whole = written(name, {"code": "a\n", "count": 1})
    parts = st.sampled_from([*markers(name), "run", "code", *'{}[]"\\,: \n<é', whole])
    halves = st.integers(0, len(whole)).flatmap(
        lambda at: st.sampled_from([whole[:at], whole[at:]])
    )
    text = "".join(data.draw(st.lists(parts | halves, max_size=12)))
    cuts = data.draw(st.lists(st.integers(0, len(text)), max_size=8))
    assert parse(name, text) == parse(name, text, cuts) == parse(name, text, range(len(text)))


@each_row
@seeded
@given(st.data())
def test_no_text_is_lost_around_calls_that_come_to_nothing(name, data):
    # Words in digits, which no marker holds.
    parts = data.draw(st.lists(st.sampled_from([*markers(name), *'{}[]", \n']), max_size=10))
    text = "".join(f"{part} {number:03} " for number, part in enumerate(parts))
    parsed = parse(name, text)
    shown = "".join(text for _, text in parsed)
    # The words of a header, and the other members of a call's object, are markup.
    is_header = name == "gpt-oss" and "<|message|>" in text
    if not (is_header or (ROWS[name].is_object and ToolCallStart in dict(parsed))):
        assert [number for number in range(len(parts)) if f"{number:03}" not in shown] == []


@each_row
@seeded
@given(st.data())
def test_values_arrive_exactly(name, data):
    awkward = st.sampled_from(
        ["\n", " ", '"', "\\", "}", "```", "🦊", "7", "</think>", "<tool_call>"]
    )
    closers = st.sampled_from(
        ["</parameter>x", "\n</parameter>\n-", "</arg_value> x", "</tool_call>"]
    )
    value = "".join(data.draw(st.lists(awkward | closers, max_size=6)))
    values = {"code": value, "count": -3, "more": [{"a": None}]}
    each = [values] if ROWS[name].separator is None else [values, {}]
    text = written(name, *each)
    assert arguments_of(parse(name, text, range(len(text)))) == each


@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM"])
def test_a_string_keeps_its_own_spaces_and_newline_in_pieces_of_every_size(name):
    text = {
        "Qwen3-Coder": "<tool_call>\n<function=run>\n<parameter=code>\n    pass\n\n</parameter>\n"
        "</function>\n</tool_call>",
        "GLM": "<tool_call>run\n<arg_key>code</arg_key>\n<arg_value>    pass\n</arg_value>\n"
        "</tool_call>",
    }[name]
    for size in range(1, len(text) + 1):
        parsed = parse(name, text, range(0, len(text), size))
        assert parsed == [(ToolCallStart, "run"), (ToolArguments, '{"code": "    pass\\n"}')]


@pytest.mark.parametrize("name", ["Qwen3-Coder", "GLM", "MiniMax M2"])
def test_types_come_from_the_schema(name):
    text = written(name, {"code": "00742", "flag": "false", "count": "3"})
    assert arguments_of(parse(name, text)) == [{"code": "00742", "flag": "false", "count": 3}]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/word"}, "true", "true"),
        ({"$ref": "#/properties/key"}, "[1]", [1]),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_schemas_of_other_shapes(schema, text, value):
    root = {"properties": {"key": schema}, "$defs": {"word": {"type": "string"}}}
    assert json.loads(typed_json(text, allowed_types(root, "key"))) == value


@each_row
def test_a_string_streams_and_a_call_that_is_cut_short_stays_unfinished(name):
    text = written(name, {"code": "first second", "count": 12})
    pieces = new_parser(name).push(text[: text.index("second")])
    assert pieces[-1] == ToolArguments(0, '{"code": "first ')
    for end in range(text.index("12") + 2):
        for kind, arguments in parse(name, text[:end], cut_short=True):
            if kind is ToolArguments:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)


@each_row
def test_no_markup_shows_wherever_calls_are_cut_short(name):
    values = {"code": "a b", "flag": "c"}
    text = written(name, *[values] * (1 if ROWS[name].separator is None else 2))
    # Before that, nothing tells a call from an answer.
    certain = text.index("a b") if name == "Llama 3" else len(ROWS[name].openers[0])
    for end in range(certain, len(text)):
        for kind, shown in parse(name, text[:end], cut_short=True):
            assert kind in (ToolCallStart, ToolArguments), text[:end]
            assert not set(shown) & set("<>`\\"), text[:end]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Hermes", '<tool_call>{"arguments": {"code": "x"}, "name": "run"}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "run", "arguments": "{\\"code\\": \\"x\\"}"}'),
        ("granite", '<tool_call>[{"name":"run","arguments":{"code":"x"}}]</tool_call>'),
        (
            "Llama 3",
            '<|python_tag|>{"type": "function", "name": "run", "parameters": {"code": "x"}}',
        ),
        ("Qwen3-Coder", "<function=run><parameter=code>x</parameter></function>\n</tool_call>"),
        (
            "Kimi K2",
            '<|tool_call_begin|> functions.run:7 <|tool_call_argument_begin|> {"code": "x"} '
            "<|tool_call_end|>",
        ),
        ("gpt-oss", ' to=functions.run<|channel|>commentary json<|message|>{"code": "x"}<|call|>'),
    ],
)
def test_variants_that_models_write(name, text):
    parsed = parse(name, text)
    assert [kind for kind, _ in parsed] == [ToolCallStart, ToolArguments]
    assert (parsed[0][1], arguments_of(parsed)) == ("run", [{"code": "x"}])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Llama 3", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("Llama 3", '{"name": "run"} \n'),
        ("Hermes", " [1] Write <tool_call> and then {JSON}, or <think>.<tool_c"),
        ("GLM", "The <tool_call> tag opens one."),
    ],
)
def test_what_only_looks_like_a_call_is_text(name, text):
    assert parse(name, text) == [(Text, text)]


def test_line_breaks_that_the_model_leaves_raw_are_escaped():
    text = '<tool_call>{"name": "run", "arguments": {\n"code": "if a:\n\tb"}}</tool_call>'
    assert arguments_of(parse("Hermes", text, range(len(text)))) == [{"code": "if a:\n\tb"}]


def test_an_answer_in_json_streams():
    assert new_parser("Llama 3").push('{"age": 3') == [Text('{"age": 3')]


def test_text_and_reasoning_around_a_call():
    text = f"<think>\nhm\n\nso\n</think>\n\nFirst.\n{written('Hermes', {})}\nDone.\n"
    assert parse("Hermes", text) == [
        (Reasoning, "hm\n\nso"),
        (Text, "First."),
        (ToolCallStart, "run"),
        (ToolArguments, "{}"),
        (Text, "\n\nDone.\n"),
    ]


@each_row
def test_work_grows_with_the_text_alone(name):
    def work(text):
        parser, calls, longest = new_parser(name), 0, 0

        def count(*_):
            nonlocal calls
            calls += 1

        sys.setprofile(count)
        try:
            for start in range(0, len(text), 7):
                parser.push(text[start : start + 7])
                longest = max(longest, len(parser._scanner._text))
            parser.finish()
        finally:
            sys.setprofile(None)
        return calls, longest

    opener = ROWS[name].openers[0]
    for make in (
        lambda n: " \n" * n,
        lambda n: opener[:-1] * n,
        lambda n: f'{opener}{{"a": [' * n,
        lambda n: written(name, {"code": "</parameter> x" * n, "more": [1] * n}),
    ):
        (small, _), (large, longest) = work(make(30)), work(make(120))
        assert large < 4.5 * small
        assert longest < 50

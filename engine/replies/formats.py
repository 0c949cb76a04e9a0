"""The table of the ways in which models write tool calls and reasoning."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

# Where the prompt leaves the model: free to begin reasoning, inside it, or past it.
Phase: TypeAlias = Literal["start", "reasoning", "answer"]

QUOTED = "QUOTED"
_WORD_BREAK = re.compile(r"\n|(<\|\w+>|<[|｜].*?[|｜]>|\[[A-Z_]+\])")


@dataclass(frozen=True)
class ToolFormat:
    """Layouts as the model's template writes them. Capitals mark what varies.

    In an argument, QUOTED is true if the value is a string, and false if it is JSON.
    Without `argument` or `quote`, the arguments are a JSON object.
    """

    name: str
    call: str
    argument: str | None = None
    section: str = "CALLS"
    separator: str | None = "\n"  # between calls; None if a reply holds one at most
    other_openers: tuple[str, ...] = ()  # which the model also begins calls with
    call_id: str | None = None  # the ids that the model was trained with
    names_by_id: bool = False  # NAME is the call's id
    id_marker: str | None = None  # after NAME, the model may write this and an id of its own
    # Found in the source of templates that write something else than the model does.
    evidence: str | None = None
    quote: str | None = None  # stands around the strings of an object whose keys are bare

    @cached_property
    def call_parts(self) -> list[str]:
        """What stands before the name, before the arguments and after them."""
        return re.split("NAME|ARGUMENTS", self.call)

    @cached_property
    def argument_parts(self) -> list[str]:
        """What stands before the key, before the value and after it."""
        return re.split("KEY|VALUE", self.argument or "")

    @cached_property
    def section_parts(self) -> list[str]:
        return self.section.rsplit("CALLS", 1)  # the last, since a marker may hold the word

    @property
    def is_object(self) -> bool:
        """Whether name and arguments are members of one JSON object."""
        return '{"name"' in self.call

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The markers with which calls can begin in the middle of text."""
        firsts = (
            word for part in (self.section_parts, self.call_parts) for word in words(part[0])[:1]
        )
        return (*(word for word in firsts if word[0] != "{"), *self.other_openers)

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """`calls` are shaped as in a message, with their arguments as mappings."""
        before, after = self.section_parts
        separator = "\n" if self.separator is None else self.separator
        return before + separator.join(map(self._write_call, calls)) + after

    def _write_call(self, call: Mapping[str, Any]) -> str:
        name = call["id"] if self.names_by_id else call["function"]["name"]
        values = call["function"]["arguments"]
        if self.quote:
            arguments = write_bare(values, self.quote)
        elif self.argument is None:
            arguments = to_json(values)
        else:
            opening, middle, closing = self.argument_parts
            arguments = "".join(
                opening
                + key
                + middle.replace(QUOTED, to_json(isinstance(value, str)))
                + (value if isinstance(value, str) else to_json(value))
                + closing
                for key, value in values.items()
            )
        head, neck, tail = self.call_parts
        return f"{head}{name}{neck}{arguments}{tail}"


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    answer: str = ""  # what stands before the answer's text
    lead: str = ""  # white space that must follow the opening


HERMES = ToolFormat("Hermes", '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>')
# gpt-oss writes a series of messages, each with a header that names its channel and recipient.
HARMONY = ToolFormat(
    "gpt-oss",
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    separator=None,
    evidence="<|channel|>commentary",
)
CHANNELS = ReasoningFormat(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
_DEEPSEEK_SECTION = "<｜tool▁calls▁begin｜>CALLS<｜tool▁calls▁end｜>"
_DSML = ToolFormat(
    "DeepSeek V3.2",
    '<｜DSML｜invoke name="NAME">\nARGUMENTS</｜DSML｜invoke>',
    argument='<｜DSML｜parameter name="KEY" string="QUOTED">VALUE</｜DSML｜parameter>\n',
    section="<｜DSML｜function_calls>\nCALLS\n</｜DSML｜function_calls>",
)
_DEVSTRAL = ToolFormat("Devstral", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", separator="")

TOOL_FORMATS = (
    HERMES,
    HARMONY,
    ToolFormat(
        "granite",
        '{"name": "NAME", "arguments": ARGUMENTS}',
        section="<|tool_call|>[CALLS]",
        separator=", ",
        other_openers=("<tool_call>",),
    ),
    ToolFormat(
        "Llama 3",
        '{"name": "NAME", "parameters": ARGUMENTS}',
        separator=None,
        other_openers=("<|python_tag|>",),
    ),
    ToolFormat(
        "Qwen3-Coder",
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        argument="<parameter=KEY>\nVALUE\n</parameter>\n",
        other_openers=("<function=",),
    ),
    ToolFormat(
        "GLM",
        "<tool_call>NAME\nARGUMENTS</tool_call>",
        argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    ),
    ToolFormat(
        "MiniMax M2",
        '<invoke name="NAME">\nARGUMENTS</invoke>',
        argument='<parameter name="KEY">VALUE</parameter>\n',
        section="<minimax:tool_call>\nCALLS\n</minimax:tool_call>",
    ),
    ToolFormat(
        "DeepSeek V3",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
        section=_DEEPSEEK_SECTION,
    ),
    ToolFormat(
        "DeepSeek V3.1",
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
        section=_DEEPSEEK_SECTION,
        separator="",
    ),
    _DSML,
    replace(_DSML, name="DeepSeek V4", section=_DSML.section.replace("function_", "tool_")),
    ToolFormat(
        "Kimi K2",
        "<|tool_call_begin|>NAME<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        section="<|tool_calls_section_begin|>CALLS<|tool_calls_section_end|>",
        separator="",
        call_id="functions.{name}:{index}",
        names_by_id=True,
        evidence="<|tool_calls_section_begin|>",
    ),
    ToolFormat(
        "Mistral Nemo",
        '{"name": "NAME", "arguments": ARGUMENTS}',
        section="[TOOL_CALLS][CALLS]",
        separator=", ",
        call_id="{index:09}",
        evidence='"[TOOL_CALLS]["',
    ),
    replace(
        _DEVSTRAL,
        name="Mistral Small 3.2",
        call_id="{index:09}",
        id_marker="[CALL_ID]",
        evidence="[CALL_ID]",
    ),
    _DEVSTRAL,
    ToolFormat(
        "Gemma 4", "<|tool_call>call:NAMEARGUMENTS<tool_call|>", separator="", quote='<|"|>'
    ),
)

REASONING_FORMATS = (
    CHANNELS,
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought", "<channel|>", lead="\n"),
)
# The reasoning efforts that clients ask for, and the three that templates know.
EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


def words(layout: str) -> tuple[str, ...]:
    """The parts of a layout between which a model may put more or less white space."""
    return tuple(word for word in _WORD_BREAK.split(layout) if word)


def write_bare(value: object, quote: str) -> str:
    """As JSON, but with bare keys, and with strings unescaped between quotes."""
    if isinstance(value, Mapping):
        members = (f"{key}:{write_bare(each, quote)}" for key, each in value.items())
        return f"{{{','.join(members)}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(write_bare(each, quote) for each in value)}]"
    return quote + value + quote if isinstance(value, str) else to_json(value)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

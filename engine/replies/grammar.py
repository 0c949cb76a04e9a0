"""Writes the grammar of a constrained reply, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from functools import partial

from engine.errors import RequestError
from engine.replies.bare_key_grammar import BareKeyGrammar, Notation
from engine.replies.deep_schemas import MAX_REFERENCE_DEPTH, on_large_stack, reference_depth
from engine.replies.formats import QUOTED, Phase, ToolFormat, to_json
from engine.replies.syntax import Syntax
from engine.replies.values import Schema, allowed_types, properties

# Bounded, or a model that would rather say something else writes white space for ever.
_SPACE = r"[ \t\n\r]{1,40}"
_ANY_TEXT = r"/(?s:.*)/"
_DEFINITIONS = ("$defs", "definitions")


class GrammarWriter:
    """Each method returns a Lark expression. A schema that cannot be enforced is refused."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self._rules: list[str] = []

    def source(self, choices: list[str], phase: Phase) -> str:
        """A whole grammar: any reasoning that the prompt allows, and then one of the choices."""
        row, start = self._syntax.reasoning, self._rule(" | ".join(choices))
        if row and phase != "answer":
            thought = self._text_until(row.closing)
            if phase == "start":
                thought = f"({self._gap(phase)} {self._literal(row.opening)} {thought})?"
            start = thought + " " + start
        # Left to itself, llguidance would choose the tokens of fixed text, without our tokenizer.
        return "\n".join(('%llguidance {"no_forcing": true}', f"start: {start}", *self._rules))

    def answer(self, schema: Schema, phase: Phase) -> str:
        row = self._syntax.reasoning
        opening = self._literal(row.answer) if row and phase != "answer" else ""
        return f"{self._gap(phase)} {opening} {self._json('json_schema', schema, lenient=False)}"

    def calls(self, tools: Mapping[str, tuple[str, Schema]], several: bool, phase: Phase) -> str:
        """`tools` gives, by name, the field that defines a tool and its parameters."""
        row = self._syntax.tools
        assert row
        each = (self._call(row, name, *definition) for name, definition in tools.items())
        calls = call = self._rule(" | ".join(each))
        if several and row.separator is not None:
            calls += f" ({self._literal(row.separator)} {call})*"
        before, after = map(self._literal, row.section_parts)
        return f"{self._gap(phase)} {before} {calls} {after}"

    def _gap(self, phase: Phase) -> str:
        follows_reasoning = self._syntax.reasoning and phase != "answer"
        return r"/\n{1,2}/?" if follows_reasoning and not self._syntax.has_channels else ""

    def _call(self, row: ToolFormat, name: str, field: str, schema: Schema) -> str:
        head, neck, tail = row.call_parts
        if row.argument:
            arguments = self._tagged_arguments(row, field, schema)
        elif row.quote:
            arguments = self._bare_arguments(row.quote, field, schema)
        else:
            # As in the APIs that define tools, a tool takes the arguments that it lists.
            closed = (
                {} if schema and "properties" not in schema else {"additionalProperties": False}
            )
            arguments = self._json(field, {"type": "object", **closed, **schema})
        if row.names_by_id:
            opening = (
                f"{self._literal(f'{head}functions.{name}:')} /[0-9]{{1,5}}/ {self._literal(neck)}"
            )
        elif row.id_marker:
            own_id = f"({self._literal(row.id_marker)} /[0-9A-Za-z]{{9}}/)?"
            opening = f"{self._literal(head + name)} {own_id} {self._literal(neck)}"
        else:
            opening = self._literal(head + name + neck)
        return self._rule(f"{opening} {arguments} {self._literal(tail)}")

    def _bare_arguments(self, quote: str, field: str, schema: Schema) -> str:
        schema = {**({} if schema else {"properties": {}}), **schema, "type": "object"}
        self._json(field, schema)  # which refuses what is no schema
        string = self._rule(f"{self._literal(quote)} {self._text_until(quote)}")
        notation = Notation(self._literal, partial(self._json, field), string, quote)
        return BareKeyGrammar(schema, notation, self._rules).write()

    def _tagged_arguments(self, row: ToolFormat, field: str, schema: Schema) -> str:
        opening, middle, closing = row.argument_parts
        shared = {key: schema[key] for key in _DEFINITIONS if key in schema}
        required = schema.get("required")
        arguments = []
        for key, part in properties(schema).items():
            part = part if isinstance(part, Mapping) else {}
            quoted = "string" in allowed_types(schema, key)
            if not quoted:
                value = f"{self._json(field, {**shared, **part})} {self._literal(closing)}"
            elif isinstance(part.get("enum"), list) and part["enum"]:
                spelled = (
                    each if isinstance(each, str) else to_json(each) for each in part["enum"]
                )
                value = self._rule(" | ".join(self._literal(each + closing) for each in spelled))
            else:
                value = self._text_until(closing)
            optional = "" if isinstance(required, list) and key in required else "?"
            lead = opening + key + middle.replace(QUOTED, to_json(quoted))
            arguments.append(f"({self._literal(lead)} {value}){optional}")
        return " ".join(arguments)

    def _json(self, field: str, schema: Schema, *, lenient: bool = True) -> str:
        """`lenient` passes over the keywords that cannot be enforced."""
        from llguidance import LLMatcher

        options = {"whitespace_pattern": _SPACE, "lenient": lenient, "coerce_one_of": lenient}
        try:
            expression = f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}"
            if reference_depth(schema) > MAX_REFERENCE_DEPTH:
                raise ValueError(
                    f"the depths of its references add up to over {MAX_REFERENCE_DEPTH}"
                )
            problem = on_large_stack(lambda: LLMatcher.validate_grammar(f"start: {expression}"))
        except (TypeError, ValueError, RecursionError) as error:
            problem = str(error)
        if problem:
            cause = problem.splitlines()[0][:500]
            raise RequestError(field, f"{field} is not a schema that can be enforced: {cause}")
        return self._rule(expression)

    def _text_until(self, closing: str) -> str:
        """Any text that ends with the first `closing`."""
        marker = closing.strip()
        first, *others = self._syntax.split(marker)
        if first in self._syntax.stand_ins:  # no pattern matches a control token
            return f"{_ANY_TEXT} {self._literal(closing.lstrip())}"
        if isinstance(first, str) and others and others[0] in self._syntax.stand_ins:
            self._rules.append(f"TEXT{len(self._rules)}: {_ANY_TEXT} {json.dumps(first)}")
            return f"TEXT{len(self._rules) - 1} {self._literal(closing.partition(first)[2])}"
        text = self._rule(f"{_ANY_TEXT} {json.dumps(marker)}", "[lazy]")
        return f"{text} {self._literal(closing.partition(marker)[2])}"

    def _literal(self, layout: str) -> str:
        parts = self._syntax.split(layout)
        return " ".join(to_json(part) if isinstance(part, str) else f"<[{part}]>" for part in parts)

    def _rule(self, expression: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

"""The grammar of Gemma 4's arguments, which llguidance's own rules for JSON cannot give."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from engine.replies.formats import write_bare
from engine.replies.values import Schema, as_list, follow, properties

_KEY = r"/[^\s:,{}<\[\]\x22][^:,{}<]*/"
_TYPES = ("string", "number", "boolean", "null", "array", "object")
# Where a schema names no type, these imply one.
_IMPLIED = {"properties": "object", "items": "array"}
_ANYTHING: Schema = {}


class Notation(NamedTuple):
    """What gives the Lark expressions from which the rest is built."""

    literal: Callable[[str], str]
    json: Callable[[Schema], str]
    string: str  # any, with its quotes
    quote: str


class BareKeyGrammar:
    """A rule for each part of one schema. It holds to types, enums and required keys."""

    def __init__(self, schema: Schema, notation: Notation, rules: list[str]) -> None:
        self._root, self._notation, self._rules = schema, notation, rules
        self._prefix = f"part{len(rules)}_"
        self._names: dict[int, str] = {}
        self._pending: list[Schema] = []

    def write(self) -> str:
        """Add the rules, and return the first one's name. References may nest to any depth."""
        first = self._name(self._root)
        while self._pending:
            part = self._pending.pop()
            choices = self._choices(part)
            self._rules.append(f"{self._name(part)}: {' | '.join(choices)}")
        return first

    def _name(self, part: Any) -> str:
        part = part if isinstance(part, Mapping) else _ANYTHING
        if id(part) not in self._names:
            self._names[id(part)] = f"{self._prefix}{len(self._names)}"
            self._pending.append(part)
        return self._names[id(part)]

    def _choices(self, part: Schema) -> list[str]:
        if "const" in part or part.get("enum"):
            values = [part["const"]] if "const" in part else as_list(part["enum"])
            return [self._notation.literal(write_bare(v, self._notation.quote)) for v in values]
        types = part.get("type") or [kind for key, kind in _IMPLIED.items() if key in part]
        if types:
            return [self._of_type(part, kind) for kind in as_list(types)]
        if "$ref" in part:
            return [self._name(follow(self._root, part["$ref"]))]
        if others := part.get("anyOf") or part.get("oneOf") or as_list(part.get("allOf", []))[:1]:
            return [self._name(each) for each in as_list(others)]
        return [self._of_type(part, kind) for kind in _TYPES]

    def _of_type(self, part: Schema, kind: str) -> str:
        if kind == "string":
            return self._notation.string
        if kind == "object":
            return f'"{{" {self._members(part)} "}}"'
        if kind == "array":
            item = self._name(part.get("items"))
            return f'"[" ({item} ("," {item})*){"" if part.get("minItems") else "?"} "]"'
        bounds = {key: part[key] for key in part if key.lower().endswith(("minimum", "maximum"))}
        return self._notation.json({"type": kind, **bounds})

    def _members(self, part: Schema) -> str:
        if "properties" not in part and part.get("additionalProperties") is not False:
            member = f'{_KEY} ":" {self._name(part.get("additionalProperties"))}'
            return f'({member} ("," {member})*)?'
        # From each key on: with members before it, and with none. The template sorts its keys.
        later = first = '""'
        listed, required = properties(part), as_list(part.get("required", []))
        for key in sorted(listed, key=str.lower, reverse=True):
            member = f"{self._notation.literal(key + ':')} {self._name(listed[key])}"
            optional = key not in required
            first = self._rule(f"{member} {later}" + f" | {first}" * optional)
            later = self._rule(f'("," {member}){"?" * optional} {later}')
        return first

    def _rule(self, expression: str) -> str:
        name = f"members{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

"""Formats that write arguments as bare text leave their types to the tool's schema."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

from engine.replies.formats import to_json

Schema: TypeAlias = Mapping[str, Any]

_TYPE_OF = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY_TYPE = frozenset(_TYPE_OF.values())
# Some templates show earlier calls in Python's spelling, and the model follows them.
_PYTHON = {"True": "true", "False": "false", "None": "null"}


def properties(schema: Schema) -> Mapping[str, Any]:
    listed = schema.get("properties")
    return listed if isinstance(listed, Mapping) else {}


def allowed_types(schema: Schema, key: str) -> frozenset[str]:
    """The JSON types that the argument `key` may have, with integers counted as numbers."""
    types: set[str] = set()
    pending, seen = [properties(schema).get(key, schema.get("additionalProperties"))], set()
    while pending:
        part = pending.pop()
        if not isinstance(part, Mapping) or id(part) in seen:
            continue
        seen.add(id(part))
        if "type" in part:
            types.update(
                "number" if name == "integer" else str(name) for name in as_list(part["type"])
            )
        elif "enum" in part or "const" in part:
            choices = as_list(part.get("enum", [part.get("const")]))
            types.update(_TYPE_OF.get(type(choice), "object") for choice in choices)
        else:
            pending += (
                each for name in ("anyOf", "oneOf", "allOf") for each in as_list(part.get(name))
            )
            pending.append(follow(schema, part.get("$ref")))
    return ANY_TYPE.intersection(types) or ANY_TYPE


def typed_json(text: str, types: frozenset[str]) -> str:
    """The value as JSON text. What is not of one of the other `types` stays a string."""
    spelled = _PYTHON.get(text.strip(), text.strip())
    try:
        found = _TYPE_OF[type(json.loads(spelled, parse_constant=_refuse))]
    except (ValueError, RecursionError):
        found = "string"
    return spelled if found in types and found != "string" else to_json(text)


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def follow(root: Schema, reference: object) -> object:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    part: object = root
    for step in reference.split("/")[1:]:
        part = part.get(step) if isinstance(part, Mapping) else None
    return part


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")

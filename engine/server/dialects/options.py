"""The fields that every dialect reads alike, whether its API has them or they are extensions."""

from typing import Any

from engine.server.body import Field
from engine.server.limits import MAX_STOP_CHARACTERS, MAX_STOPS

_NUMBERS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class OptionReader:
    """Collects the engine's options, and the client's name for each. The engine checks ranges."""

    def __init__(self, body: Field, *, stop: str = "stop") -> None:
        self.values: dict[str, Any] = {}
        self.spellings: dict[str, str] = {}
        for name in _NUMBERS:
            if field := body[name]:
                self.put(name, field, field.number())
        # Front ends send -1 for "no limit" and for "any seed".
        if field := body["top_k"]:
            self.put("top_k", field, max(field.integer(-1, 1 << 31), 0))
        if (field := body["seed"]) and field.integer() != -1:
            self.put("seed", field, field.integer() % (1 << 64))
        if field := body[stop]:
            self.put("stop", field, _stops(field))
        if field := body["logit_bias"]:
            self.put("logit_bias", field, _biases(field))
        if field := body["ignore_eos"]:
            self.put("ignore_end", field, field.flag())
        if field := body["cache_prompt"]:
            self.put("reuse_prefix", field, field.flag())

    def put(self, name: str, source: Field, value: Any) -> None:
        self.values[name] = value
        if source.path != name:
            self.spellings[name] = source.path

    def max_tokens(self, field: Field) -> None:
        if field and (count := field.integer(-1)) >= 0:
            self.put("max_tokens", field, count)

    def reasoning(self, body: Field, effort: Field) -> None:
        if effort:
            self.put("reasoning_effort", effort, effort.text())
        if field := body["chat_template_kwargs"]:
            self.put("chat_template_kwargs", field, field.mapping())

    def output_format(self, format: Field, schema: Field) -> None:
        if not format:
            return
        kind = format["type"].one_of("text", "json_object", "json_schema")
        if kind == "json_schema" or (kind == "json_object" and schema):
            self.put("json_schema", schema, schema.mapping())
        elif kind == "json_object":
            self.put("json_schema", format, {"type": "object"})


def _stops(field: Field) -> list[str]:
    stops = [field.value] if isinstance(field.value, str) else [each.text() for each in field]
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
        raise field.error(
            f"takes at most {MAX_STOPS} strings of at most {MAX_STOP_CHARACTERS} characters."
        )
    return [stop for stop in stops if stop]


def _biases(field: Field) -> dict[int, float]:
    if field.value == []:
        return {}
    if not all(key.isdecimal() and len(key) < 10 for key in field.mapping()):
        raise field.error("must have token ids as its keys.")
    return {int(key): field[key].number() for key in field.mapping()}

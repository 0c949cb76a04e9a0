"""Chat templates: Jinja, in a sandbox, with the settings and helpers that transformers gives."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from engine.checkpoint import Checkpoint
from engine.checkpoint.fields import Fields
from engine.checkpoint.files import parse_fields, read_text
from engine.errors import EngineError, RequestError
from engine.text.from_folder import TOKENIZER_CONFIG
from engine.text.sandbox import OverLimit, Sandbox
from engine.text.tokenizer import Tokenizer

MAX_TEMPLATE_CHARACTERS = 1 << 20
_REMEDY = "Give a Jinja template file with --chat-template."
# These models come with a program in place of a template, and no checkpoint's code is run.
_OWN_TEMPLATES = {
    "deepseek_v32": "deepseek_v32",
    "deepseek32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "deepseek4": "deepseek_v4",
}

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """Keyword arguments, such as `tools` or `enable_thinking`, become the template's variables."""

    def __init__(self, source: str, tokenizer: Tokenizer, origin: str) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._name = f"The chat template of {origin}"
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise EngineError(
                f"{self._name} has over {MAX_TEMPLATE_CHARACTERS:,} characters. {_REMEDY}"
            )
        try:
            self._template = _sandbox().build(source)
        except OverLimit as excess:
            raise self._over_limit(excess) from None
        except jinja2.TemplateSyntaxError as error:
            raise EngineError(
                f"{self._name} has an error in line {error.lineno}: {error.message} {_REMEDY}"
            ) from None
        except (RecursionError, SyntaxError):
            raise EngineError(f"{self._name} is nested too deeply. {_REMEDY}") from None

    def render(
        self, messages: Messages, /, *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        defaults = {"tools": None, "documents": None, **self._tokenizer.named_tokens}
        chat = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return _sandbox().render(self._template, defaults | variables | chat)
        except OverLimit as excess:
            raise self._over_limit(excess) from None
        except _Refusal as refusal:
            raise EngineError(f"{self._name} refuses this conversation: {refusal}") from None
        except Exception as error:  # A template's expressions can raise anything.
            raise EngineError(
                f"{self._name} failed: {error or type(error).__name__}. "
                "Check the messages, or give another template with --chat-template."
            ) from None

    def literal(self, value: Any) -> Any:
        """A copy whose strings stay text when they are encoded."""
        try:
            return self._literal(value)
        except RecursionError:
            raise RequestError(
                "messages", "The messages are nested too deeply. Flatten them."
            ) from None

    def _over_limit(self, excess: OverLimit) -> EngineError:
        return EngineError(
            f"{self._name} {excess}, which is the limit. Give another with --chat-template."
        )

    def _literal(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.literal(value)
        if isinstance(value, Mapping):
            return {self._literal(key): self._literal(item) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [self._literal(item) for item in value]
        return value


def load_chat_template(
    checkpoint: Checkpoint, tokenizer: Tokenizer, override: str | Path | None = None
) -> ChatTemplate:
    """`override` is a Jinja file, or a JSON file with a `chat_template` key."""
    if override is not None:
        candidates = [Path(override).expanduser()]
    else:
        names = ("chat_template.jinja", TOKENIZER_CONFIG, "chat_template.json")
        paths = (folder / name for folder in checkpoint.text_folders for name in names)
        candidates = [path for path in paths if path.exists()]
    for path in candidates:
        source = read_text(path)
        if path.suffix == ".json":
            source = _default_template(parse_fields(source, path))
        # Text without a single tag would give the same prompt for every conversation.
        if "{{" in source or "{%" in source:
            return ChatTemplate(source, tokenizer, str(path))
        if override is not None or path.suffix != ".json":
            raise EngineError(f"{path} holds no chat template. {_REMEDY}")
    if source := checkpoint.config.text("tokenizer.chat_template", ""):
        return ChatTemplate(source, tokenizer, str(checkpoint.path))
    if name := _OWN_TEMPLATES.get(checkpoint.architecture):
        return ChatTemplate(own_template(name), tokenizer, "Windlass")
    raise EngineError(
        f"{checkpoint.path} has no chat template, so it may be a base model. "
        "Use the model's instruct version, or give a Jinja template file with --chat-template."
    )


def own_template(name: str) -> str:
    folder = Path(__file__).with_name("templates")
    return "".join(read_text(folder / f"{part}.jinja") for part in ("dsml", name))


def _default_template(fields: Fields) -> str:
    if not isinstance(fields.get("chat_template"), list):
        return fields.text("chat_template", "")
    named = (Fields(entry, fields.source) for entry in fields.list_of(dict, "chat_template"))
    return next((entry.text("template") for entry in named if entry.get("name") == "default"), "")


class _Refusal(Exception):
    """What a template raises on purpose."""


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _refuse(message: object) -> NoReturn:
    raise _Refusal(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def _sandbox() -> Sandbox:
    environment = Sandbox(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment

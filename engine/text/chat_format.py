"""From a conversation to the prompt, and to what the reply's parser must know of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from engine.errors import EngineError, RequestError
from engine.replies.formats import CHANNELS, EFFORTS, HARMONY, Phase
from engine.replies.syntax import Syntax
from engine.text.adaptation import Tool, adapt
from engine.text.chat_template import ChatTemplate
from engine.text.tokenizer import Tokenizer
from engine.text.traits import Message, Traits

_CUT = "\ufdd2(continue)"  # marks where a final message ends in the template's output


@dataclass(frozen=True)
class Chat:
    """Messages and tools are in the plain shape that `engine.api.conversation` gives them."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    reasoning_effort: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    prefill: bool = False  # the reply goes on from the last message
    # Writes control tokens in place of the marks that stand for images in the messages.
    spell_images: Callable[[str], str] = str


class Prompt(NamedTuple):
    text: str
    phase: Phase
    continues: bool = False  # it ends in the first words of the reply


class ChatFormat:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._traits = Traits(template, tokenizer.added_tokens)

    @cached_property
    def plain_syntax(self) -> Syntax:
        """For chats without tools, which need not wait for the template to be probed."""
        tokens = self._tokenizer.added_tokens, self._tokenizer.control_ids
        reasoning = self._traits.reasoning_format
        return self.tool_syntax if reasoning is CHANNELS else Syntax(None, reasoning, *tokens)

    @cached_property
    def tool_syntax(self) -> Syntax:
        if self._traits.tool_format is None:
            raise RequestError(
                "tools",
                "This model's chat template writes tool calls in a format that Windlass cannot "
                "read. Leave the tools out, or give another template with --chat-template.",
            )
        tokens = self._tokenizer.added_tokens, self._tokenizer.control_ids
        return Syntax(self._traits.tool_format, self._traits.reasoning_format, *tokens)

    @cached_property
    def call_tokens(self) -> list[int]:
        """Tokens without which the model begins no call. Some formats have none."""
        row = self._traits.tool_format
        if row is None or row is HARMONY or row.call.startswith("{"):
            return []
        tokens = self.tool_syntax.tokens
        return [tokens[word] for word in row.openers if word in tokens]

    def render(self, chat: Chat) -> Prompt:
        """The text to show. `encode` tells a message's words from control tokens."""
        return self._prompt(chat, lambda value: value)

    def encode(self, chat: Chat) -> tuple[list[int], Prompt]:
        prompt = self._prompt(chat, self._template.literal)
        return self._tokenizer.encode(prompt.text), prompt

    def _prompt(self, chat: Chat, literal: Callable[[Any], Any]) -> Prompt:
        listed = [tool for tool in chat.tools if not tool["function"].get("defer_loading")]
        # First, since adapting may write control tokens into a message.
        messages, tools, variables = literal((chat.messages, listed, chat.variables))
        messages, tools = adapt(messages, tools, self._traits)
        variables = {**_switches(chat.reasoning_effort), **variables}
        if tools:
            variables["tools"] = tools
        write = self._continued if chat.prefill else self._opened
        prompt = write(messages, variables, chat.reasoning_effort)
        return prompt._replace(text=chat.spell_images(prompt.text))

    def _opened(self, messages: list[Message], variables: Message, effort: str | None) -> Prompt:
        text, row = self._render(messages, variables), self._traits.reasoning_format
        if row is None or row is CHANNELS:
            return Prompt(text, "start")
        ending = text[-200:].rstrip()
        if ending.endswith(row.opening) and effort == "none":  # the template has no switch
            return Prompt(f"{text}\n{row.closing}\n\n", "answer")
        if ending.endswith(row.opening):
            return Prompt(text, "reasoning")
        return Prompt(text, "answer" if ending.endswith(row.closing) else "start")

    def _continued(self, messages: list[Message], variables: Message, effort: str | None) -> Prompt:
        *earlier, last = messages
        answer, reasoning = last["content"], last.get(self._traits.reasoning_key, "")
        row = self._traits.reasoning_format
        if row and answer.startswith(row.opening) and row.closing not in answer:
            answer, reasoning = "", answer.removeprefix(row.opening)
        if answer:
            marked = [*earlier, last | {"content": answer + _CUT}]
            text, found, _ = self._render(marked, variables, opens=False).rpartition(_CUT)
            if not found:
                raise RequestError("prefill", "The chat template leaves the last message out.")
            return Prompt(text, "answer", continues=True)
        opened = self._opened(earlier, variables, effort)
        if not (row and reasoning) or opened.phase == "answer":
            return opened
        opening = row.opening + row.lead if opened.phase == "start" else ""
        return Prompt(opened.text + opening + reasoning, "reasoning", continues=True)

    def _render(self, messages: list[Message], variables: Message, opens: bool = True) -> str:
        try:
            return self._template.render(messages, add_generation_prompt=opens, **variables)
        except EngineError as error:
            raise RequestError("messages", str(error)) from None


def _switches(effort: str | None) -> dict[str, Any]:
    """The variables by which templates switch reasoning."""
    if effort is None:
        return {}
    on = effort != "none"
    return {"enable_thinking": on, "thinking": on, "reasoning_effort": EFFORTS[effort]}

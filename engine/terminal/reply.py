"""Shows a reply as it arrives."""

import sys

from engine.api.events import Reasoning, Text, Usage
from engine.api.stream import Stream
from engine.terminal.escapes import harmless


class _ReasoningBlock:
    """Set apart by a margin, which needs no ANSI support."""

    def __init__(self) -> None:
        self._is_open = False

    def write(self, text: str) -> None:
        heading = "" if self._is_open else "[Reasoning]\n"
        self._is_open = True
        print((heading + harmless(text)).replace("\n", "\n| "), end="", file=sys.stderr, flush=True)

    def end(self) -> None:
        if self._is_open:
            self._is_open = False
            print("\n", file=sys.stderr, flush=True)


def print_reply(stream: Stream) -> None:
    """A file or pipe gets the answer exactly. Once begun, it ends in a newline whatever happens.

    Reasoning goes to stderr.
    """
    on_terminal, reasoning = sys.stdout.isatty(), _ReasoningBlock()
    try:
        for event in stream.events():
            if isinstance(event, Reasoning):
                reasoning.write(event.text)
            elif isinstance(event, Text):
                reasoning.end()
                sys.stdout.write(harmless(event.text) if on_terminal else event.text)
                sys.stdout.flush()
    finally:
        stream.close()
        reasoning.end()
        if stream.text and not stream.text.endswith("\n"):
            print(flush=True)


def describe_usage(usage: Usage) -> str:
    def rate(tokens_per_second: float | None) -> str:
        return f", {tokens_per_second:,.1f} tokens/s" if tokens_per_second else ""

    new = usage.prompt_tokens - usage.cached_tokens
    return (
        f"[reply: {usage.generated_tokens:,} token{'s' * (usage.generated_tokens != 1)}"
        f"{rate(usage.reply_rate)} | "
        f"prompt: {new:,} new, {usage.cached_tokens:,} cached{rate(usage.prompt_rate)}]"
    )

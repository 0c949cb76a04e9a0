"""Chat with a model. With --prompt or piped input, print one reply and exit."""

import io
import sys

from engine.errors import EngineError
from engine.settings import (
    DEFAULT_MODEL,
    GENERATION_FLAGS,
    MACHINE_FLAGS,
    MODEL_HELP,
    add_flags,
    add_loading_flags,
    read_loading_flags,
)
from engine.terminal.entry import Parser, run, stdin_is_terminal
from engine.terminal.following import follow_unless_leading
from engine.terminal.status import Status

MAX_PIPED_CHARACTERS = 32 << 20


def make_parser() -> Parser:
    parser = Parser("engine.chat", __doc__)
    parser.add_argument("--prompt", metavar="TEXT", help="answer this and exit")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    add_flags(parser, "generation (sampling defaults are the model's)", GENERATION_FLAGS)
    add_loading_flags(parser, f"{MODEL_HELP} (default: {DEFAULT_MODEL})")
    add_flags(parser, "several machines (on a trusted network)", MACHINE_FLAGS)
    return parser


def read_piped_input() -> str:
    if not isinstance(sys.stdin, io.TextIOWrapper):
        return ""
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    not_text = EngineError("The piped input is not UTF-8 text. Convert it to UTF-8.")
    try:
        text = sys.stdin.read(MAX_PIPED_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    if len(text) > MAX_PIPED_CHARACTERS:
        raise EngineError(f"The piped input is over {MAX_PIPED_CHARACTERS:,} characters long.")
    return text.rstrip("\n")


def main() -> None:
    flags = make_parser().parse_args()
    model, settings = read_loading_flags(flags, Status().note)
    follow_unless_leading(model, settings)

    from engine.api.options import options_from_flags

    options = options_from_flags(flags)
    prompt = flags.prompt
    if prompt is None and not stdin_is_terminal():
        prompt = read_piped_input()
    if prompt is not None and not prompt.strip():
        raise EngineError("The prompt is empty. Pass --prompt TEXT, or run in a terminal to chat.")
    opening = [] if flags.system is None else [{"role": "system", "content": flags.system}]

    from engine.api.engine import Engine
    from engine.terminal.reply import describe_usage, print_reply

    with (
        Status() as status,
        Engine(
            DEFAULT_MODEL if model is None else model,
            settings,
            preload=False,
            on_status=status.note,
            on_progress=status.progress,
        ) as engine,
    ):
        if prompt is None:
            from engine.terminal.chat_session import ChatSession, is_command
            from engine.terminal.line_editor import line_editor

            # A model that cannot chat is better found out before it loads.
            engine.chat_tokens([*opening, {"role": "user", "content": "Hello"}])
            engine.load()
            ChatSession(engine, opening, options, status).run(line_editor(is_command))
            return
        stream = engine.chat([*opening, {"role": "user", "content": prompt}], **options)
        print_reply(stream)
        status.note(describe_usage(stream.usage))
        if stream.finish_reason == "context":
            status.note("The context is full, so the reply was cut short. Raise --context.")


if __name__ == "__main__":
    run(main)

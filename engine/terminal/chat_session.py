"""The interactive chat: its messages and its commands."""

import re
from collections.abc import Callable
from pathlib import Path

from engine.api.engine import Engine
from engine.api.options import ChatOptions
from engine.api.stream import Stream
from engine.errors import EngineError
from engine.runtime.requests import PromptTooLongError
from engine.terminal import saved_chat
from engine.terminal.attachments import Messages, Part, compose, image_part, text_in
from engine.terminal.interrupts import Interrupts
from engine.terminal.reply import describe_usage, print_reply
from engine.terminal.status import Status

HELP = """\
/clear       start a new chat
/retry       answer the last message again
/think       switch reasoning; or /think on, off, low, medium or high
/image FILE  send an image with the next message
/save FILE   write the chat to a file
/load FILE   go on with a saved chat
/exit        leave (or Ctrl-D)
Ctrl-C stops a reply and keeps the chat. Esc then Enter starts another line.
Begin with // to send a message that begins with /."""

SHOWN = 500  # characters of a loaded chat's end

# What /think takes, with the reasoning effort that each stands for.
THINKING = {"on": "medium", "off": "none", "low": "low", "medium": "medium", "high": "high"}


class ChatSession:
    def __init__(
        self, engine: Engine, opening: Messages, options: ChatOptions, status: Status
    ) -> None:
        self._engine = engine
        self._opening = opening
        self._options = options.copy()
        self._status = status
        self._messages = opening
        self._history: list[int] = []  # the ids of the last prompt and reply
        self._images: list[Part] = []  # for the next message
        self._retries = 0
        self._interrupts = Interrupts()

    def run(self, read_message: Callable[[], str]) -> None:
        with self._interrupts:
            self._status.note("Type a message, or /help.")
            self._converse(read_message)

    def _converse(self, read_message: Callable[[], str]) -> None:
        while True:
            try:
                line = read_message()
                if line.strip() in ("/exit", "/quit"):
                    return
                self._handle(line)
            except EOFError:
                return
            except KeyboardInterrupt:
                self._status.note("[Ctrl-D or /exit leaves.]")
            except PromptTooLongError as error:
                self._note_full_context(f"That needs {error.tokens:,} tokens, so it was not sent")
            except EngineError as error:
                self._status.note(f"error: {error}")

    def _handle(self, line: str) -> None:
        if not line.strip():
            return
        word, _, rest = line.strip().partition(" ")
        if not is_command(line):
            self._send(line[1:] if line[:2] == "//" and line[2:3].isalpha() else line)
        elif word in ("/save", "/load"):
            path = _path(word, rest, "chat.json")
            try:
                (self._save if word == "/save" else self._load)(path)
            except OSError as error:
                raise EngineError(f"Cannot {word[1:]} {path}: {error.strerror}.") from None
        elif word == "/image":
            self._attach(_path(word, rest, "photo.jpg"))
        elif word == "/think":
            self._think(rest.strip().lower())
        elif word not in ("/help", "/clear", "/retry"):
            raise EngineError(f"There is no command {word}. /help lists them.")
        elif word == "/help":
            self._status.note(HELP)
        elif rest:
            raise EngineError(f"{word} takes nothing after it.")
        elif word == "/clear":
            self._messages, self._history, self._images = self._opening, [], []
            self._status.note("[New chat.]")
        else:
            self._retry()

    def _think(self, level: str) -> None:
        def prompt(effort: str | None) -> str:
            return self._engine.chat_text("Hello", reasoning_effort=effort)

        if level and level not in THINKING:
            raise EngineError(f"/think takes nothing, or one of {', '.join(THINKING)}.")
        if prompt("none") == prompt("high"):
            raise EngineError("This model's chat template has no switch for reasoning.")
        is_off = prompt(self._options.get("reasoning_effort")) == prompt("none")
        level = level or ("on" if is_off else "off")
        self._options["reasoning_effort"] = THINKING[level]
        self._status.note(f"[Reasoning is {level}.]")

    def _attach(self, path: Path) -> None:
        if not path.is_file():
            raise EngineError(f"{path} is not a file. Check the name.")
        part = image_part(path)
        self._engine.prepare_chat([{"role": "user", "content": [part]}])  # to refuse it now
        self._images.append(part)
        self._status.note(f"[{path.name} goes with the next message.]")

    def _send(self, text: str) -> None:
        earlier, unanswered = self._messages, None
        if earlier and earlier[-1]["role"] == "user":
            # That one was never answered, and many templates insist that the roles alternate.
            earlier, unanswered = earlier[:-1], earlier[-1]["content"]
        content, self._images = compose(unanswered, self._images, text), []
        self._retries = 0
        self._answer([*earlier, {"role": "user", "content": content}], keep_unanswered=True)

    def _retry(self) -> None:
        asked = [i for i, message in enumerate(self._messages) if message["role"] == "user"]
        if not asked:
            raise EngineError("There is no message to answer again.")
        self._retries += 1
        self._answer(self._messages[: asked[-1] + 1], keep_unanswered=False)

    def _answer(self, messages: Messages, keep_unanswered: bool) -> None:
        options = self._options.copy()
        if (seed := options.get("seed")) is not None:
            options["seed"] = seed + self._retries  # or a retry would only repeat itself
        stream = None
        try:
            with self._interrupts.allowed():
                stream = self._engine.chat(messages, history=self._history, **options)
                print_reply(stream)
        except KeyboardInterrupt:
            pass
        except EngineError:
            if stream:  # or else the message itself was refused
                self._record(messages, stream, keep_unanswered)
            raise
        self._record(messages, stream, keep_unanswered)
        if stream and stream.tokens:
            self._status.note(describe_usage(stream.usage))
        if stream is None or stream.finish_reason == "cancelled":
            self._status.note("[Stopped. The chat is kept; /retry answers again.]")
        elif stream.finish_reason == "context":
            self._note_full_context("The reply was cut short")

    def _record(self, messages: Messages, stream: Stream | None, keep_unanswered: bool) -> None:
        if stream:
            stream.close()
        if stream and (stream.text or stream.finish_reason not in ("cancelled", "error")):
            # Without the reasoning, which templates leave out of earlier turns.
            self._messages = [*messages, {"role": "assistant", "content": stream.text}]
            self._history = stream.history
        elif keep_unanswered:
            self._messages = messages

    def _note_full_context(self, consequence: str) -> None:
        self._status.note(
            f"The context of {self._engine.context:,} tokens is full. {consequence}; the chat is "
            "kept.\n/clear starts a new one. To go on with this one: /save FILE, start again with "
            "a larger --context, and /load FILE."
        )

    def _save(self, path: Path) -> None:
        replaced = saved_chat.save(path, self._messages)
        place = f"over the earlier chat in {path}" if replaced else f"to {path}"
        self._status.note(f"[Saved {_count(self._messages)} {place}.]")

    def _load(self, path: Path) -> None:
        self._messages, self._history = saved_chat.load(path), []
        self._status.note(f"[Loaded {_count(self._messages)} from {path}.]")
        if self._messages:
            role, content = self._messages[-1]["role"], text_in(self._messages[-1]["content"])
            self._status.note(f"{role}: {'...' * (len(content) > SHOWN)}{content[-SHOWN:]}")


def is_command(line: str) -> bool:
    """A pasted comment or path is a message."""
    return re.fullmatch(r"/[A-Za-z]+( .*)?", line.strip()) is not None


def _path(command: str, text: str, example: str) -> Path:
    """Quotes come with a path that is dragged in or copied from Explorer."""
    name = text.strip()
    if len(name) > 1 and name[0] == name[-1] and name[0] in "'\"":
        name = name[1:-1]
    if not name or "\0" in name:
        raise EngineError(f"Name a file: {command} {example}")
    try:
        return Path(name).expanduser()
    except RuntimeError:  # ~ before something that is no user's name
        return Path(name)


def _count(messages: Messages) -> str:
    return f"{len(messages):,} message{'s' * (len(messages) != 1)}"

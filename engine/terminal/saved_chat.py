"""The file of /save and /load."""

import json
import os
from pathlib import Path

from engine.checkpoint.files import MAX_HEADER_BYTES, read_text
from engine.errors import EngineError
from engine.private_files import write_atomically
from engine.terminal.attachments import Messages, is_content

FORMAT = "windlass-chat"
# A chat without images is written in the first, which more releases can read.
TEXT_VERSION, VERSION = 1, 2
ROLES = ("system", "user", "assistant")


def load(path: Path) -> Messages:
    saved = _read_json(path)
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise EngineError(f"{path} is not a chat that /save wrote.")
    version = saved.get("version")
    if isinstance(version, int) and version > VERSION:
        raise EngineError(f"{path} was saved by a newer Windlass. Update Windlass to load it.")
    if version not in (TEXT_VERSION, VERSION):
        raise EngineError(f'{path} is damaged: "version" must be the number 1 or 2.')
    messages = saved.get("messages")
    if not isinstance(messages, list):
        raise EngineError(f'{path} is damaged: "messages" must be a list.')
    for number, message in enumerate(messages, 1):
        if not (
            isinstance(message, dict)
            and message.get("role") in ROLES
            and is_content(message.get("content"))
        ):
            raise EngineError(
                f'{path} is damaged: message {number} needs a "role" ({", ".join(ROLES)}) and '
                'text as its "content", or a list of texts and images.'
            )
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def save(path: Path, messages: Messages) -> bool:
    """Write all or nothing, and return whether an earlier saved chat was replaced."""
    replaces = path.exists()
    if replaces:
        try:
            load(path)
        except EngineError as error:
            raise EngineError(f"{error} It is left as it is: save under another name.") from None
    only_text = all(isinstance(message["content"], str) for message in messages)
    saved = {
        "format": FORMAT,
        "version": TEXT_VERSION if only_text else VERSION,
        "messages": messages,
    }
    # Half a surrogate pair has no UTF-8 form; this writes it as the JSON escape that it came as.
    data = json.dumps(saved, ensure_ascii=False, indent=2).encode("utf-8", "backslashreplace")
    if len(data) >= MAX_HEADER_BYTES:
        raise EngineError(
            f"This chat is over {MAX_HEADER_BYTES >> 20} MiB, which is more than /load reads. "
            "Nothing was saved. Use smaller images."
        )
    write_atomically(Path(os.path.realpath(path)), data + b"\n")  # through any link
    return replaces


def _read_json(path: Path) -> object:
    if not path.is_file():
        raise EngineError(f"{path} is not a file. Check the name.")
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise EngineError(f"{path} is not a saved chat, or is damaged ({error}).") from None

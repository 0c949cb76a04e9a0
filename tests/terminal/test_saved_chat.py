import json
import os
import tempfile
from types import SimpleNamespace

import pytest

from engine.errors import EngineError
from engine.terminal import saved_chat

MESSAGES = [
    {"role": "user", "content": "你好 π 🦊\r\nline two \ud83e"},
    {"role": "assistant", "content": ""},
]
HEADER = {"format": "windlass-chat", "version": 1}
NOT_CHATS = {
    "empty": b"",
    "notes": b"my notes",
    "other json": b'{"messages": []}',
    "nested": b"[" * 100_000,
    "utf-16": json.dumps(HEADER | {"messages": []}).encode("utf-16"),
    "newer": json.dumps(HEADER | {"version": 3, "messages": []}).encode(),
    "no messages": json.dumps(HEADER).encode(),
    "bad role": json.dumps(HEADER | {"messages": [{"role": [], "content": ""}]}).encode(),
    "no content": json.dumps(HEADER | {"messages": [{"role": "user"}]}).encode(),
}


def test_text_survives_saving_and_an_editor_on_windows(tmp_path):
    path = tmp_path / "чат 1.json"
    assert not saved_chat.save(path, MESSAGES[:1])
    assert saved_chat.save(path, MESSAGES)
    assert "你好" in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert saved_chat.load(path) == MESSAGES
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("kind", NOT_CHATS)
def test_anything_else_is_named_and_never_overwritten(tmp_path, kind):
    path = tmp_path / "precious"
    path.write_bytes(NOT_CHATS[kind])
    with pytest.raises(EngineError, match="precious"):
        saved_chat.load(path)
    with pytest.raises(EngineError, match="another name"):
        saved_chat.save(path, MESSAGES)
    assert path.read_bytes() == NOT_CHATS[kind]


def test_a_failed_write_leaves_the_earlier_chat(tmp_path, monkeypatch):
    path = tmp_path / "chat.json"
    saved_chat.save(path, MESSAGES)

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        saved_chat.save(path, [])
    assert saved_chat.load(path) == MESSAGES
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_that_refuses_new_files_is_tried_once(tmp_path, monkeypatch):
    """Windows calls such a folder writable, so `tempfile` takes the refusal for a name in use."""
    tries = []

    def refuse(path, *_, **__):
        tries.append(path)
        assert len(tries) == 1
        raise PermissionError(13, "Permission denied", path)

    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(tempfile, "_os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    with pytest.raises(PermissionError):
        saved_chat.save(tmp_path / "chat.json", MESSAGES)

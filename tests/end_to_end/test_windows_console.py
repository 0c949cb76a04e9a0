"""Interactive chat on a Windows console with a legacy code page."""

import json
import os
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from engine.native import native
from engine.terminal import saved_chat
from tests.end_to_end.programs import (
    CPU,
    PATIENCE,
    UNDER_WINE,
    command,
    environment,
    scripted_model,
    workers_of,
)
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(os.name != "nt", reason="needs a Windows console")

# Wine 8 claims to know escape sequences, then shows them as text. So it plays an older console.
CHAT_WITHOUT_ESCAPES = """
import runpy, prompt_toolkit.output.windows10 as console
console.is_win_vt100_enabled = lambda: False
runpy.run_module("engine.chat", run_name="__main__")
"""


class Console:
    def __init__(self, folder):
        self.folder = folder
        variables = environment()
        del variables["PYTHONIOENCODING"]
        self.person = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("windows_console.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env=variables,
            creationflags=subprocess.CREATE_NO_WINDOW,
        )
        self.guard = native.ChildGuard(self.person.pid)

    def ask(self, *request):
        pickle.dump(request, self.person.stdin)
        self.person.stdin.flush()
        return pickle.load(self.person.stdout)

    def start_chat(self, model, *flags, stdout="CONOUT$"):
        path = model.write_gguf(self.folder / "модель 1.gguf")
        chat = command("chat", path, *CPU, *flags)
        if UNDER_WINE:
            chat[1:3] = "-c", CHAT_WITHOUT_ESCAPES
        pid = self.ask("start", chat, 1252, stdout)
        self.until(r"/help\. >$")
        self.workers = workers_of(pid)
        assert self.workers

    def until(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not re.search(pattern, screen := self.ask("read")):
            assert time.monotonic() < deadline and self.ask("status") is None, screen
            time.sleep(0.05)
        return screen

    def enter(self, line, pattern):
        """Enter that comes together with the text would count as part of a paste."""
        self.ask("type", line)
        self.until(f"{re.escape(line[-3:])}$")
        self.ask("type", "\r")
        return self.until(pattern)

    def messages(self):
        self.enter("/save чат.json", r"Saved .* чат\.json\.\] >$")
        saved = json.loads((self.folder / "чат.json").read_text("utf-8"))
        return [message["content"] for message in saved["messages"]]

    def leave(self):
        self.ask("type", "\x04")
        while (status := self.ask("status")) is None:
            time.sleep(0.05)
        assert status == 0
        assert not psutil.wait_procs(self.workers, PATIENCE)[1]


@pytest.fixture
def console(tmp_path):
    folder = tmp_path / "Модели 模型 é"
    folder.mkdir()
    opened = Console(folder)
    with opened.person:
        yield opened
        opened.guard.end()


def test_text_outside_the_code_page_is_typed_shown_saved_and_loaded(console):
    console.start_chat(scripted_model("πж🦊".encode()))
    console.enter("你好 π 🦊 one", r"πж.*\[reply: .*\] >$")
    assert console.messages() == ["你好 π 🦊 one", "πж🦊"]
    console.enter("/load чат.json", r"Loaded 2 messages .* assistant: πж.* >$")
    console.leave()


def test_ctrl_c_in_decode_at_the_prompt_and_in_prefill_keeps_the_chat(console):
    model = tiny_model(talkative=True, max_position_embeddings=1 << 17)
    console.start_chat(model, "--context", 1 << 17, "--temperature", 0)
    console.enter("FIRST", "[a-z ]{200}$")
    console.ask("press_ctrl_c")
    console.until(r"Stopped.* >$")
    console.ask("press_ctrl_c")
    console.until(r"leaves\.\] >$")
    first, reply = console.messages()
    assert first == "FIRST"
    assert len(reply) >= 100

    # A prompt short enough to type may be read between two looks at the screen.
    saved_chat.save(console.folder / "long.json", [{"role": "user", "content": "Q" * 100_000}])
    console.enter("/load long.json", r"Loaded 1 .* >$")
    console.enter("/retry", "Reading the prompt")
    console.ask("press_ctrl_c")
    console.until(r"/retry.*Stopped.* >$")
    assert console.messages() == ["Q" * 100_000]
    assert all(worker.is_running() for worker in console.workers)
    console.leave()


@pytest.mark.parametrize("target", ["replies.txt", "NUL"])
def test_chat_goes_on_with_its_replies_redirected(console, target):
    console.start_chat(scripted_model("πж".encode()), stdout=target)
    console.enter("hello", r"\[reply: .*\] >$")
    console.leave()
    if target != "NUL":
        assert (console.folder / target).read_text("utf-8") == "πж\n"

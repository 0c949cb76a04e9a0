"""The interactive chat on a real engine, with scripted input, so that it also runs on Windows."""

import json
import re
import signal
import sys

import psutil
import pytest

from engine import Engine, Settings
from engine.terminal.chat_session import ChatSession
from engine.terminal.status import Status
from tests.end_to_end.programs import scripted_model
from tests.tiny_models import TEMPLATE, tiny_model


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    path = tiny_model(talkative=True).write_gguf(tmp_path_factory.mktemp("model") / "m.gguf")
    with Engine(path, Settings("cpu", 1, context=1024), on_status=Status().note) as opened:
        yield opened


@pytest.fixture
def chat(engine, capsys, tmp_path, monkeypatch):
    """Each step is a line to type, or something to do first. It returns the messages and notes."""
    monkeypatch.chdir(tmp_path)

    def converse(*steps, opening=(), **options):
        script = iter([*steps, "/save end.json", "/exit"])

        def read_message():
            while callable(step := next(script)):
                step()
            return step

        options = {"max_tokens": 20, "temperature": 0} | options
        ChatSession(engine, list(opening), options, Status()).run(read_message)
        saved = json.loads((tmp_path / "end.json").read_text("utf-8"))
        return [message["content"] for message in saved["messages"]], capsys.readouterr().err

    return converse


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupt_at(monkeypatch, owner, name):
    """A step that makes the next call of a method end in Ctrl-C."""
    original = getattr(owner, name)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, name, original)
        original(*arguments)
        press_ctrl_c()

    return lambda: monkeypatch.setattr(owner, name, interrupted)


def test_retry_processes_one_token_and_replaces_the_reply_even_with_a_seed(chat):
    options = {"temperature": 5, "seed": 1}
    first, _ = chat("one", "two", **options)
    again, notes = chat("one", "two", "/retry", **options)
    assert again[:3] == first[:3]
    assert len(again) == 4
    assert again[3] != first[3]
    assert re.findall(r"(\d+) new", notes)[-1] == "1"


def test_clear_keeps_the_system_message(chat):
    messages, _ = chat("one", "/clear", "two", opening=[{"role": "system", "content": "Be kind"}])
    assert messages[:-1] == ["Be kind", "two"]


def test_a_loaded_chat_goes_on(chat):
    saved, _ = chat("你好 π 🦊", '/save "мой чат.json"')
    messages, _ = chat("other", "/load мой чат.json", "two")
    assert messages[:-1] == [*saved, "two"]


def test_mistakes_are_explained_and_keep_the_chat(chat):
    mistakes = {
        "/retyr": "no command /retyr",
        "/save": "Name a file",
        "/save no/such/folder.json": "Cannot save",
        "/load missing.json": "missing.json",
        "/clear all": "takes nothing",
        "/think": "no switch for reasoning",
        "/think hard": "one of on, off",
        "broken \ud800": "not valid Unicode",
    }
    messages, notes = chat("/retry", "one", *mistakes, "", "/help")
    assert messages[:-1] == ["one"]
    for words in (*mistakes.values(), "no message to answer", "/load FILE"):
        assert words in notes


def test_text_that_begins_with_a_slash_can_be_sent(chat):
    messages, _ = chat("/usr/bin/env", "// comment", "/* c */", "//help", "/clear\nis what?")
    assert messages[::2] == ["/usr/bin/env", "// comment", "/* c */", "/help", "/clear\nis what?"]


def test_a_full_context_keeps_the_chat_and_says_what_to_do(chat):
    messages, notes = chat("one", "two", max_tokens=None)
    assert messages[:-1] == ["one"]
    assert "cut short" in notes
    assert "not sent" in notes
    assert notes.count("larger --context") == 2


def test_ctrl_c_in_decode_keeps_the_reply_so_far_and_just_after_it_does_nothing(chat, monkeypatch):
    in_decode = interrupt_at(monkeypatch, sys.stdout, "flush")
    messages, notes = chat("one", press_ctrl_c, in_decode, "two", press_ctrl_c, "three")
    assert messages[::2] == ["one", "two", "three"]
    assert [len(reply) for reply in messages[1::2]] == [20, 1, 20]
    assert notes.count("Stopped") == 1


def test_ctrl_c_in_prefill_keeps_the_message_and_the_work(chat, engine, monkeypatch):
    def after_a_chunk(task, fraction):
        if fraction > 0.3:
            monkeypatch.setattr(engine, "_on_progress", lambda *_: None)
            press_ctrl_c()

    def in_prefill():
        monkeypatch.setattr(engine, "_on_progress", after_a_chunk)

    messages, notes = chat("one", in_prefill, "Z" * 700, "briefly")
    assert messages[::2] == ["one", "Z" * 700 + "\n\nbriefly"]
    assert int(re.findall(r"(\d+) cached", notes)[-1]) > 0.3 * 700


def test_the_chat_survives_its_worker(chat, engine):
    def kill_worker():
        psutil.Process(engine._ready_team().pids[0]).kill()

    expected, _ = chat("one", "two")
    # The death is noticed either before "two" is sent, or by that request.
    messages, notes = chat("one", kill_worker, "two", "/retry")
    assert messages == expected
    assert notes.count("The worker") == 1


def test_an_interrupted_retry_keeps_the_earlier_reply(chat, engine, monkeypatch):
    messages, _ = chat("one", interrupt_at(monkeypatch, engine, "_on_progress"), "/retry")
    assert len(messages[1]) == 20


def test_reasoning_is_shown_apart_switched_and_kept_out_of_the_chat(tmp_path, capsys):
    # The prompt opens the reasoning, and the model goes on from its last newline.
    model = scripted_model("ö</think>🦊龘".encode())
    model.template = TEMPLATE + "{{ '<think>\n' }}"
    saved = tmp_path / "chat.json"
    lines = iter(["one", "/think", "two", "/think", f"/save {saved}", "/exit"])
    with Engine(model.write_gguf(tmp_path / "m.gguf"), Settings("cpu", 1)) as engine:
        ChatSession(engine, [], {"temperature": 0}, Status()).run(lambda: next(lines))
    answers, notes = capsys.readouterr()
    assert answers.startswith("🦊龘\n")
    assert notes.count("[Reasoning]\n| ö\n\n") == 1
    assert re.findall(r"Reasoning is (\w+)", notes) == ["off", "on"]
    reply = json.loads(saved.read_text("utf-8"))["messages"][1]
    assert reply == {"role": "assistant", "content": "🦊龘"}

"""`python -m engine.chat` with --prompt or piped input."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from engine import Engine, Settings
from tests.end_to_end.programs import (
    CPU,
    PATIENCE,
    await_end,
    command,
    environment,
    finish,
    run,
    scripted_model,
    start,
    workers_of,
)
from tests.tiny_models import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("Модели 模型 é")
    endless = tiny_model(talkative=True, max_position_embeddings=1 << 17)
    return endless.write_gguf(folder / "tiny.gguf")


def test_flags_and_piped_text_reach_the_model_and_stdout_holds_the_reply_alone(model, tmp_path):
    template = tmp_path / "шаблон.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}", "utf-8")
    options = {"max_tokens": 20, "temperature": 3, "top_k": 9, "top_p": 0.9, "min_p": 0.01}
    options |= {"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 1, "seed": 7}
    with Engine(model, Settings("cpu", 1, context=256)) as engine:
        expected = engine.generate("system=Be brief;user=你好 π\n🦊;", **options).read()
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    flags += ["--system", "Be brief", "--chat-template", template, "--context", 256, *CPU]

    given = run("chat", model, "--prompt", "你好 π\n🦊", *flags)
    piped = run("chat", model, *flags, piped="你好 π\r\n🦊\r\n".encode("utf-8-sig"))
    for result in (given, piped):
        assert (result.status, result.out) == (0, expected + "\n")
        assert "Context 256" in result.err
        assert "reply: 20 tokens" in result.err


def test_redirected_output_is_exact_utf8_up_to_a_stop_string(tmp_path):
    model = scripted_model("🦊龘ñ\x1b[2Jstop".encode()).write_safetensors(tmp_path)
    result = run("chat", model, "--prompt", "hi", "--stop", "sto", "--stop", "never", *CPU)
    assert (result.status, result.out) == (0, "🦊龘ñ\x1b[2J\n")


def test_a_reply_that_fills_the_context_says_so(model):
    result = run("chat", model, "--prompt", "hi", "--context", 64, "--temperature", 0, *CPU)
    assert result.status == 0
    assert "context is full" in result.err


def test_the_null_device_is_no_terminal(model):
    chat = command("chat", model, *CPU)
    streams = {"stdin": subprocess.DEVNULL, "capture_output": True}
    result = subprocess.run(chat, env=environment(), timeout=PATIENCE, check=False, **streams)
    assert result.returncode == 1
    assert b"The prompt is empty" in result.stderr


def endless_reply(model):
    process = start("chat", model, "--prompt", "hi", "--temperature", 0, *CPU)
    assert process.stdout.read1(1)
    return process


def test_a_closed_pipe_ends_it_quietly(model):
    process = endless_reply(model)
    workers = workers_of(process.pid)
    process.stdout.close()
    assert process.wait(PATIENCE) == 141
    assert b"rror" not in process.stderr.read()
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_ends_it_quietly(model):
    process = endless_reply(model)
    process.send_signal(signal.SIGINT)
    assert finish(process).status == 130


def test_a_worker_that_dies_mid_reply_is_reported(model):
    process = endless_reply(model)
    # On Windows, a console host is among them.
    children = workers_of(process.pid)
    next(child for child in children if "engine.parallel.worker" in child.cmdline()).kill()
    result = finish(process)
    assert result.status == 1
    assert "error: The worker of rank 0 (cpu) " in result.err


def test_killing_the_front_leaves_no_worker(model):
    process = endless_reply(model)
    workers = workers_of(process.pid)
    process.kill()
    process.communicate()
    assert workers
    await_end(workers)


def wrong_path(folder):
    return [folder / "модель.gguf"], ["модель.gguf"]


def missing_shard(folder):
    first = tiny_model().write_gguf(folder / "m.gguf", shards=3)
    (folder / "m-00003-of-00003.gguf").unlink()
    return [first], ["m-00003-of-00003.gguf"]


def cut_off_file(folder):
    path = tiny_model().write_gguf(folder / "m.gguf")
    path.write_bytes(path.read_bytes()[:-1000])
    return [path], ["m.gguf", "cut off"]


def unknown_architecture(folder):
    metadata = {"general.architecture": "mamba"}
    return [tiny_model().write_gguf(folder / "m.gguf", metadata=metadata)], ["mamba"]


def unknown_type(folder):
    model = tiny_model()
    tensors = model.gguf_tensors()
    tensors["blk.0.attn_q.weight"] = np.ones((16, 256), np.float32), "TQ2_0"
    return [model.write_gguf(folder / "m.gguf", tensors=tensors)], ["TQ2_0", "blk.0.attn_q"]


def too_little_memory(folder):
    model = tiny_model(max_position_embeddings=1 << 30, num_hidden_layers=32)
    return [model.write_gguf(folder / "m.gguf"), "--context", 1 << 30], ["RAM", "--context"]


def long_prompt(folder):
    path = tiny_model().write_gguf(folder / "m.gguf")
    return [path, "--context", 64, "--prompt", "x" * 100], ["holds 64", "--context"]


def no_template(folder):
    model = tiny_model()
    model.template = None
    return [model.write_gguf(folder / "m.gguf")], ["--chat-template"]


@pytest.mark.parametrize(
    "case",
    [
        wrong_path,
        missing_shard,
        cut_off_file,
        unknown_architecture,
        unknown_type,
        too_little_memory,
        long_prompt,
        no_template,
    ],
)
def test_bad_input_gives_one_message_before_anything_loads(tmp_path, case):
    arguments, words = case(tmp_path)
    result = run("chat", "--prompt", "hi", *CPU, *arguments)
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("error: ")
    assert result.err.count("\n") == 1
    for word in words:
        assert word in result.err


@pytest.mark.parametrize(
    ("flags", "piped", "words"),
    [
        (["--temperature", "-1"], b"hi", "temperature must be"),
        (["--threads", "two"], b"hi", "--threads"),
        (["--thread", "2"], b"hi", "--thread"),
        ([], b" \n", "empty"),
        ([], "é".encode("cp1252"), "UTF-8"),
        ([], "hi".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_bad_flag_or_piped_input_gives_one_message(model, flags, piped, words):
    result = run("chat", model, *flags, piped=piped)
    assert result.status != 0
    assert words in result.err
    assert result.err.count("\n") == 1


def test_damaged_weights_give_an_error_in_place_of_gibberish(tmp_path):
    model = tiny_model()
    model.weights["model.norm.weight"][3] = np.nan
    result = run("chat", model.write_gguf(tmp_path / "m.gguf"), "--prompt", "hi", *CPU)
    assert (result.status, result.out) == (1, "")
    assert "not finite" in result.err


def test_help_and_the_front_import_nothing_heavy(model):
    script = f"""
import sys, engine.bench, engine.chat
assert "numpy" not in sys.modules
from engine import Engine, Settings
with Engine({json.dumps(str(model), ensure_ascii=False)}, Settings("cpu", 1), preload=False):
    assert not {{"torch", "triton"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)

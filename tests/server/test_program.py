"""`python -m engine.serve` with real workers, on a tiny model."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.end_to_end.programs import CPU, UNDER_WINE, await_end, environment, run, workers_of
from tests.server.programs import running, until
from tests.tiny_models import tiny_model

CHAT, CONTEXT = "/v1/chat/completions", 32768
TURNS = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "two"},
    {"role": "user", "content": "three"},
]
SHORT = {"messages": TURNS, "max_tokens": 12, "temperature": 0}
ENDLESS = {"messages": TURNS, "stream": True, "ignore_eos": True}


@pytest.fixture
def model(tmp_path):
    tiny = tiny_model("qwen3_moe", talkative=True, max_position_embeddings=CONTEXT)
    return tiny.write_gguf(tmp_path / "tiny.gguf")


def answer(program, **fields):
    body = program.http.post(CHAT, json=SHORT | fields).json()
    assert "error" not in body, program.log
    return body["choices"][0]["message"]["content"], body["usage"]


def test_reuse_leaving_clients_and_a_killed_worker(model):
    with running(model, *CPU, "--port", 0, "--context", CONTEXT) as program:
        fresh, _ = answer(program)
        for _ in range(2):
            text, usage = answer(program)
            assert text == fresh
            assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1

        rules = "Follow the rules. " * 100
        for hash in ("1a2b", "3c4d"):
            system = f"x-anthropic-billing-header: cch={hash};\n{rules}"
            usage = program.http.post("/v1/messages", json=SHORT | {"system": system}).json()[
                "usage"
            ]
        assert usage["input_tokens"] == 1 and usage["cache_read_input_tokens"] > 1500

        # Anthropic's first event comes as the prompt begins to be read, OpenAI's after it.
        long = ENDLESS | {"system": "x" * (CONTEXT - 100), "max_tokens": 4000}
        for route, body in (("/v1/messages", long), (CHAT, ENDLESS)):
            with program.http.stream("POST", route, json=body) as response:
                next(response.iter_lines())
            until(lambda: not program.status()["statistics"]["running"])
            assert answer(program)[0] == fresh
        statistics = program.status()["statistics"]
        assert statistics["kv_cached_tokens"] < CONTEXT // 2
        assert statistics["totals"]["generated_tokens"] < CONTEXT // 2

        with program.http.stream("POST", CHAT, json=ENDLESS) as response:
            lines = response.iter_lines()
            next(lines)
            psutil.Process(program.status()["pids"][0]).kill()
            assert '"type":"server_error"' in list(filter(None, lines))[-1]
        until(lambda: program.http.get("/health").status_code == 200)
        assert answer(program)[0] == fresh

        families = text_string_to_metric_families(program.http.get("/metrics").text)
        metrics = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
        assert metrics["windlass_restarts_total",] == 1
        assert metrics["windlass_cached_tokens_total",] > 1500
        for status, count in (("200", 6), ("499", 1), ("500", 1)):
            assert metrics["windlass_http_requests_total", CHAT, status] == count


def test_a_killed_server_leaves_nothing_and_its_port_can_be_used_again(model, tmp_path):
    two_ranks = ("--devices", "cpu,cpu", "--threads", 2, "--context", 512)
    with running(model, *two_ranks, "--port", 0) as program:
        before, _ = answer(program)
        workers = workers_of(program.process.pid)
        assert len(program.status()["pids"]) == 2
        # Shared memory has no name, so it goes with the last process that holds it.
        program.process.kill()
        await_end(workers)

    tiny_model("llama", talkative=True).write_gguf(tmp_path / "other.gguf")
    folder = ("--model-dir", tmp_path, "--model-name", "other", "--inline-model-loading", "True")
    # Wine 8 never closes the sockets of a process that it kills just as `select` returns.
    port = 0 if UNDER_WINE else program.port
    with running(*folder, *CPU, "--context", 512, "--port", port) as program:
        first_workers = workers_of(program.process.pid)
        assert answer(program, model="tiny")[0] == before
        await_end(first_workers)
        if os.name != "nt":
            workers = workers_of(program.process.pid)
            program.process.send_signal(signal.SIGINT)
            assert program.wait() == 130
            assert not [worker for worker in workers if worker.is_running()]


def test_a_bad_start_gives_one_message(tmp_path):
    result = run("serve", "--port", 0, "--model-dir", tmp_path / "missing")
    assert result.status == 1
    assert result.err.startswith("error: --model-dir") and result.err.count("\n") == 1


def test_help_imports_nothing_heavy():
    code = "import sys, engine.serve as s; s.make_parser().format_help(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], env=environment()).split()
    assert not {b"fastapi", b"uvicorn", b"numpy", b"asyncio"} & {*modules}

"""Runs the entry points as a user would, and checks that they leave no process behind."""

import ctypes
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pytest

import engine
from engine.placement.cards import probe_gpus
from tests.tiny_models import END_ID, VOCABULARY_SIZE, tiny_model

PATIENCE = 120
UNDER_WINE = os.name == "nt" and hasattr(ctypes.windll.ntdll, "wine_get_version")
CPU = ("--devices", "cpu", "--threads", "1")
_NEEDS_GPU = pytest.mark.skipif(not probe_gpus().cards, reason="needs a GPU")
ON_CPU_OR_GPU = ["cpu,cpu", pytest.param("cuda:0,cuda:0", marks=_NEEDS_GPU)]


class Result(NamedTuple):
    status: int
    out: str
    err: str


def command(module, *arguments):
    return [sys.executable, "-m", f"engine.{module}", *map(str, arguments)]


def environment():
    """With a legacy code page for the standard streams, as Windows gives to redirected ones."""
    paths = (str(Path(engine.__file__).parents[1]), os.environ.get("PYTHONPATH"))
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONIOENCODING": "cp1252",
        "PYTHONUTF8": "0",
        "HF_HUB_OFFLINE": "1",
    }


def start(module, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command(module, *arguments), env=environment(), **pipes)


def workers_of(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def await_end(workers):
    for worker in workers:
        deadline = time.monotonic() + PATIENCE
        # Where nothing reaps orphans, a dead one stays listed.
        with suppress(psutil.NoSuchProcess):
            while psutil.wait_procs([worker], 0.1)[1] and worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, "a worker outlived the front"


def finish(process, piped=b""):
    seen, deadline = set(), time.monotonic() + PATIENCE
    while True:
        seen.update(workers_of(process.pid))
        try:
            # Listing processes is dear under Wine.
            out, err = process.communicate(piped, timeout=0.25)
            break
        except subprocess.TimeoutExpired:
            piped = None
            if time.monotonic() > deadline:
                process.kill()
                raise
    assert not [worker for worker in seen if worker.is_running()]
    out, err = (data.decode().replace(os.linesep, "\n") for data in (out, err))
    assert "Traceback" not in err, err
    return Result(process.returncode, out, err)


def run(module, *arguments, piped=b""):
    return finish(start(module, *arguments), piped)


def scripted_model(reply, **settings):
    """A model whose greedy answer to any chat is `reply`: distinct tokens, none a newline.

    Its blocks add nothing, and its head maps each token to the next.
    """
    model = tiny_model("llama", **settings)
    for name, values in model.weights.items():
        values[:] = "norm" in name
    chain = [ord("\n"), *reply, END_ID]
    assert len(set(chain)) == len(chain)
    unit = np.eye(VOCABULARY_SIZE, 64, dtype=np.float32)[: len(chain) - 1]
    model.weights["model.embed_tokens.weight"][chain[:-1]] = unit
    model.weights["lm_head.weight"][chain[1:]] = 10 * unit
    return model

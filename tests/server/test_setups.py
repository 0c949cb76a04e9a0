"""Other engines' command lines. They listen on every address, so each gets a network of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from engine.server.flags import KEY_VARIABLE
from tests.end_to_end.programs import PATIENCE, environment
from tests.setups import write_setup

ISOLATED = ("unshare", "--map-root-user", "--net")
FOUR_RANKS = ("--devices", "cpu,cpu,cpu,cpu", "--threads", "4")


@pytest.mark.parametrize(
    ("number", "port", "name", "devices"),
    [
        (2, "10002", "kimi-k2", ("--devices", "cpu", "--threads", "4")),
        (3, "60000", "kimi", FOUR_RANKS),
        (5, "6011", "DeepSeek-R1-0528", FOUR_RANKS),
    ],
)
def test_setup(tmp_path, number, port, name, devices):
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.call([*ISOLATED, "true"]):
        pytest.skip("needs a network namespace")
    line = [*write_setup(number, tmp_path), "--host", "0.0.0.0", "--port", port, *devices]
    variables = environment() | {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    variables["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[2])
    variables.pop(KEY_VARIABLE, None)
    command = [*ISOLATED, sys.executable, "-m", "tests.server.in_namespace", *line]
    seen = json.loads(subprocess.check_output(command, env=variables, timeout=3 * PATIENCE))

    assert seen["without key"] == 401
    assert seen["key"] == json.loads((tmp_path / "config/windlass/api-key.json").read_text())["key"]
    assert seen["models"] == [name]
    assert seen["ranks"] == len(devices[1].split(","))
    first, *_, again = seen["replies"]
    assert first == again and len(first) >= 8
    assert seen["log"].count("Not needed here") == 1

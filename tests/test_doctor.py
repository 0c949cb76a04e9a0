"""`python -m engine.doctor`, as a user runs it."""

import json
import os
import subprocess
import sys

import pytest

from engine.formats import FORMATS
from engine.native import native
from tests.tiny_models import tiny_model


def doctor(*arguments):
    command = [sys.executable, "-m", "engine.doctor", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "WINDLASS_ISA": ""}
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)
    assert "Traceback" not in result.stderr
    return result


def findings(*arguments):
    result = doctor("--json", *arguments)
    report = json.loads(result.stdout)
    assert (report["version"], report["ok"]) == (1, result.returncode == 0)
    return {finding["subject"]: finding for finding in report["findings"]}


def problems(found):
    return {name: each["problem"] for name, each in found.items() if each["status"] == "problem"}


@pytest.fixture
def model(tmp_path):
    return tiny_model("granitemoe").write_gguf(tmp_path / "Модели 模型.gguf")


def test_the_table_covers_the_machine_and_the_model(model):
    result = doctor(model, "--context", 300, "--threads", 1)
    assert result.returncode == 0
    subjects = ("System", "CPU", "Cores", "RAM", "Commit limit", "Disk", "NVIDIA driver", "torch")
    for words in (*subjects, "Triton", model.name, "Context 300 of 2,048 tokens, 1 thread"):
        assert words in result.stdout


def test_a_cut_off_file_is_named(model):
    os.truncate(model, model.stat().st_size // 2)
    assert model.name in problems(findings(model))["Model files"]


def test_one_run_names_several_faults(model, tmp_path):
    template = tmp_path / "deaf.jinja"
    template.write_text("{{ 'Hello' }}")
    found = findings(model, "--context", 10**6, "--chat-template", template)
    assert set(problems(found)) == {"Chat template", "Placement"}


def test_a_device_that_is_asked_for_must_exist():
    assert set(problems(findings("--devices", "cuda"))) == {"Devices"}


def test_the_self_test_covers_every_format_on_every_instruction_set():
    found = findings("--self-test", "--devices", "cpu,cpu")
    assert problems(found) == {}
    for name in native.instruction_sets():
        errors = found[f"{name} kernels"]["data"]["errors"]
        trellises = "EXL3_3", "EXL3_4_MCG", "EXL3_6_MUL1"
        assert set(errors) == {*FORMATS, *trellises, "attention", "latent attention"}
    assert found["RAM speed"]["data"]["bytes_per_second"] > 0
    assert set(found["All-reduce"]["data"]["seconds"]) == {"14 KB", "32 MB"}


def test_the_flags_for_ranks_reach_the_plan(model):
    flags = "--devices", "cpu", "--tensor_parallel_size", 2, "--split", "layer"
    data = findings(model, *flags)["Placement"]["data"]
    assert (data["devices"], data["team"]["cuts"]) == (["cpu", "cpu"], [1])

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from engine.errors import EngineError
from engine.placement import probe
from engine.placement.sizes import MIB


def test_this_machine_is_described():
    machine = probe.probe_machine()
    assert 1 <= machine.cpu.cores <= len(machine.cpu.processors) <= psutil.cpu_count()
    assert 0 < machine.memory.available <= machine.memory.total <= psutil.virtual_memory().total


def test_a_containers_limits_replace_the_hosts(monkeypatch):
    limits = SimpleNamespace(
        cpu_quota=1.5,
        memory_limit=100 * MIB,
        memory_used=30 * MIB,
        commit_limit=None,
        commit_available=None,
    )
    monkeypatch.setattr(probe.native, "limits", lambda: limits)
    machine = probe.probe_machine(with_gpus=False)
    assert (machine.memory.total, machine.memory.available) == (100 * MIB, 70 * MIB)
    assert machine.cpu.quota == 1.5


def test_planning_imports_no_gpu_library():
    script = (
        "import sys, engine.placement.planner as planner; planner.probe_machine();"
        "print(sorted({'torch', 'triton', 'cuda.bindings'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_the_users_limit_on_pinned_ram(monkeypatch):
    monkeypatch.setenv("WINDLASS_PINNED_GIB", "0.5")
    assert probe.probe_machine(with_gpus=False).memory.pin_limit == 512 * MIB
    for text in ("-1", "inf", "nan", "16 GB"):
        monkeypatch.setenv("WINDLASS_PINNED_GIB", text)
        with pytest.raises(EngineError, match="WINDLASS_PINNED_GIB must be"):
            probe.probe_machine(with_gpus=False)

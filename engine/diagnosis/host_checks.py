"""The system, processor, memory and disk."""

import platform
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from engine.diagnosis.report import Finding
from engine.native import VERSION, native
from engine.placement.machine import Cpu, Machine
from engine.placement.obstacles import Obstacle, raise_commit_limit
from engine.placement.sizes import GIB, show_size
from engine.placement.threads import plan_threads

FEATURES = {
    "avx2": "AVX2",
    "avx_vnni": "AVX-VNNI",
    "avx512_vnni": "AVX-512 VNNI",
    "avx512_bf16": "AVX-512 BF16",
    "amx": "AMX",
}
# Below this, even the default model may not fit.
LITTLE = 4 * GIB


def check_host(machine: Machine) -> Iterator[Finding]:
    system, python = platform.platform(), platform.python_version()
    versions = {"system": system, "python": python, "windlass": VERSION}
    yield Finding("System", f"{system}, Python {python}, Windlass {VERSION}", versions)
    yield _features()
    yield _cores(machine.cpu)
    yield _ram(machine)
    yield _commit_limit(machine)
    yield _disk(Path(HF_HUB_CACHE))


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text("utf-8", "replace").splitlines() if cpuinfo.is_file() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, None) or platform.processor() or platform.machine()


def _features() -> Finding:
    name, found = _cpu_name(), native.cpu_features()
    features = [label for feature, label in FEATURES.items() if getattr(found, feature)]
    summary = f"{name}: {', '.join(features) or 'no AVX2'}"
    slow = Obstacle(
        "Without AVX2 only the plain kernels run, which are slow.",
        "in a virtual machine, pass the host's CPU type through",
    )
    finding = Finding("CPU", summary, {"name": name, "features": features})
    return finding.flagged(None if found.avx2 else slow, "warning")


def _cores(cpu: Cpu) -> Finding:
    fastest = max(processor.performance for processor in cpu.processors)
    p_cores = len({each.core for each in cpu.processors if each.performance == fastest})
    threads = plan_threads(cpu).count
    kinds = f" ({p_cores} P, {cpu.cores - p_cores} E)" if cpu.hybrid else ""
    quota = f", a quota of {cpu.quota:g}" if cpu.quota else ""
    summary = (
        f"{cpu.cores} physical{kinds}, {len(cpu.processors)} logical{quota}, "
        f"{cpu.nodes} NUMA node{'s' * (cpu.nodes > 1)}; --threads defaults to {threads}"
    )
    data = {
        "physical": cpu.cores,
        "efficiency": cpu.cores - p_cores,
        "logical": len(cpu.processors),
        "numa_nodes": cpu.nodes,
        "quota": cpu.quota,
        "threads": threads,
    }
    return Finding("Cores", summary, data)


def _ram(machine: Machine) -> Finding:
    memory = machine.memory
    summary = f"{show_size(memory.available)} available of {show_size(memory.total)}"
    low = Obstacle("Little RAM is available.", "close other programs")
    finding = Finding("RAM", summary, asdict(memory))
    return finding.flagged(low if memory.available < LITTLE else None, "warning")


def _commit_limit(machine: Machine) -> Finding:
    limit, available = machine.memory.commit_limit, machine.memory.commit_available
    if limit is None or available is None:
        return Finding("Commit limit", "none")
    low = Obstacle("Allocations may fail although RAM is free.", raise_commit_limit(machine))
    finding = Finding("Commit limit", f"{show_size(available)} available of {show_size(limit)}")
    return finding.flagged(low if available < LITTLE else None, "warning")


def _disk(downloads: Path) -> Finding:
    fix = "set HF_HOME to a folder on a disk with room"
    try:
        existing = next((each for each in downloads.absolute().parents if each.exists()), downloads)
        free = shutil.disk_usage(downloads if downloads.exists() else existing).free
    except OSError as error:
        unreachable = Obstacle(f"Models cannot be downloaded there: {error.strerror}.", fix)
        return Finding("Disk", str(downloads)).flagged(unreachable, "warning")
    summary = f"{show_size(free)} free for downloads in {downloads}"
    finding = Finding("Disk", summary, {"folder": str(downloads), "free": free})
    full = Obstacle("Few models would fit.", fix)
    return finding.flagged(full if free < LITTLE else None, "warning")

"""Describe this machine, without starting CUDA or importing torch."""

import os
from contextlib import suppress
from dataclasses import replace

import psutil

from engine.errors import EngineError
from engine.native import native
from engine.placement.cards import probe_gpus
from engine.placement.machine import Cpu, Gpus, Machine, Memory, Processor, Software
from engine.placement.sizes import GIB
from engine.placement.software import probe_software


def probe_machine(with_gpus: bool = True) -> Machine:
    return Machine(
        _probe_cpu(),
        _within_limits(probe_memory()),
        probe_gpus() if with_gpus else Gpus(),
        probe_software(psutil.WINDOWS) if with_gpus else Software(),
        windows=psutil.WINDOWS,
    )


def _probe_cpu() -> Cpu:
    processors = tuple(
        Processor(each.id, each.core, each.efficiency_class, each.numa_node)
        for each in native.topology()
    )
    return Cpu(processors, native.limits().cpu_quota)


def probe_memory() -> Memory:
    system, limits = psutil.virtual_memory(), native.limits()
    total, available = system.total, system.available
    if limits.memory_limit is not None:
        total = min(total, limits.memory_limit)
        available = min(available, max(0, limits.memory_limit - (limits.memory_used or 0)))
    commit = limits.commit_limit, limits.commit_available
    return Memory(total, available, *commit)


def _within_limits(memory: Memory) -> Memory:
    """Those that the user has set."""
    if (most := _size_variable("WINDLASS_RAM_GIB")) is not None:
        memory = replace(memory, available=min(memory.available, most))
    return replace(memory, pin_limit=_size_variable("WINDLASS_PINNED_GIB"))


def _size_variable(name: str) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    with suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * GIB)
    raise EngineError(f"{name} must be a size in GiB, such as 16, not {text!r}.")

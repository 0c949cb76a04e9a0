"""Describe this machine, without starting CUDA or importing torch."""

import os
from contextlib import suppress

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
        _probe_memory(),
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


def _probe_memory() -> Memory:
    system, limits = psutil.virtual_memory(), native.limits()
    total, available = system.total, system.available
    if limits.memory_limit is not None:
        total = min(total, limits.memory_limit)
        available = min(available, max(0, limits.memory_limit - (limits.memory_used or 0)))
    commit = limits.commit_limit, limits.commit_available
    return Memory(total, available, *commit, pin_limit=_pin_limit())


def _pin_limit() -> int | None:
    if not (text := os.environ.get("WINDLASS_PINNED_GIB", "").strip()):
        return None
    with suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * GIB)
    raise EngineError(f"WINDLASS_PINNED_GIB must be a size in GiB, such as 16, not {text!r}.")

"""The conditions under which Windlass and llama.cpp are compared."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from engine.bench import parse_workloads
from engine.measurement.workloads import context_for

MIB = 1 << 20


@dataclass(frozen=True)
class Case:
    vram_gib: float
    threads: int
    workloads: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.vram_gib:g}:{self.threads}:{','.join(self.workloads)}"

    @property
    def budget(self) -> int:
        return int(self.vram_gib * 1024) * MIB

    @property
    def context(self) -> int:
        return context_for(self.workloads)

    def among(self, *names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.workloads)


def add_case_flags(parser: argparse.ArgumentParser, vram_gib: float, workloads: str) -> None:
    parser.add_argument("--vram-gib", type=float, default=vram_gib, help="0 for the CPU alone")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--workloads", type=parse_workloads, default=workloads)
    parser.add_argument(
        "--case",
        type=_parse_case,
        action="append",
        metavar="GIB:THREADS:WORKLOADS",
        help="in place of those three, and as often as needed",
    )


def read_cases(args: argparse.Namespace) -> list[Case]:
    """Workloads that need different contexts become cases of their own."""
    cases = []
    for case in args.case or [Case(args.vram_gib, args.threads, tuple(args.workloads))]:
        groups: dict[int, list[str]] = {}
        for name in case.workloads:
            groups.setdefault(context_for([name]), []).append(name)
        cases += [replace(case, workloads=tuple(names)) for names in groups.values()]
    return cases


def numbers(kind: type) -> Callable[[str], list[Any]]:
    return lambda text: [kind(each) for each in text.split(",")]


def vram_used() -> int:
    import pynvml

    pynvml.nvmlInit()
    info = pynvml.nvmlDeviceGetMemoryInfo(
        pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.nvmlMemory_v2
    )
    return int(info.used)


def _parse_case(text: str) -> Case:
    vram_gib, threads, workloads = text.split(":")
    return Case(float(vram_gib), int(threads), tuple(parse_workloads(workloads)))

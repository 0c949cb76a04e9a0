"""Run one stage of .ci/run, print its output in one piece, and add its times to the table.

Usage: python ci/stage.py NAME COMMAND...
"""

import ctypes
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path("build/stages")
PR_SET_CHILD_SUBREAPER = 36


def seconds_into_run() -> int:
    return int(time.time()) - int(os.environ["STARTED"])


def succeeds(command: list[str], log: Path) -> bool:
    # Wine orphans its processes. Adopted, they count towards this stage's CPU time.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    while True:
        ended, status = os.wait()
        if ended == process.pid:
            return status == 0


def main(name: str, *command: str) -> int:
    start, log = seconds_into_run(), FOLDER / f"{name}.log"
    print(f"== {name} starts", flush=True)
    passed = succeeds(list(command), log)
    verdict, clock, times = "passed" if passed else "FAILED", seconds_into_run() - start, os.times()
    cpu = round(times.children_user + times.children_system)
    with (FOLDER / "times").open("a") as table:
        fcntl.flock(table, fcntl.LOCK_EX)
        print(name, verdict, start, clock, cpu, file=table)
        print(f"== {name} {verdict} in {clock} s, with {cpu} s of CPU", flush=True)
        sys.stdout.buffer.write(log.read_bytes())
        sys.stdout.flush()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

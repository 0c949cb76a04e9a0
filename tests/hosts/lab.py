"""Machines as network namespaces of this one, joined by a switch. It needs no privileges."""

import json
import os
import queue
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from functools import cache
from pathlib import Path

HOME = Path(__file__).parents[2]
PATIENCE = 240
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
_NEW = ["unshare", "--user", "--map-root-user", "--net"]


@cache
def has_namespaces():
    if not all(shutil.which(tool, path=_PATH) for tool in ("unshare", "nsenter", "ip", "ss")):
        return False
    trial = "ip link add name one type veth peer name two && ip link add name both type bridge"
    return not subprocess.run([*_NEW, "sh", "-c", trial], env={"PATH": _PATH}).returncode


class Program:
    """Its output and its errors, as one run of lines."""

    def __init__(self, command):
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=HOME,
            env=os.environ | {"PATH": _PATH, "OMP_NUM_THREADS": "1"},
        )
        self.pid, self.seen, self._lines = self.process.pid, [], queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def expect(self, text):
        """Return the next line that holds it."""
        while (line := self._lines.get(timeout=PATIENCE)) is not None:
            if text in line:
                return line
        raise AssertionError(f"it ended without {text!r}:\n{''.join(self.seen)}")

    def tell(self, value):
        print(json.dumps(value), file=self.process.stdin, flush=True)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.seen.append(line)
                self._lines.put(line)
        self._lines.put(None)


class Lab(ExitStack):
    """The switch has a port for each machine: port0, port1 and so on."""

    def __init__(self, count):
        super().__init__()
        self.addresses = [f"10.77.0.{rank + 1}" for rank in range(count)]
        self.switch = self._hold(_NEW)
        self.machines = [
            self._hold([*_inside(self.switch), "unshare", "--net"]) for _ in range(count)
        ]
        self.run(self.switch, "ip link add name bridge0 up type bridge")
        for rank, machine in enumerate(self.machines):
            cable = f"type veth peer name eth0 netns {machine.pid}"
            self.run(self.switch, f"ip link add name port{rank} up {cable}")
            self.run(machine, f"ip address add {self.addresses[rank]}/24 dev eth0")
            self.run(machine, "ip link set dev eth0 up")
            self.run(machine, "ip link set dev lo up")
            self.connect(rank)

    def connect(self, rank):
        self.run(self.switch, f"ip link set dev port{rank} master bridge0")

    def cut_off(self, rank):
        """Its packets vanish, and nobody is told."""
        self.run(self.switch, f"ip link set dev port{rank} nomaster")

    def run(self, place, command):
        words = [*_inside(place), *command.split()]
        return subprocess.check_output(words, text=True, env={"PATH": _PATH})

    def python(self, place, *arguments):
        return self._start([*_inside(place), sys.executable, *arguments])

    def follower(self, rank, model, *flags):
        machines = ",".join(self.addresses)
        return self.python(
            self.machines[rank], "-m", "engine.chat", model, "--machines", machines, *flags
        )

    def leader(self, model, **settings):
        """See leader.py. Pass `machines=None` for one that works alone."""
        settings = json.dumps({"machines": ",".join(self.addresses)} | settings)
        return self.python(self.machines[0], "-m", "tests.hosts.leader", model, settings)

    def listening(self, rank):
        lines = self.run(self.machines[rank], "ss -Hltun").splitlines()
        return {line.split()[4].rpartition(":")[0] for line in lines}

    def _hold(self, command):
        """A namespace lasts while a process is in it."""
        holder = self._start([*command, "sh", "-c", "echo made; exec cat"])
        holder.expect("made")
        return holder

    def _start(self, command):
        program = Program(command)
        self.callback(program.kill)
        return program


def answer(leader):
    return json.loads(leader.expect("ANSWER ").partition(" ")[2])


def ask(leader, *requests):
    leader.tell(requests)
    return answer(leader)


def _inside(place):
    return ["nsenter", "--preserve-credentials", "--user", "--net", "--target", str(place.pid)]

"""Runs `python -m engine.serve` as a user would."""

import re
import subprocess
import threading
import time
from contextlib import contextmanager

import httpx2

from tests.end_to_end.programs import PATIENCE, await_end, command, environment, workers_of


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def client_for(url):
    return httpx2.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)


class Program:
    def __init__(self, arguments):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(
            command("serve", *arguments), env=environment(), stderr=subprocess.STDOUT, **streams
        )
        self.log = ""
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def wait_until_ready(self):
        until(lambda: "Ready." in self.log or not self._reader.is_alive())
        assert "Ready." in self.log, self.log
        self.port = int(re.search(r"Listening on \S+:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = client_for(self.url)

    def status(self):
        return self.http.get("/status").json()

    def kill(self):
        """Only the front. Its workers must follow by themselves."""
        workers = workers_of(self.process.pid)
        self.process.kill()
        self.wait()
        await_end(workers)

    def wait(self):
        status = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return status

    def _read_log(self):
        with self.process.stdout as lines:
            for line in lines:
                self.log += line.decode()


@contextmanager
def running(*arguments):
    program = Program(arguments)
    try:
        program.wait_until_ready()
        with program.http:
            yield program
    finally:
        program.kill()
    assert "Traceback" not in program.log, program.log

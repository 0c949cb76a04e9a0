import _thread
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import engine
from engine.errors import EngineError
from engine.native import native
from engine.parallel.exit_status import describe_exit
from engine.parallel.process import WorkerDied, WorkerProcess

HERE = Path(__file__).parent
PATIENCE = 60
linux_only = pytest.mark.skipif(os.name != "posix", reason="uses signals or fork")


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    with WorkerProcess("obedient_worker") as started:
        yield started


def call(worker, *request):
    worker.send(request)
    return worker.receive(PATIENCE)


def ends(pid):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


@pytest.fixture
def run_front(tmp_path):
    """Start a script with no main guard, which has `worker` and `tell`."""
    fronts = []

    def run(body):
        script = tmp_path / "front.py"
        script.write_text(
            "import os, pickle, sys, time\n"
            f"sys.path[:0] = {[str(HERE), str(Path(engine.__file__).parents[1])]!a}\n"
            "from engine.native import native\n"
            "from engine.parallel.process import WorkerProcess\n"
            "def tell(*values): pickle.dump(values, sys.stdout.buffer); sys.stdout.flush()\n"
            "def call(*request): worker.send(request); return worker.receive()\n"
            f"worker = WorkerProcess('obedient_worker')\n{body}"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        fronts.append(subprocess.Popen([sys.executable, script], start_new_session=True, **pipes))
        return fronts[-1]

    yield run
    for front in fronts:
        with front:
            front.kill()


def test_messages_of_any_size_arrive_whole_and_in_order(worker):
    # All are sent before any is read, and the largest is far beyond a pipe's capacity.
    messages = [None, b"", "\r\n\x1a模型", bytes(range(256)) * 20_000, *range(200)]
    for message in messages:
        worker.send(("echo", message))
    assert [worker.receive(PATIENCE) for _ in messages] == messages


def test_worker_has_the_same_engine_whatever_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine" / "__init__.py").write_text("raise SystemExit('the wrong engine')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(HERE), *sys.path])
    with WorkerProcess("obedient_worker") as worker:
        _, package, prefix = call(worker, "identify")
    assert Path(package).samefile(engine.__file__)
    assert prefix == sys.prefix


def test_standard_streams_do_not_touch_the_channel(worker):
    worker.send(("chatter",))
    worker.send(("echo", "intact"))
    assert [worker.receive(PATIENCE), worker.receive(PATIENCE)] == ["", "intact"]


def test_time_out_leaves_the_channel_usable(worker):
    for timeout in (0, 0.1):
        with pytest.raises(TimeoutError):
            worker.receive(timeout)
    assert call(worker, "echo", 1) == 1


def test_poll_sees_a_message_without_taking_it(worker):
    assert call(worker, "poll_until_message") is False
    worker.send("cancel")
    assert worker.receive(PATIENCE) == "cancel"


def test_interrupt_ends_an_endless_wait_and_loses_nothing(worker):
    assert call(worker, "poll_until_message") is False
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, _thread.interrupt_main).start()
        worker.receive()
    worker.send("still here")
    assert worker.receive(PATIENCE) == "still here"


def test_message_that_arrives_with_an_interrupt_is_kept(worker):
    call(worker, "echo", "started")

    def interrupt_then_provoke():
        _thread.interrupt_main()
        worker.send(("echo", "kept"))

    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.01, interrupt_then_provoke).start()
        worker.receive()
    assert worker.receive(PATIENCE) == "kept"


@linux_only
def test_ctrl_c_for_the_front_does_not_reach_the_worker(run_front):
    front = run_front(
        "try:\n"
        "    tell(call('echo', 'ready')); worker.receive()\n"
        "except KeyboardInterrupt:\n"
        "    tell(call('echo', 'alive'))\n"
    )
    assert pickle.load(front.stdout) == ("ready",)
    os.killpg(front.pid, signal.SIGINT)
    assert pickle.load(front.stdout) == ("alive",)


def test_last_messages_come_before_the_death(worker):
    assert call(worker, "leave", 7) == "leaving"
    for _ in range(2):
        with pytest.raises(WorkerDied, match="exited with status 7"):
            call(worker, "echo", 1)


def test_native_crash_is_named_with_its_stack(worker):
    with pytest.raises(
        WorkerDied, match=r"(?s)(SIGSEGV|0xC0000005 \(access violation\)).*in crash"
    ):
        call(worker, "crash")


def test_exception_is_reported_with_only_the_end_of_the_output(worker):
    with pytest.raises(WorkerDied, match="ValueError: нет") as death:
        call(worker, "fail")
    assert "early" not in str(death.value)


def test_missing_module_is_reported():
    with WorkerProcess("no_such_worker") as worker, pytest.raises(WorkerDied, match="No module"):
        worker.receive(PATIENCE)


def test_missing_interpreter_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone.exe"))
    with pytest.raises(EngineError, match="Cannot start a worker"):
        WorkerProcess("obedient_worker")


@linux_only
def test_kill_is_blamed_on_memory(worker):
    os.kill(worker.pid, signal.SIGKILL)
    with pytest.raises(WorkerDied, match=r"SIGKILL.*out of memory"):
        worker.receive(PATIENCE)


@linux_only
def test_file_cut_under_a_mapping_is_blamed_on_the_file(worker, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(bytes(1 << 16))
    with pytest.raises(WorkerDied, match=r"SIGBUS.*cut short"):
        call(worker, "read_cut_file", path)


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (0xC0000374, "0xC0000374 (heap corruption)"),
        (0xC000012D, "page file"),
        (0xC0000FFF, "0xC0000FFF (crash)"),
        (-50, "signal 50"),
    ],
)
def test_exit_status_in_words(status, words):
    assert words in describe_exit(status)


def test_close_ends_a_hung_worker_and_its_children(worker):
    sleeper = call(worker, "start_sleeper")
    assert call(worker, "hang_with_the_gil") == "hanging"
    worker.close()
    assert ends(worker.pid)
    assert ends(sleeper)


def test_close_with_grace_lets_the_worker_exit(worker):
    worker.send(("leave", 0))
    worker.close(grace=PATIENCE)
    assert worker.receive(PATIENCE) == "leaving"
    with pytest.raises(WorkerDied, match="status 0"):
        worker.receive(PATIENCE)


def test_forgotten_worker_is_ended(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    pid = WorkerProcess("obedient_worker").pid
    gc.collect()
    assert ends(pid)


def test_worker_outlives_the_thread_that_started_it(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    started = []

    def start():
        started.append(WorkerProcess("obedient_worker"))
        call(started[0], "echo", "connected")

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    with started[0] as worker:
        assert call(worker, "echo_later", 1, 0.6) == 1


def test_shared_memory_and_its_wakings_cross_processes(worker):
    memory = native.SharedMemory(16)
    assert call(worker, "answer_through", memory) == "waiting"
    memory.store_and_wake(0, 41)
    assert memory.wait_while_equal(8, 0, timeout=PATIENCE)
    assert memory.view()[8] == 42
    assert worker.receive(PATIENCE) is True


def test_force_ending_the_front_leaves_no_worker_and_no_shared_memory(run_front):
    front = run_front(
        "memory = native.SharedMemory(1 << 20)\n"
        "held_by_worker = call('keep', memory)\n"
        "pids = call('identify')[0], call('start_sleeper')\n"
        "call('hang_with_the_gil')\n"
        "tell(os.getpid(), pids, pickle.dumps(memory), held_by_worker); time.sleep(120)\n"
    )
    front_pid, pids, *tickets = pickle.load(front.stdout)
    assert [pickle.loads(ticket).size for ticket in tickets] == [1 << 20] * 2

    psutil.Process(front_pid).kill()
    assert all(ends(pid) for pid in (front_pid, *pids))
    for ticket in tickets:
        with pytest.raises(native.PlatformError, match="has ended"):
            pickle.loads(ticket)


@linux_only
def test_fork_of_the_front_neither_ends_nor_keeps_the_worker(run_front):
    front = run_front(
        "call('echo', 'connected')\n"
        "if os.fork() == 0: sys.exit()\n"
        "os.wait()\n"
        "if os.fork() == 0: sys.stdin.read(); os._exit(0)\n"
        "tell(call('identify')[0]); time.sleep(120)\n"
    )
    (pid,) = pickle.load(front.stdout)
    front.kill()
    assert ends(pid)

"""Faults in teams of real workers. After each, the next request must give one rank's text."""

import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from engine import Engine, EngineError, Settings
from engine.parallel import watchdog
from tests.end_to_end.programs import ON_CPU_OR_GPU
from tests.tiny_models import tiny_model

CONTEXT = 1 << 16
DEADLOCK = r"hung: it has done no work .* at threading\.py"


class Rig:
    def __init__(self, engine, orders, expected):
        self.engine, self.orders, self.expected = engine, orders, expected

    def order(self, moment, rank, action):
        draft = self.orders / "draft"
        draft.write_text(action, "utf-8")
        draft.rename(self.orders / f"{moment}-{rank}")

    def worker(self, rank):
        return psutil.Process(self.engine._ready_team().pids[rank])

    def endless_reply(self):
        stream = self.engine.chat("hi", temperature=0, ignore_end=True)
        next(stream)
        return stream

    def check_answer(self):
        assert answer(self.engine) == self.expected

    @contextmanager
    def fails(self, rank, cause):
        with pytest.raises(EngineError, match=rf"^The worker of rank {rank} \(\S+\) {cause}"):
            yield
        failed = self.engine._supervisor._team
        self.check_answer()
        assert not any(map(psutil.pid_exists, set(failed.pids) - set(self.pids())))

    def pids(self):
        return self.engine._ready_team().pids


def answer(engine):
    return engine.chat("hi", temperature=0, max_tokens=12).read()


@contextmanager
def impatience():
    """The watchdog's limits are then 0.8 and 1.5 seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watchdog, "LOOK_SECONDS", 0.1)
        patch.setattr(watchdog, "LOADING_LOOKS", 15)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny = tiny_model(talkative=True, max_position_embeddings=CONTEXT)
    path = tiny.write_gguf(tmp_path_factory.mktemp("model") / "m.gguf")
    with Engine(path, Settings("cpu", 1)) as engine:
        return path, answer(engine)


@pytest.fixture
def start(model, tmp_path, monkeypatch):
    monkeypatch.setenv("ORDERS", str(tmp_path))
    monkeypatch.setattr("engine.api.engine.WORKER", "tests.parallel.faulty_worker")
    with ExitStack() as engines:

        def start(devices="cpu,cpu", split="tensor", **arguments):
            split = split if "," in devices else None
            settings = Settings(
                devices, threads=devices.count(",") + 1, context=CONTEXT, split=split
            )
            engine = engines.enter_context(Engine(model[0], settings, **arguments))
            rig = Rig(engine, tmp_path, model[1])
            if devices.startswith("cuda"):  # which rounds otherwise
                with Engine(model[0], Settings("cuda:0")) as alone:
                    rig.expected = answer(alone)
            return rig

        yield start


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("devices", ON_CPU_OR_GPU)
def test_a_worker_killed_while_loading_idle_or_mid_reply(start, devices, rank):
    notes = []
    rig = start(devices, preload=False, on_status=notes.append)
    rig.order("loading", rank, "die")
    with rig.fails(rank, "exited with status 7"):
        rig.engine.load()

    team = rig.engine._ready_team()
    memory = weakref.ref(team._memory)
    rig.worker(rank).kill()
    while team.failure is None:
        time.sleep(0.01)
    rig.check_answer()
    assert notes[-1].startswith(f"The worker of rank {rank} ({devices.split(',')[rank]}) ")
    assert notes[-1].endswith("\nRestarting the workers.")
    assert memory() is None

    streams = rig.endless_reply(), rig.endless_reply()
    rig.worker(rank).kill()
    for stream in streams:
        with rig.fails(rank, "(was ended|exited)"):
            stream.read()


def test_one_bar_covers_a_load_and_a_followers_faults_are_its_own(start):
    shown = []
    rig = start(split="layer", on_progress=lambda task, fraction: shown.append(fraction))
    assert shown == sorted(shown)
    assert (shown[0], shown[-1], shown.count(1)) == (0, 1, 1)

    rig.order("before", 1, "raise")
    with rig.fails(1, "failed: ValueError: bad shape"):
        answer(rig.engine)
    rig.order("before", 1, "deadlock")
    with rig.fails(1, DEADLOCK), impatience():
        answer(rig.engine)


def test_a_slow_rank_is_no_error_but_one_that_chooses_other_experts_is(start):
    rig = start()
    pids = rig.pids()
    rig.order("before", 1, "compute")
    rig.order("after", 1, "compile")
    with impatience():
        rig.check_answer()
    assert rig.pids() == pids
    assert not list(rig.orders.iterdir())

    rig.order("before", 1, "misroute")
    with rig.fails("[01]", "failed: .* chose other experts"):
        rig.engine.chat("a prompt long enough for a step that was not recorded " * 3).read()


@pytest.mark.parametrize(("devices", "rank"), [("cpu", 0), ("cpu,cpu", 1)])
def test_a_suspended_worker_is_hung(start, devices, rank):
    rig = start(devices)
    stream = rig.endless_reply()
    rig.worker(rank).suspend()
    with rig.fails(rank, "hung: it has neither worked nor answered"), impatience():
        stream.read()


def test_a_deadlock_is_blamed_on_the_rank_that_the_others_wait_for(start):
    rig = start(preload=False)
    rig.order("loading", 1, "deadlock")
    team = rig.engine._supervisor._team
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(rig.engine.load)
        while not load.done() and (team._unloaded != {1} or list(rig.orders.iterdir())):
            time.sleep(0.01)
        with rig.fails(1, DEADLOCK), impatience():
            load.result()

    for moment, rank in (("before", 1), ("after", 0)):
        rig.order(moment, rank, "deadlock")
        with rig.fails(rank, DEADLOCK), impatience():
            answer(rig.engine)

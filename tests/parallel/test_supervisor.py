import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from engine.errors import EngineError
from engine.parallel.handle import Assignment
from engine.parallel.supervisor import Supervisor
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.placement.team import Team
from engine.runtime.cache_limits import CacheLimits
from engine.runtime.requests import Finished, Request, Sampled, Sampling
from tests.parallel.fake_worker import CRASH, RAISE
from tests.runtime.fake_runner import BARE_DECODER, logits_after

PLAN = Plan(1 << 20, ThreadPlan(1), step_sequences=3)
NO_CACHE = CacheLimits(ram_gib=0)
GREEDY = Sampling(temperature=0)


class Front:
    def __init__(self, **options):
        self.notes, self.progress = [], []
        self.supervisor = Supervisor(self.notes.append, "tests.parallel.fake_worker", **options)

    def worker(self, decoder=None):
        model = Assignment(decoder, Team((PLAN,)), ("cpu",), NO_CACHE)
        return self.supervisor.ready_team(model, self.progress.append)

    def submit(self, first, max_tokens=None):
        return self.worker().submit(Request((first,), GREEDY, max_tokens))

    def check_answer(self, first=1):
        expected = [first]
        for _ in range(30):
            expected.append(int(logits_after(expected).argmax()))
        assert drain(self.submit(first, 30)) == (expected[1:], Finished("max_tokens"))


def drain(job):
    tokens = []
    while not isinstance(event := job.next_event(), Finished):
        tokens += [event.token] if isinstance(event, Sampled) else []
    return tokens, event


@pytest.fixture
def front():
    front = Front()
    yield front
    front.supervisor.close()


def test_threads_share_one_load_and_get_their_own_replies(front):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(front.check_answer, range(16)))
    assert (set(front.progress), front.progress.count(1)) == ({0, 0.5, 1}, 1)


def test_a_job_that_nobody_reads_holds_up_no_other(front):
    unread = front.submit(1, 5000)
    front.check_answer()
    assert len(drain(unread)[0]) == 5000


def test_cancelling_frees_the_worker(front):
    endless = [front.submit(first) for first in range(PLAN.step_sequences)]
    for job in endless:
        job.next_event()
        job.cancel()
        assert drain(job)[1] == Finished("cancelled")
    front.check_answer()


@pytest.mark.parametrize(
    ("fault", "cause"), [(CRASH, "The worker"), (RAISE, "ValueError: bad shape")]
)
def test_a_fault_ends_every_job_with_its_cause_and_the_next_request_restarts(front, fault, cause):
    front.check_answer()
    waiting = front.worker()
    reason, error = drain(front.submit(fault))[1]
    assert reason == "error"
    assert cause in error
    assert "Traceback" not in error
    assert drain(waiting.submit(Request((1,), GREEDY)))[1] == Finished("error", error)
    front.check_answer()
    assert front.notes == ["Restarting the worker."]


def test_a_worker_that_dies_idle_is_reported_at_the_next_request(front):
    worker = front.worker()
    psutil.Process(worker.pids[0]).kill()
    while worker.failure is None:
        time.sleep(0.01)
    front.check_answer()
    assert front.notes == [f"{worker.failure}\nRestarting the worker."]


@pytest.mark.parametrize(
    ("decoder", "cause"),
    [("refuse", r"rank 0 \(cpu\) failed: No room. Free some.$"), ("vanish", "3")],
)
def test_a_failed_load_raises_its_cause(front, decoder, cause):
    with pytest.raises(EngineError, match=cause):
        front.worker(decoder)


def test_callers_that_wait_for_one_load_share_its_failure(front):
    everyone = threading.Barrier(8)

    def wait(_):
        everyone.wait()
        with pytest.raises(EngineError, match="No room"):
            front.worker("refuse")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(wait, range(8)))
    assert (front.supervisor.state, front.notes) == ("failed", [])
    front.check_answer()


def test_a_server_recovers_unasked_and_its_totals_go_on():
    front = Front(restart_at_once=True)
    with closing(front.supervisor) as supervisor:
        assert supervisor.state == "loading"
        front.check_answer()
        jobs = [front.submit(first) for first in range(8)]
        while (now := supervisor.statistics()).running < 3:
            time.sleep(0.01)
        assert (now.running, now.waiting) == (3, 5)
        psutil.Process(supervisor.pids[0]).kill()
        assert {drain(job)[1].reason for job in jobs} == {"error"}
        while supervisor.state != "ready":
            time.sleep(0.01)
        front.check_answer()
        totals = supervisor.statistics().totals
        assert (totals.requests, totals.restarts) == (5, 1)
    assert supervisor.state == "closed"


def test_a_watcher_hears_of_every_event(front):
    job, bell, events = front.submit(1, 50), threading.Semaphore(0), []
    job.watch(bell.release)
    while Finished("max_tokens") not in events:
        bell.acquire()
        events += iter(job.poll, None)
    assert sum(isinstance(event, Sampled) for event in events) == 50


def test_each_rank_has_the_environment_of_its_own_plan(front):
    plans = tuple(replace(PLAN, gpu=GpuPlan(0, 0, (), uuid)) for uuid in ("GPU-a", "GPU-b"))
    decoder = BARE_DECODER
    model = Assignment(decoder, Team(plans, cuts=(1,)), ("cuda:3", "cuda:2"), NO_CACHE)
    with pytest.raises(EngineError, match=r"rank 1 \(cuda:2\) failed: GPU-b$"):
        front.supervisor.ready_team(model, front.progress.append)


def test_closing_ends_jobs_and_the_process_for_good(front):
    job, pid = front.submit(1), front.worker().pids[0]
    front.supervisor.close()
    assert drain(job)[1] == Finished("error", "The engine is closed.")
    assert not psutil.pid_exists(pid)
    with pytest.raises(EngineError, match="closed"):
        front.worker()

"""Snapshots, on a fake model that checks the state which each span starts from."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.runtime.prefix_tree import pack
from engine.runtime.recurrent_cache import PROMPT_TAIL, RecurrentCache
from engine.runtime.requests import Request
from engine.runtime.scheduler import Scheduler
from tests.runtime.fake_runner import FakeRunner
from tests.runtime.harness import GREEDY, Harness, disk_in, text


class FakeRecurrentRunner(FakeRunner):
    """Its state is a checksum of the tokens so far."""

    state_bytes = 1024

    def __init__(self, plan, **options):
        super().__init__(plan, **options)
        self.states = np.zeros((plan.state_slots, self.state_bytes // 4), np.uint32)
        self.is_broken = False

    def step(self, spans):
        rows, used = super().step(spans), []
        for span in spans:
            source, target, kept, spare = span.slots
            held = self.kv[list(span.pages)].ravel().tolist()
            assert not span.start or self.states[source, 0] == zlib.crc32(pack(held[: span.start]))
            self.states[target] = zlib.crc32(pack(held[: span.start + len(span.tokens)]))
            used += source, target
            if kept:
                assert span.start < kept < span.start + len(span.tokens)
                self.states[spare] = zlib.crc32(pack(held[:kept]))
                used.append(spare)
        assert len(set(used)) == len(used)
        return rows * np.nan if self.is_broken else rows

    def read_state(self, slot):
        self._enter(self.move_seconds)
        return self.states[slot].copy().view(np.uint8)

    def write_state(self, slot, contents):
        self._enter(self.move_seconds)
        self.states[slot] = contents.view(np.uint32)


def harness(snapshots=16, disk=None, samples=False, **limits):
    h = Harness(**limits)
    h.runner = FakeRecurrentRunner(h.plan, samples=samples)
    h.cache = RecurrentCache(h.runner, h.plan, 2 * snapshots * h.runner.state_bytes, disk)
    h.scheduler = Scheduler(h.runner, h.plan, h.cache, lambda: h.runner.now)
    return h


def test_a_prompt_repeated_edited_and_shortened():
    h, a = harness(), text(0, 700)
    edited = (*a[:400], (a[400] + 1) % 16, *a[401:])
    costs = [h.prompt_cost(each) for each in (a, a, edited, a[:500], a[:100], edited)]
    # The edit leaves a snapshot at the page where it parted from the cached text.
    assert costs == [700, PROMPT_TAIL, 700, 500 - 384, 100, PROMPT_TAIL]


def test_a_next_turn_resumes_after_the_reply_or_before_it():
    h, a = harness(), text(0, 300)
    h.prompt_cost(a, max_tokens=40)
    assert h.runner.steps[0] == [300]  # the snapshot takes no step of its own
    assert h.prompt_cost(a + h.reply(0) + text(1, 20)) == 21
    assert h.prompt_cost(a[:-4] + text(2, 20)) == 20 + PROMPT_TAIL - 4


def test_a_long_prompt_leaves_snapshots_on_its_way():
    h, a = harness(context=6000), text(0, 5000)
    h.prompt_cost(a)
    assert h.prompt_cost(a[:4500]) == 4500 - 4096


def test_a_snapshot_whose_kv_is_gone_gives_way_to_an_earlier_one():
    h, a = harness(snapshots=3, context=2048), text(0, 2000)
    h.prompt_cost(a[:100]), h.prompt_cost(a), h.prompt_cost(text(1, 1500))
    assert h.prompt_cost(a) == 2000 - 100 + PROMPT_TAIL


def test_a_request_that_once_lacked_kv_loses_nothing_by_waiting_again():
    h, a = harness(snapshots=8, context=2048), text(0, 1000)
    h.prompt_cost(a), h.prompt_cost(text(1, 1800)), h.prompt_cost(text(2, 1800))
    before = h.runner.processed
    h.add(Request(text(3, 10), GREEDY, 700)), h.add(Request(a, GREEDY, 600))
    h.run()
    h.check_replies()
    assert h.scheduler.statistics().totals.preemptions == 1
    assert h.runner.processed - before == 10 + 699 + 1000 + 599


@pytest.mark.parametrize("snapshots", [0, 4])
def test_snapshots_outlive_the_process_on_disk(tmp_path, snapshots):
    first, a = harness(snapshots, disk_in(tmp_path)), text(0, 200)
    first.prompt_cost(a)
    first.cache.save_all()
    assert harness(snapshots, disk_in(tmp_path)).prompt_cost(a + text(1, 70)) == 70 + PROMPT_TAIL
    assert harness(snapshots, disk_in(tmp_path, b"another")).prompt_cost(a) == 200


def test_a_damaged_snapshot_is_not_used(tmp_path):
    first, a = harness(disk=disk_in(tmp_path)), text(0, 200)
    first.prompt_cost(a)
    first.cache.save_all()
    path = max(tmp_path.rglob("*.kv"), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert harness(disk=disk_in(tmp_path)).prompt_cost(a) == 200


def test_a_failed_sequence_leaves_no_snapshot():
    h = harness()
    h.runner.is_broken = True
    h.add(Request(text(0, 200), GREEDY, 1))
    h.run()
    assert h.events[0][-1].reason == "error"
    assert h.cache.ram_bytes == 0


_REQUESTS = st.tuples(
    st.integers(0, 1),
    st.integers(1, 400),
    st.integers(0, 40),
    st.integers(1, 70),
    st.integers(0, 9),
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(_REQUESTS, max_size=8), st.integers(0, 4), st.booleans(), st.integers(0, 7))
def test_any_mix_of_requests_under_pressure(requests, snapshots, samples, cancelled):
    h = harness(snapshots, samples=samples, context=640, step_tokens=200, step_sequences=3)
    for key, (seed, shared, own, reply, pause) in enumerate(requests):
        h.add(Request(text(seed, 400)[:shared] + text(key, own), GREEDY, reply))
        h.run(pause)
        if key == cancelled:
            h.scheduler.cancel(key)
            h.requests[key] = replace(h.requests[key], max_tokens=len(h.reply(key)))
        assert h.cache.ram_bytes <= 2 * snapshots * h.runner.state_bytes
    h.run()
    h.check_replies()
    assert not h.scheduler.busy

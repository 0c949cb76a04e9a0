"""The scheduler, the ring and the orders' encoding, on a fake model and a fake network."""

from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.hosts.pipeline import PipelinedScheduler
from engine.hosts.ring import RingRunner, obey_order
from engine.runtime.disk_cache import DiskCache, open_folder
from engine.runtime.prefix_cache import PrefixCache
from engine.runtime.recurrent_cache import RecurrentCache
from engine.runtime.requests import Request
from tests.runtime.fake_runner import FakeRunner
from tests.runtime.harness import GREEDY, Harness, text
from tests.runtime.test_recurrent_cache import FakeRecurrentRunner
from tests.runtime.test_scheduler import arrivals, check_traffic


class Part(FakeRunner):
    """It hands on its own logits, which the next part must also get from its own pages."""

    def __init__(self, plan, mask):
        super().__init__(plan, lends_pages=True)
        self._mask = np.uint8(mask)  # so that one part's page is of no use to another

    def step(self, spans, hidden=None):
        logits = super().step(spans)
        assert hidden is None or np.array_equal(hidden, logits.ravel())
        return logits

    def read_page(self, page):
        return super().read_page(page) ^ self._mask

    def write_page(self, page, contents):
        super().write_page(page, contents ^ self._mask)


class RecurrentPart(Part, FakeRecurrentRunner):
    def read_state(self, slot):
        return super().read_state(slot) ^ self._mask

    def write_state(self, slot, contents):
        super().write_state(slot, contents ^ self._mask)


class LazyNetwork:
    """Followers work only when the leader waits, which is as late as they can."""

    def __init__(self, followers):
        self.messages, self._followers, self.on_the_way = deque(), followers, []

    def send(self, *parts):
        self.messages.append(np.frombuffer(b"".join(part.tobytes() for part in parts), np.uint8))

    def receive(self):
        self.on_the_way.append(len(self.messages))
        link = LazyNetwork([])
        link.send(self.messages.popleft())
        for follower in self._followers:
            obey_order(link, follower, bytes(16))
        return link.messages.popleft()


def ring_of(machines, context=1024, ram_pages=0, folder=None, recurrent=False, **limits):
    harness, part = Harness(context, **limits), RecurrentPart if recurrent else Part
    harness.runner, *followers = (part(harness.plan, rank) for rank in range(machines))
    harness.network = LazyNetwork(followers)
    ring = RingRunner(harness.network, harness.runner)
    disk = folder and DiskCache(open_folder(folder), b"model", ring.page_bytes, 1 << 30)
    harness.cache = PrefixCache(ring, harness.plan.kv_pages, ram_pages * ring.page_bytes, disk)
    if recurrent:
        harness.cache = RecurrentCache(ring, harness.plan, ram_pages * ring.state_bytes, disk)
    harness.scheduler = PipelinedScheduler(
        ring, harness.plan, harness.cache, machines, lambda: harness.runner.now
    )
    return harness


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(arrivals, min_size=3, max_size=8),
    st.sampled_from([2, 3]),
    st.sampled_from([64, 200, 320]),
    st.fixed_dictionaries(
        {
            "recurrent": st.booleans(),
            "step_tokens": st.sampled_from([17, 512]),
            "step_outputs": st.sampled_from([1, 3, 32]),
            "step_sequences": st.sampled_from([3, 8]),
            "ram_pages": st.sampled_from([0, 2, 99]),
        }
    ),
    st.booleans(),
)
def test_any_traffic_gives_each_request_its_own_reply(traffic, machines, context, limits, saves):
    with TemporaryDirectory() as folder:
        harness = ring_of(machines, context, folder=Path(folder) if saves else None, **limits)
        check_traffic(harness, traffic, context)
        harness.cache.save_all()


def test_chunks_of_a_prompt_follow_each_other_round_the_ring():
    harness = ring_of(3, step_tokens=64)
    assert harness.prompt_cost(text(1, 640)) == 640
    assert harness.network.on_the_way[1:] == [4] * 7 + [3, 2, 1]


def test_every_machine_has_a_group_of_replies():
    harness = ring_of(3)
    for seed in range(6):
        harness.add(Request(text(seed, 5), GREEDY, 20))
    harness.run()
    harness.check_replies()
    assert harness.runner.steps[5:-5] == [[1, 1]] * 48
    assert set(harness.network.on_the_way[5:-5]) == {3}

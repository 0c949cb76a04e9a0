import threading
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import EngineError
from engine.runtime.requests import Finished, Prefilled, PromptTooLongError, Request, Sampling
from engine.runtime.sampler import score
from engine.runtime.statistics import Totals
from tests.runtime.fake_runner import logits_after
from tests.runtime.harness import GREEDY, Harness, alone, disk_in, text

lengths = st.one_of(st.integers(0, 200), st.sampled_from([63, 64, 65, 128]))
arrivals = st.fixed_dictionaries(
    {
        "follows": st.integers(0, 9),
        "kept": lengths | st.just(999),
        "new": lengths,
        "max_tokens": st.sampled_from([0, 1, 5, 70, None]),
        "end_tokens": st.sampled_from([frozenset(), frozenset(), frozenset({3})]),
        "prompt_logprobs": st.sampled_from([None, None, None, 2]),
        "penalty": st.sampled_from([0, 0, 0.1]),
        "steps": st.sampled_from([0, 0, 1, 3, 40, 999]),
        "cancel": st.none() | st.integers(0, 9),
    }
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(arrivals, min_size=3, max_size=10),
    st.sampled_from([64, 200, 320]),
    st.sampled_from([2, 17, 512]),
    st.sampled_from([1, 3, 32]),
    st.sampled_from([1, 3, 8]),
    st.fixed_dictionaries(
        {"ram_pages": st.sampled_from([0, 1, 4, 99]), "kv_tokens": st.sampled_from([0, 640])}
    ),
    st.fixed_dictionaries(
        {
            "lends_pages": st.booleans(),
            "move_seconds": st.sampled_from([1e-5, 0.2]),
            "samples": st.booleans(),
        }
    ),
    st.sampled_from([0, 0, 50_000, 1 << 30]),
)
def test_any_traffic_gives_each_request_its_own_reply(
    traffic, context, tokens, outputs, sequences, room, runner, disk_bytes
):
    limits = {"step_tokens": tokens, "step_outputs": outputs, "step_sequences": sequences}
    with TemporaryDirectory() as folder:
        disk = disk_in(Path(folder), most_bytes=disk_bytes) if disk_bytes else None
        harness = Harness(context, disk=disk, runner=runner, **limits, **room)
        check_traffic(harness, traffic, context)
        harness.cache.save_all()
    assert harness.cache.ram_bytes <= room["ram_pages"] * harness.runner.page_bytes


def check_traffic(harness, traffic, context):
    cancelled = {}
    for key, arrival in enumerate(traffic):
        earlier = arrival["follows"] % key if key else None
        start = harness.requests[earlier].prompt + harness.reply(earlier) if key else ()
        prompt = (start[: arrival["kept"]] + text(key, arrival["new"]))[: context - 1] or (1,)
        options = {name: arrival[name] for name in ("max_tokens", "end_tokens", "prompt_logprobs")}
        sampling = Sampling(seed=key, frequency_penalty=arrival["penalty"])
        harness.add(Request(prompt, sampling, **options))
        harness.turn()
        harness.run(arrival["steps"])
        if arrival["cancel"] is not None:
            victim = arrival["cancel"] % (key + 1)
            harness.scheduler.cancel(victim)
            cancelled.setdefault(victim, len(harness.events[victim]))
    harness.run()

    for key, request in enumerate(harness.requests):
        events, (reply, reason) = harness.events[key], alone(request, context)
        if key in cancelled:
            assert len(events) == cancelled[key]
            assert harness.reply(key) == reply[: len(harness.reply(key))]
            continue
        assert (harness.reply(key), events[-1]) == (reply, Finished(reason))
        scores = [one for event in events if isinstance(event, Prefilled) for one in event.logprobs]
        scored = range(1, len(request.prompt)) if request.prompt_logprobs else ()
        assert scores == [
            score(logits_after(request.prompt[:i]), request.prompt[i], 2) for i in scored
        ]
    assert harness.cache.leased_pages == 0
    assert harness.prompt_cost(text(99, context - 1), reuse_prefix=False) == context - 1


def test_the_cached_count_comes_before_the_first_step():
    harness = Harness()
    harness.prompt_cost(text(0, 100))
    key = harness.add(Request(text(0, 100) + text(1, 100), GREEDY))
    harness.turn()
    assert (harness.events[key], len(harness.runner.steps)) == ([Prefilled(100, 100, [])], 1)


def test_thirty_two_replies_share_each_step():
    harness = Harness(4096)
    for seed in range(33):
        harness.add(Request(text(seed, 3), GREEDY, 4))
    harness.run()
    assert harness.runner.steps.count([1] * 32) == 3
    harness.check_replies()


def test_requests_that_come_together_read_and_hold_their_common_prefix_once():
    harness = Harness(2048, step_tokens=256)
    for seed in range(16):
        harness.add(Request(text(0, 960) + text(seed, 20), GREEDY, 20))
    harness.run(10)
    statistics = harness.scheduler.statistics()
    assert (statistics.running, statistics.kv_used_tokens) == (16, 960 + 16 * 64)
    harness.run()
    assert harness.runner.processed == 960 + 16 * (20 + 19)
    harness.check_replies()


def test_one_that_waits_for_a_prefix_goes_on_from_where_a_cancelled_one_stopped():
    harness = Harness(step_tokens=64)
    for _ in range(2):
        harness.add(Request(text(0, 640), GREEDY, 1))
    harness.run(3)
    harness.scheduler.cancel(0)
    harness.run()
    assert (harness.events[1][0].cached, harness.runner.processed) == (192, 640)


def test_a_preempted_reply_comes_back_from_ram():
    harness = Harness(256, ram_pages=8)
    for seed in range(2):
        harness.add(Request(text(seed, 100), GREEDY, 150))
    harness.run()
    assert harness.scheduler.statistics().totals.preemptions == 1
    assert harness.runner.processed == 2 * (100 + 149)
    harness.check_replies()


def test_statistics_follow_the_work():
    harness = Harness(256, runner={"cost": lambda tokens: 0.5})
    harness.prompt_cost(text(0, 100))
    for prompt in text(0, 100), text(1, 200):
        harness.add(Request(prompt, GREEDY, 20))
    harness.run(10)
    now = harness.scheduler.statistics()
    assert (now.running, now.waiting, now.kv_tokens, now.kv_used_tokens) == (1, 1, 256, 128)
    assert (now.reply_rate, now.prompt_rate) == (pytest.approx(2), 0)
    harness.run()
    now = harness.scheduler.statistics()
    assert (now.kv_used_tokens, now.kv_cached_tokens, now.reply_rate) == (0, 256, 0)
    assert (now.totals, now.prefix_hit_rate) == (Totals(3, 400, 99, 41), 99 / 400)


def test_the_prompt_rate_counts_only_steps_that_read():
    harness = Harness(step_tokens=50, runner={"cost": lambda tokens: tokens / 100})
    harness.add(Request(text(0, 10), GREEDY))
    harness.run(30)
    harness.add(Request(text(1, 500), GREEDY))
    harness.run(30)
    assert harness.scheduler.statistics().prompt_rate == pytest.approx(100, rel=0.05)


@dataclass
class Counting:
    """A grammar that allows only the next token up, and knows none past the vocabulary's."""

    compiled: threading.Event
    next: int = 0

    def start(self, vocabulary):
        self.compiled.wait()
        if self.next >= vocabulary:
            raise EngineError("No such token.")
        self.stop = vocabulary
        return self

    def mask(self, logits):
        if self.next == self.stop:
            raise EngineError("Too far.")
        logits[np.arange(len(logits)) != self.next] = -np.inf

    def accept(self, token):
        self.next = token + 1


def test_a_grammar_rules_its_own_reply_and_holds_up_no_other():
    harness, compiled = Harness(), threading.Event()
    harness.scheduler.vocabulary = 5
    for first in 0, 3, 5:
        harness.add(Request(text(0, 9), GREEDY, 4, grammar=Counting(compiled, first)))
    free = harness.add(Request(text(1, 9), GREEDY, 4))
    harness.run(4)
    compiled.set()
    assert harness.reply(free) == alone(harness.requests[free], 1024)[0]
    harness.run()
    assert [(harness.reply(key), harness.events[key][-1].error) for key in range(3)] == [
        ((0, 1, 2, 3), ""),
        ((3, 4), "Too far."),
        ((), "No such token."),
    ]


def test_a_request_that_does_not_fit_waits():
    harness = Harness(256)
    for seed in range(2):
        harness.add(Request(text(seed, 150), GREEDY, 2))
    harness.run()
    assert harness.runner.steps == [[150], [1], [150], [1]]


def test_a_prompt_must_leave_room_for_a_reply():
    with pytest.raises(PromptTooLongError, match=r"64 tokens.*holds 64"):
        Harness(64).add(Request(text(0, 64), GREEDY))


def test_non_finite_logits_end_that_request_alone_and_its_kv_is_not_reused():
    harness = Harness()
    healthy = harness.runner.step

    def poisoned(spans):
        logits = healthy(spans)
        logits[0, 3] = np.nan
        harness.runner.step = healthy
        return logits

    harness.runner.step = poisoned
    for seed in range(2):
        harness.add(Request(text(seed, 100), GREEDY, 4))
    harness.run()
    assert "not finite" in harness.events[0][-1].error
    assert not harness.reply(0)
    assert harness.reply(1) == alone(harness.requests[1], 1024)[0]
    assert harness.prompt_cost(text(0, 100)) == 100

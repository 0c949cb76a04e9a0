import numpy as np

from engine.runtime.requests import Finished, Request, Sampling
from tests.runtime import fake_runner
from tests.runtime.harness import GREEDY, Harness, alone, text


def sampling_harness(**limits):
    return Harness(runner={"samples": True}, **limits)


def test_a_reply_is_scheduled_once_a_page_and_runs_no_step_in_vain():
    harness = sampling_harness()
    harness.add(Request(text(0, 10), Sampling(seed=1, top_k=5), 200))
    harness.run()
    harness.check_replies()
    assert harness.runner.replies.starts == 4
    assert harness.runner.processed == 10 + 199
    assert harness.scheduler.statistics().totals.generated_tokens == 200


def test_no_step_follows_an_end_token():
    harness = sampling_harness()
    key = harness.add(Request(text(0, 10), Sampling(seed=2), end_tokens=frozenset({5})))
    harness.run()
    harness.check_replies()
    assert len(harness.runner.steps) == len(harness.reply(key)) > 2


def test_a_new_request_waits_for_one_step_only():
    harness = sampling_harness()
    harness.add(Request(text(0, 2), GREEDY, 50))
    harness.run(3)
    late = harness.add(Request(text(1, 5), GREEDY, 1))
    harness.run(2)
    assert harness.reply(late)


def test_a_cancellation_loses_no_event_of_another_request():
    harness = sampling_harness()
    ending, cancelled = (harness.add(Request(text(n, 2), GREEDY, 4 + n)) for n in (0, 1))
    harness.run(3)
    assert harness.runner.replies.under_way
    harness.scheduler.statistics()
    harness.scheduler.cancel(cancelled)
    harness.run()
    assert harness.reply(ending) == alone(harness.requests[ending], 1024)[0]
    assert harness.events[ending][-1] == Finished("max_tokens")
    assert len(harness.reply(cancelled)) == 3


def test_logits_that_are_not_finite_end_the_reply_and_leave_nothing_cached(monkeypatch):
    harness, sound = sampling_harness(), fake_runner.logits_after
    monkeypatch.setattr(
        fake_runner, "logits_after", lambda held: sound(held) * (np.nan if len(held) == 80 else 1)
    )
    key = harness.add(Request(text(0, 70), GREEDY))
    harness.run()
    assert len(harness.reply(key)) == 10
    assert "not finite" in harness.events[key][-1].error
    assert harness.cache.idle_pages == 0

import pytest

from engine.runtime.requests import Request
from tests.runtime.harness import GREEDY, Harness, text


def compute_bound(tokens):
    return 0.02 + tokens / 250


def streaming(tokens):
    """Any long step sends all experts over the link."""
    return 0.02 if tokens <= 8 else 2 + tokens / 4000


def harness_with(cost):
    harness = Harness(1 << 16, step_tokens=8192, runner={"cost": cost})
    harness.prompt_cost(text(15, 512))
    harness.runner.steps.clear()
    return harness


def chunks(harness):
    return [max(step) for step in harness.runner.steps if max(step) > 1]


def read_beside_a_reply(harness, tokens):
    reply = harness.add(Request(text(0, 2), GREEDY))
    harness.run(1)
    harness.runner.steps.clear()
    prompt = harness.add(Request(text(1, tokens), GREEDY, 1))
    while not harness.reply(prompt):
        harness.turn()
    return harness.reply(reply)


def test_a_lone_prompt_takes_the_largest_steps_where_they_pay():
    harness = harness_with(streaming)
    harness.prompt_cost(text(0, 3 * 8192))
    assert chunks(harness) == [8192] * 3


def test_a_lone_prompt_can_be_cancelled_soon_once_large_steps_prove_no_faster():
    harness = harness_with(compute_bound)
    harness.prompt_cost(text(0, 16384))
    assert all(2 < compute_bound(chunk) <= 5 for chunk in chunks(harness)[1:])


def test_chunks_are_short_beside_a_reply_which_gets_a_third_of_the_time():
    harness = harness_with(compute_bound)
    reply = read_beside_a_reply(harness, 2000)
    assert all(compute_bound(chunk) < 0.5 for chunk in chunks(harness))
    assert compute_bound(1) * len(reply) == pytest.approx(harness.runner.now / 3, rel=0.3)


def test_chunks_beside_a_reply_stay_worth_their_fixed_cost():
    harness = harness_with(streaming)
    read_beside_a_reply(harness, 30_000)
    assert sum(map(streaming, chunks(harness))) < 2 * 4 * streaming(8192)


@pytest.mark.parametrize("length", range(1000, 1130, 13))
def test_no_small_tail_is_left(length):
    harness = harness_with(compute_bound)
    read_beside_a_reply(harness, length)
    assert min(chunks(harness)) >= max(chunks(harness)) // 3


def test_a_short_prompt_overtakes_a_long_one():
    harness = harness_with(compute_bound)
    harness.add(Request(text(0, 30_000), GREEDY))
    harness.run(2)
    began, short = harness.runner.now, harness.add(Request(text(1, 20), GREEDY))
    harness.run(1)
    assert harness.reply(short)
    assert harness.runner.now - began < 0.5


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    harness = harness_with(compute_bound)
    long = harness.add(Request(text(0, 640), GREEDY, 1))
    for seed in range(1, 60):
        harness.add(Request(text(seed, 64), GREEDY, 1))
        harness.run(1)
    assert harness.reply(long)


def test_one_slow_step_does_not_shrink_chunks_for_good():
    delays = [60]
    harness = harness_with(lambda tokens: (delays.pop() if delays else 0) + tokens / 1000)
    read_beside_a_reply(harness, 3000)
    assert max(chunks(harness)) >= 255

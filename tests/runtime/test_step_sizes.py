import pytest

from engine.placement.plan import GpuPlan
from engine.runtime.requests import Request
from tests.runtime.harness import GREEDY, Harness, text


def gpu_harness(large):
    def cost(tokens):
        return 0.002 + tokens / 1000 if tokens <= 8 else large + tokens / 10_000

    return Harness(4096, gpu=GpuPlan(0, 0, ()), runner={"cost": cost, "samples": True})


@pytest.mark.parametrize(("large", "steps"), [(0.06, [8, 8, 8, 6]), (0.005, [30])])
def test_a_short_prompt_takes_the_quicker_way(large, steps):
    harness = gpu_harness(large)
    for seed in range(3):
        harness.runner.steps.clear()
        harness.prompt_cost(text(seed, 30))
    assert [sum(step) for step in harness.runner.steps] == steps


@pytest.mark.parametrize(("large", "seconds"), [(0.06, 0.015), (0.005, 0.0062)])
def test_many_replies_take_the_quicker_way_and_equal_turns(large, seconds):
    harness = gpu_harness(large)
    keys = [harness.add(Request(text(seed, 1), GREEDY, 100)) for seed in range(12)]
    harness.run(50)
    lengths = [len(harness.reply(key)) for key in keys]
    assert max(lengths) - min(lengths) <= 2
    harness.run()
    harness.check_replies()
    assert harness.runner.now == pytest.approx(100 * seconds, rel=0.1)


def test_one_slow_large_step_is_not_believed_for_good():
    harness, delays = gpu_harness(0.005), [0.05]
    usual = harness.runner.cost
    harness.runner.cost = lambda tokens: usual(tokens) + (delays.pop() if delays else 0)
    for seed in range(16):
        harness.add(Request(text(seed, 1), GREEDY, 250))
    harness.run()
    for seed in range(16):
        harness.add(Request(text(seed, 2), GREEDY, 250))
    harness.run()
    for seed in range(16):
        harness.add(Request(text(seed, 3), GREEDY, 100))
    harness.run()
    assert [1] * 16 in harness.runner.steps[-20:]

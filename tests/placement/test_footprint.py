"""The planner's sizes, against what the GPU back end really allocates."""

from functools import partial

import pytest

from engine.placement.footprint import pinned_for_steps
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.placement.planner import Request, place
from engine.placement.sizes import MIB
from engine.placement.team import Team
from engine.runtime.inputs import StepShape
from engine.runtime.relay import TeamMemory
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from tests.placement.described import (
    WEIGHTS,
    card,
    geforce,
    hybrid,
    machine,
    model,
    streamed,
    with_head,
)

pytestmark = pytest.mark.triton
DECODER = model(blocks=3, experts=8, dense_first=1, vocabulary=4000)


@pytest.fixture
def made(tmp_path, monkeypatch):
    """The back ends that runners make, on a driver that launches nothing."""
    import tests.gpu.backend  # noqa: F401 (it must precede Triton)
    from engine.kernels import gpu
    from tests.gpu.wddm import WddmDouble

    driver, made = WddmDouble(), []
    monkeypatch.setattr(driver, "launch", lambda launches: None)
    monkeypatch.setattr(driver, "capture", lambda launches: lambda: None)

    def make_ops(real, *arguments, **options):
        made.append(real(*arguments, driver=driver, **options))
        return made[0]

    monkeypatch.setattr(gpu, "GpuOps", partial(make_ops, gpu.GpuOps))
    monkeypatch.chdir(tmp_path)
    WEIGHTS.write_bytes(bytes(8 * MIB))
    return made


def assert_fills_its_arena(ops, plan):
    assert [len(piece) for piece in ops.driver.allocations] == [plan.gpu.arena_bytes]
    assert plan.gpu.arena_bytes - ops.arena.used < 6 * MIB
    workspace = ops.kit.workspace
    assert workspace.peak > 0.8 * len(workspace.region)


def longest_step(plan):
    return [Span([0] * plan.step_tokens, 0, range(plan.kv_pages), 1)]


@pytest.mark.parametrize(
    "decoder", [DECODER, *(kind(4, 16, vocabulary=4000) for kind in (hybrid, streamed))]
)
def test_the_planned_arena_holds_everything_with_little_to_spare(made, decoder):
    request = Request(threads=1, context=1024, max_running=4 if decoder.state_bytes else None)
    plan = place(decoder, request, machine(card())).plan
    ModelRunner(decoder, plan).step(longest_step(plan))
    assert_fills_its_arena(made[0], plan)


def test_so_does_that_of_a_rank_with_an_uneven_share(made, monkeypatch):
    request = Request("cuda:0,cuda:1,cuda:2", threads=1, context=1024)
    team = place(DECODER, request, machine(*map(geforce, ("3060", "4090", "3090")))).team
    runner = ModelRunner(DECODER, team, rank=1, memory=TeamMemory.allocate(DECODER, team))
    # With no other rank to wait for, steps are only traced, which is what allocates.
    monkeypatch.setattr(made[0], "run", made[0].trace)
    spans = longest_step(team.plans[1])
    runner._run(spans, StepShape.of(spans, team.plans[1]))
    assert len(set(team.shares)) == 3
    assert_fills_its_arena(made[0], team.plans[1])


def test_the_plan_counts_what_a_rank_with_a_prediction_head_pins(made):
    decoder = with_head(streamed(4, 2, vocabulary=4000))
    plan = Plan(1024, ThreadPlan(1), GpuPlan(0, 0, (2, 2)), step_tokens=1024, step_sequences=1)
    team = Team((plan, plan), cuts=(3,))
    ModelRunner(decoder, team, rank=1, memory=TeamMemory.allocate(decoder, team))
    assert 0 <= pinned_for_steps(team.part(decoder, 1), plan) - made[0].pinned.used < 16 * MIB

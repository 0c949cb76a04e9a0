"""A runner with only some blocks takes and gives hidden states."""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest

from engine.checkpoint import open_checkpoint
from engine.kernels import reference
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.placement.team import Team, layer_part
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots
from tests.threaded_team import threaded_team
from tests.tiny_models import tiny_model

PLAN = Plan(256, ThreadPlan(1), step_tokens=16)
STEPS = [
    [Span(range(9), 0, [1], 2, StateSlots(0, 1)), Span([7], 0, [0], 0, StateSlots(2, 3))],
    [Span([9], 9, [1], 1, StateSlots(1, 0), before=[7, 8])],
]


def decoder_of(folder, family, blocks, **settings):
    model = tiny_model(family, num_hidden_layers=blocks, **settings).write_safetensors(folder)
    return build_decoder(open_checkpoint(str(model)))


def check(decoder, runners, tolerance, steps=STEPS):
    alone = ModelRunner(decoder, PLAN)
    for spans in steps:
        result = None
        for runner in runners:
            result = runner.step(spans, result)
        assert reference.relative_error(result, alone.step(spans)) <= tolerance


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_next", "qwen4_exp_text"])
def test_three_parts_give_the_bits_of_the_whole(tmp_path, family):
    decoder = decoder_of(tmp_path, family, 3)
    parts = (layer_part(decoder, (1, 2), index) for index in range(3))
    check(decoder, [ModelRunner(part, PLAN, whole=False) for part in parts], 0)


@pytest.fixture
def lead():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(threaded_team(*arguments, whole=False))


@pytest.mark.parametrize("split", [{"cuts": (1,)}, {"shares": (1.0, 1.0)}], ids=str)
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen4_exp_text"])
def test_each_part_may_be_a_team(tmp_path, lead, split, family):
    kinds = ["linear_attention", "full_attention"] * 2
    own = {"layer_types": kinds, "ple_layer_ids": [4]} if "qwen4" in family else {}
    decoder, team = decoder_of(tmp_path, family, 4, **own), Team((PLAN, PLAN), **split)
    check(decoder, [lead(layer_part(decoder, (2,), index), team) for index in range(2)], 1e-3)


def test_unlike_cards_route_by_what_rank_0_reads_from_the_streams(tmp_path, lead, monkeypatch):
    """Other gates stand in for other rounding."""
    decoder, blocks = decoder_of(tmp_path, "qwen4_exp_text", 3), []
    for block in decoder.blocks:
        first, second = block.connections
        blocks.append(replace(block, connections=(first, replace(second, up=first.up))))
    monkeypatch.setattr(Team, "mixes_cards", property(lambda team: team.ranks > 1))
    team = Team((PLAN, PLAN), shares=(1.0, 1.0))
    check(decoder, [lead(decoder, team, replace(decoder, blocks=tuple(blocks)))], 1e-3)


@pytest.mark.triton
def test_parts_on_gpus_that_cache_experts(tmp_path):
    from tests.gpu.backend import make_gpu_ops

    decoder = decoder_of(tmp_path, "qwen3_moe", 2)
    plan = replace(PLAN, gpu=GpuPlan(0, 0, (3,)))
    with (
        patch("engine.kernels.gpu.GpuOps", lambda _, *sizes, **__: make_gpu_ops(*sizes[:2])),
        patch.object(ModelRunner, "_warm_up"),
    ):
        parts = (layer_part(decoder, (1,), index) for index in range(2))
        check(
            decoder,
            [ModelRunner(part, plan, whole=False) for part in parts],
            5e-3,
            [[Span([9], 0, [1], 1)]],
        )

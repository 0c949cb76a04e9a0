"""A runner with only some blocks takes and gives hidden states."""

import threading
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import pytest

from engine.checkpoint import open_checkpoint
from engine.kernels import reference
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.placement.team import Team, layer_part
from engine.runtime.relay import Relay, TeamMemory
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots
from tests.tiny_models import tiny_model

PLAN = Plan(256, ThreadPlan(1), step_tokens=16)
STEPS = [
    [Span(range(9), 0, [1], 2, StateSlots(0, 1)), Span([7], 0, [0], 0, StateSlots(2, 3))],
    [Span([9], 9, [1], 1, StateSlots(1, 0))],
]


def decoder_of(folder, family, blocks):
    model = tiny_model(family, num_hidden_layers=blocks).write_safetensors(folder)
    return build_decoder(open_checkpoint(str(model)))


def check(decoder, runners, tolerance, steps=STEPS):
    alone = ModelRunner(decoder, PLAN)
    for spans in steps:
        result = None
        for runner in runners:
            result = runner.step(spans, result)
        assert reference.relative_error(result, alone.step(spans)) <= tolerance


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_next"])
def test_three_parts_give_the_bits_of_the_whole(tmp_path, family):
    decoder = decoder_of(tmp_path, family, 3)
    parts = (layer_part(decoder, (1, 2), index) for index in range(3))
    check(decoder, [ModelRunner(part, PLAN, whole=False) for part in parts], 0)


@pytest.mark.parametrize("split", [{"cuts": (1,)}, {"shares": (1.0, 1.0)}], ids=str)
def test_each_part_may_be_a_team(tmp_path, monkeypatch, split):
    decoder, team = decoder_of(tmp_path, "qwen3_moe", 4), Team((PLAN, PLAN), **split)

    def begin_step(relay, begin=Relay.begin_step):
        if relay._step == len(STEPS):
            raise StopIteration
        begin(relay)

    def follow(part, memory):
        with suppress(StopIteration):
            ModelRunner(part, team, None, 1, memory, whole=False).follow()

    monkeypatch.setattr(Relay, "begin_step", begin_step)
    runners = []
    for part in (layer_part(decoder, (2,), index) for index in range(2)):
        memory = TeamMemory.allocate(part, team)
        threading.Thread(target=follow, args=(part, memory), daemon=True).start()
        runners.append(ModelRunner(part, team, None, 0, memory, whole=False))
    check(decoder, runners, 1e-3)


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

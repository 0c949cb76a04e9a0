"""Recurrent state in steps that the GPU chains, and runs again after a time-out."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from engine.checkpoint import open_checkpoint
from engine.kernels.gpu import waits
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.runtime.recurrent_cache import RecurrentCache
from engine.runtime.requests import Request, Sampled
from engine.runtime.runner import ModelRunner
from engine.runtime.scheduler import Scheduler
from tests.gpu.backend import HAS_CUDA, make_gpu_ops
from tests.runtime.harness import GREEDY
from tests.tiny_models import tiny_model

pytestmark = [pytest.mark.triton, pytest.mark.skipif(not HAS_CUDA, reason="slow to interpret")]


def two_turns(runner, plan):
    scheduler, tokens = Scheduler(runner, plan, RecurrentCache(runner, plan, 1 << 30)), [*range(26)]
    for _ in range(2):
        scheduler.add(0, Request(tuple(tokens), GREEDY, 5))
        while scheduler.busy:
            tokens += [event.token for _, event in scheduler.step() if isinstance(event, Sampled)]
    return tokens, scheduler.statistics().totals


def test_replies_match_the_cpus_even_after_a_time_out(tmp_path):
    kinds = ["linear_attention", "full_attention"]
    model = tiny_model("qwen3_5_moe_text", talkative=True, num_hidden_layers=2, layer_types=kinds)
    decoder = build_decoder(open_checkpoint(str(model.write_gguf(tmp_path / "tiny.gguf"))))
    plan = Plan(64, ThreadPlan(1), step_tokens=32, step_sequences=2)
    with (
        patch("engine.kernels.gpu.GpuOps", lambda _, *a, **__: make_gpu_ops(*a[:2], wait="spin")),
        patch.object(ModelRunner, "_warm_up"),
    ):
        runner = ModelRunner(decoder, replace(plan, gpu=GpuPlan(0, 0, (0, 0))))
    ops, serve, dropped = runner.replies.ops, waits._serve, []
    ops.spin_seconds = 0.5

    def serve_but_once(*arguments):
        if dropped or not runner.replies._recorded:
            return serve(*arguments)
        dropped.append(arguments)
        return True

    with patch.object(waits, "_serve", serve_but_once):
        assert two_turns(runner, plan) == two_turns(ModelRunner(decoder, plan), plan)
    assert ops.time_outs

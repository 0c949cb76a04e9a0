import threading
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.kernels import reference
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.placement.team import Team
from engine.runtime.relay import Relay, TeamMemory
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from tests.gpu.backend import HAS_CUDA, make_gpu_ops
from tests.gpu.ranks import run_ranks
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.triton


@pytest.mark.parametrize(
    ("family", "blocks", "resident"),
    [("qwen3_moe", 1, 3), ("granite", 2, 0), ("deepseek_v3", 2, 3)],
)
def test_logits_match_the_cpus(tmp_path, family, blocks, resident):
    """The GPU has the last block."""
    tiny_model(family, num_hidden_layers=blocks).write_gguf(tmp_path / "tiny.gguf")
    decoder = build_decoder(open_checkpoint(str(tmp_path / "tiny.gguf")))
    gpu = GpuPlan(0, blocks - 1, (resident,) * blocks)
    with patch(
        "engine.kernels.gpu.GpuOps",
        lambda _, *sizes, **options: make_gpu_ops(*sizes[:2], **options),
    ):
        runners = [
            ModelRunner(decoder, Plan(256, ThreadPlan(1), each, step_tokens=16))
            for each in (gpu, None)
        ]
    first, second = np.random.default_rng(0).integers(0, 256, (2, 16)).tolist()

    for spans in (
        [Span(first[:9], 0, [2], 2), Span(second[:3], 0, [1], 0)],
        [Span(first[9:10], 9, [2], 1)],
        [Span(second[3:4], 3, [1], 1), Span(first[10:11], 10, [2], 1)],
    ):
        assert reference.relative_error(*(runner.step(spans) for runner in runners)) < 5e-3


def test_spinning_ranks_with_uneven_shares_match_the_cpu(tmp_path, monkeypatch):
    shapes = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 32}
    blocks = 3 if HAS_CUDA else 1
    model = tiny_model("qwen3_moe", num_hidden_layers=blocks, **shapes)
    decoder = build_decoder(open_checkpoint(str(model.write_safetensors(tmp_path / "model"))))
    decoder = replace(decoder, head=replace(decoder.head, weight=decoder.head.weight.rows(0, 251)))
    plan = Plan(256, ThreadPlan(1), step_tokens=16)
    plans = (replace(plan, gpu=GpuPlan(rank, 0, (2,) * blocks)) for rank in range(2))
    team = Team(tuple(plans), (1.0, 2.0))
    memory, own = TeamMemory.allocate(decoder, team), threading.local()
    steps = [[Span(range(9), 0, [1], 2)]]
    steps += [[Span([token], token, [1], 1)] for token in range(9, 40 if HAS_CUDA else 10)]
    alone = ModelRunner(decoder, plan)
    expected = np.concatenate([alone.step(spans).copy() for spans in steps])

    def begin_step(relay, begin=Relay.begin_step):
        next(own.steps)
        begin(relay)

    def work(ops, rank):
        own.ops, own.steps = ops, iter(steps)
        runner = ModelRunner(decoder, team, None, rank, memory)
        if rank == 0:
            return np.concatenate([runner.step(spans).copy() for spans in steps]), ops.time_outs
        with suppress(StopIteration):
            return runner.follow()

    monkeypatch.setattr("engine.kernels.gpu.GpuOps", lambda *_, **__: own.ops)
    monkeypatch.setattr(ModelRunner, "_warm_up", lambda *_: None)
    monkeypatch.setattr(Relay, "begin_step", begin_step)
    (logits, time_outs), _ = run_ranks(2, work, 16, decoder.hidden_size, wait="spin")

    # Rounding may tip a near-tie in routing.
    errors = [reference.relative_error(*rows) for rows in zip(logits, expected, strict=True)]
    assert np.quantile(errors, 0.9) < 5e-3
    assert time_outs == 0

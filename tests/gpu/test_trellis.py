"""EXL3 in the expert cache, and within the working memory that the planner counts."""

from unittest.mock import patch

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.kernels.ops import ExpertShare, ExpertWeights, Routing
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.placement.working_memory import working_memory
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from tests.formats import exl3
from tests.gpu.backend import make_gpu_ops
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.triton


def test_an_expert_is_split_between_bands(tmp_path):
    hidden, inner, rng = 128, 224, np.random.default_rng(0)
    ops = make_gpu_ops(CpuOps(1, step_tokens=8), 8, transient=1 << 20, wait="spin")
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    stored, weights = zip(
        *(exl3.random_matrix(tmp_path, s, 2, "mcg", rng) for s in shapes), strict=True
    )
    experts = ExpertWeights(*((each,) for each in stored))
    bank = ops.expert_bank(experts, 1, ExpertShare(range(0), range(1), 0, 1))
    ops.stream.drain()
    bank.shares.fill_(0.82)  # of its 21 parts: the down's 7, and 5 each of the others'
    x, y = ops.host_array((2, 1, hidden), "float32")
    x[:], ones = rng.standard_normal(hidden), ops.allocate((1, hidden), "float32").fill_(1)

    def step():
        out, normed = ops.buffer("out", 1, hidden), ops.operand("x", 1, hidden)
        ops.upload(x, out)
        ops.rms_norm(out, ones[0], 0.0, normed)
        ops.mix_experts(normed, bank, Routing(ops.allocate((1, 1), "int32"), ones[:, :1]), 1.0, out)
        ops.download(out, y)

    replay = ops.record(step)

    gated = reference.gated(reference.rms_norm(x, 1, 0.0), *weights[:2], False)
    assert reference.relative_error(y - x, gated @ weights[2].T) < 3e-3
    counts = ops.expert_counts()
    assert counts.computed * 17 == counts.fetched * 6  # the CPU took the whole second band
    y[:] = np.nan
    replay()  # a graph that forks for the down matrix
    assert reference.relative_error(y - x, gated @ weights[2].T) < 3e-3


def test_a_model_matches_the_cpu_within_the_planned_memory(tmp_path):
    model = tiny_model("qwen3", num_hidden_layers=1, vocab_size=128)
    exl3.convert(model.write_safetensors(tmp_path), 3, "mcg")
    decoder = build_decoder(open_checkpoint(str(tmp_path)))
    plans = [Plan(64, ThreadPlan(1), each, step_tokens=16) for each in (GpuPlan(0, 0, (0,)), None)]
    transient = working_memory(decoder, decoder.blocks, plans[0]).transient

    def gpu_ops(_, cpu, step_tokens, *rest, **options):
        return make_gpu_ops(cpu, step_tokens, **options | {"transient": transient})

    with patch("engine.kernels.gpu.GpuOps", gpu_ops), patch.object(ModelRunner, "_warm_up"):
        runners = [ModelRunner(decoder, plan) for plan in plans]

    spans = [Span(range(16), 0, [0], 1)]
    assert reference.relative_error(*(runner.step(spans) for runner in runners)) < 5e-3

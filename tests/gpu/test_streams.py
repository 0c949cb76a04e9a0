"""Models whose residual has several streams, on the GPU against the CPU."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.kernels import reference
from engine.kernels.ops import Draw
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots
from tests.gpu.backend import HAS_CUDA, make_gpu_ops
from tests.tiny_models import tiny_model
from tests.tiny_streams import GLM, QWEN

pytestmark = pytest.mark.triton

GREEDY = [Draw(np.inf, 0, 0, 1, 0)]
ONE_BLOCK = {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "ple_layer_ids": [1]}


@pytest.mark.parametrize("family", [QWEN, GLM] if HAS_CUDA else [QWEN])
def test_a_prompt_and_a_reply_that_the_gpu_draws(tmp_path, family):
    model = tiny_model(family, talkative=True, **{} if HAS_CUDA else ONE_BLOCK)
    decoder = build_decoder(open_checkpoint(str(model.write_gguf(tmp_path / "m.gguf", "F16"))))
    plan = Plan(64, ThreadPlan(1), step_tokens=16, step_sequences=1)
    resident = tuple((3 if HAS_CUDA else 8) if block.experts else 0 for block in decoder.blocks)
    with (
        patch("engine.kernels.gpu.GpuOps", lambda _, *a, **__: make_gpu_ops(*a[:2], wait="host")),
        patch.object(ModelRunner, "_warm_up"),
    ):
        gpu = ModelRunner(decoder, replace(plan, gpu=GpuPlan(0, 0, resident)))
    cpu, tokens = ModelRunner(decoder, plan), [*range(10)]
    prompt = [Span(tokens[:9], 0, [0], 2)]
    assert reference.relative_error(gpu.step(prompt), cpu.step(prompt)) < 0.01

    for at in 9, 10:
        spans = [Span(tokens[at:], at, [0], 1, StateSlots.in_turn(at), before=tokens[:at])]
        gpu.replies.start(spans, GREEDY) if at == 9 else gpu.replies.go_on(GREEDY)
        tokens += gpu.replies.finish()
        assert tokens[-1] == cpu.step(spans).argmax()
    states = (runner.read_state(1).view(np.float32) for runner in (gpu, cpu))
    # The n-grams' state comes first, and lies alike on both.
    size = decoder.blocks[0].ngrams.state_bytes // 4 if decoder.blocks[0].ngrams else 0
    assert not size or reference.relative_error(*(each[:size] for each in states)) < 0.01

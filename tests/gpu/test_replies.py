"""A whole model on the GPU: embeddings decoded there, and steps that follow one another."""

from unittest.mock import patch

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.formats import FORMATS
from engine.kernels import reference
from engine.kernels.cpu import CpuOps
from engine.kernels.gpu import waits
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.runtime.requests import Request, Sampled, Sampling
from engine.runtime.runner import ModelRunner
from engine.runtime.scheduler import Scheduler
from tests.gpu.backend import HAS_CUDA, make_gpu_ops
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("name", ["BF16", "Q8_0", "Q2_K", "Q4_K", "Q6_K", "IQ3_S"])
def test_embeddings_are_decoded_as_on_the_host(tmp_path, name):
    ops, shape = make_gpu_ops(CpuOps(1), 16), (9, 1536)
    stored, values = reference.random_tensor(
        tmp_path, FORMATS[name], shape, np.random.default_rng(0)
    )
    packed, out = ops.host_array((stored.nbytes,), "uint8"), ops.host_array(shape, "float32")
    packed[:], decode = ops.kit.cpu.files.bytes(stored), ops.row_decoder(stored, 12.0)

    def step():
        decode(packed, ops.buffer("hidden", *shape))
        ops.download(ops.buffer("hidden", *shape), out)

    ops.run(step)
    assert reference.relative_error(out, 12 * values.reshape(shape)) < 1e-6


def replies(runner, plan, prompts, tokens, **options):
    scheduler, found = Scheduler(runner, plan), [[] for _ in prompts]
    for key, prompt in enumerate(prompts):
        sampling = Sampling(top_k=20, top_p=0.9, seed=key)
        scheduler.add(key, Request(tuple(prompt), sampling, tokens, **options))
    while scheduler.busy:
        for key, event in scheduler.step():
            found[key] += [event.token] if isinstance(event, Sampled) else []
    return found


@pytest.mark.parametrize("wait", ["spin", "host"] if HAS_CUDA else ["spin"])
def test_replies_are_those_that_the_host_samples_even_after_a_time_out(tmp_path, wait):
    model = tiny_model("qwen3_moe", num_hidden_layers=1).write_gguf(tmp_path / "tiny.gguf")
    plan = Plan(512, ThreadPlan(1), GpuPlan(0, 0, (0,)), step_tokens=16)
    with (
        patch("engine.kernels.gpu.GpuOps", lambda _, *a, **__: make_gpu_ops(*a[:2], wait=wait)),
        patch.object(ModelRunner, "_warm_up"),
    ):
        runner = ModelRunner(build_decoder(open_checkpoint(str(model))), plan)
    ops, serve, calls = runner.replies.ops, waits._serve, []
    ops.spin_seconds = 0.5 if HAS_CUDA else 0.3
    prompts, tokens = [[5, 6], [7]] if HAS_CUDA else [[5]], 70 if HAS_CUDA else 4
    expected = replies(runner, plan, prompts, tokens, logprobs=0)

    def serve_but_once(*arguments):
        calls.append(arguments)
        return (wait == "spin" and len(calls) == 3) or serve(*arguments)

    before = ops.time_outs
    with patch.object(waits, "_serve", serve_but_once), patch.object(runner, "step") as step:
        step.side_effect = lambda spans: ModelRunner.step(runner, spans)
        assert replies(runner, plan, prompts, tokens, reuse_prefix=False) == expected
    assert step.call_count == 1
    assert ops.time_outs > before or wait == "host"

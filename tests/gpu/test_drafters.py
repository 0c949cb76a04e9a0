"""Drafters beside an expert cache, with their drafts checked by tokens that the GPU draws."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from engine.placement.plan import GpuPlan
from engine.runtime.requests import Request, Sampling
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from tests.gpu.backend import make_gpu_ops
from tests.runtime.speculation.test_drafters import TOKENS, describe
from tests.runtime.speculation.test_tiny_models import PLAN, replies, scheduler_for
from tests.tiny_heads import tiny_head
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.triton
SMALL = {"first_k_dense_replace": 0, "n_routed_experts": 4, "num_experts_per_tok": 2}


def gpu_runner(decoder, plan):
    with (
        patch("engine.kernels.gpu.GpuOps", lambda _, *a, **__: make_gpu_ops(*a[:2])),
        patch.object(ModelRunner, "_warm_up"),
    ):
        return ModelRunner(decoder, plan)


@pytest.mark.parametrize("drafter", ["head", "model"])
def test_replies_and_drafts_are_the_cpus(tmp_path, drafter):
    path = tiny_head("glm4_moe", layers=1, **SMALL).write_gguf(tmp_path / "tiny.gguf")
    draft = tiny_model("llama", num_hidden_layers=1).write_gguf(tmp_path / "draft.gguf")
    decoder = describe(path, draft_model=str(draft) if drafter == "model" else None)
    plan = replace(PLAN, context=64, step_tokens=32, draft_tokens=1)
    on_gpu = replace(plan, gpu=GpuPlan(0, 0, (1,) * len(decoder.blocks)))
    runners = ModelRunner(decoder, plan), gpu_runner(decoder, on_gpu)
    found = []
    for runner in runners:
        guesses, step = [], runner.drafter.step

        def noting(spans, hidden, guesses=guesses, step=step):
            result = step(spans, hidden)
            guesses += result.logits.argmax(axis=1).tolist()
            return result

        runner.drafter.step, scheduler = noting, scheduler_for(runner, plan)
        found.append((replies(scheduler, Request(tuple(TOKENS[:10]), Sampling(0), 4)), guesses))
    assert found[0] == found[1]
    assert guesses


def test_the_last_layer_fetches_nothing_for_the_head(tmp_path):
    decoder = describe(tiny_head("glm4_moe", layers=1, **SMALL).write_gguf(tmp_path / "tiny.gguf"))
    gpu = GpuPlan(0, 0, (3, 3), pinned_bytes=1 << 30)
    runner = gpu_runner(decoder, replace(PLAN, context=64, step_tokens=32, gpu=gpu))
    runner.step([Span(TOKENS[:4], 0, [0], 1)])
    # What was fetched early for a layer is counted when that layer runs.
    runner.drafter.step([Span(TOKENS[1:2], 0, [0], 1)], runner.drafter.model_hidden()[:1])
    counts = runner.expert_counts()
    assert counts.uses > 0
    assert counts.foreseen == 0

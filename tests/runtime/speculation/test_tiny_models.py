"""Drafts through real layers."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.models import build_decoder
from engine.native import native
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.prefix_cache import PrefixCache
from engine.runtime.recurrent_cache import RecurrentCache
from engine.runtime.requests import Request, Sampled, Sampling
from engine.runtime.runner import ModelRunner
from engine.runtime.scheduler import Scheduler
from engine.runtime.step import Span
from tests.tiny_models import tiny_model

PLAN = Plan(256, ThreadPlan(1), step_tokens=64, step_sequences=4, draft_tokens=7)


def scheduler_for(runner, plan):
    """All steps take the same time by its clock, so it drafts wherever there is a chance."""
    ram = 8 << 20
    if runner.state_bytes:
        cache = RecurrentCache(runner, plan, ram)
    else:
        cache = PrefixCache(runner, plan.kv_pages, ram)
    return Scheduler(runner, plan, cache, itertools.count().__next__, runner.drafter)


def replies(scheduler, *requests):
    found = [[] for _ in requests]
    for key, request in enumerate(requests):
        scheduler.add(key, request)
    while scheduler.busy:
        for key, event in scheduler.step():
            found[key] += [event.token] if isinstance(event, Sampled) else []
    return found


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_next", "qwen4_exp_text"])
def test_greedy_text_is_unchanged(tmp_path, family):
    path = tiny_model(family).write_gguf(tmp_path / "tiny.gguf")
    decoder = build_decoder(open_checkpoint(str(path)))
    runner = ModelRunner(decoder, PLAN)
    # The text then repeats itself, but not for long.
    two_tokens = Sampling(0, frequency_penalty=0.3, logit_bias=((7, 90.0), (8, 90.0)))
    requests = [Request(tuple(text), two_tokens, 90) for text in (b"to be or not", b"one two")]
    expected = replies(scheduler_for(runner, replace(PLAN, draft_tokens=0)), *requests)
    scheduler = scheduler_for(runner, PLAN)
    assert replies(scheduler, *requests) == expected
    totals = scheduler.statistics().totals
    assert 5 < totals.accepted_tokens < totals.drafted_tokens


@pytest.mark.parametrize("name", [name for name in native.instruction_sets() if name != "plain"])
def test_on_the_cpu_a_draft_changes_no_bit_of_the_logits(tmp_path, monkeypatch, name):
    monkeypatch.setenv("WINDLASS_ISA", name)
    # The down products have rows too long for one pass, and the draft has 32 query rows.
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32}
    tiny = tiny_model(
        "mixtral", num_local_experts=2, intermediate_size=5120, num_hidden_layers=1, **heads
    )
    model = tiny.write_gguf(tmp_path / "tiny.gguf", "Q8_0")
    runner, pages = ModelRunner(build_decoder(open_checkpoint(str(model))), PLAN), [0]
    runner.step([Span(range(20), 0, pages, 0)])
    alone = [runner.step([Span([token], token, pages, 1)])[0].copy() for token in range(20, 28)]
    np.testing.assert_array_equal(runner.step([Span(range(20, 28), 20, pages, 8)]), alone)

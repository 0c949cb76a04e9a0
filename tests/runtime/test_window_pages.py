"""Sliding layers with few pages of their own give the same bits as with all pages."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.models import build_decoder
from engine.placement.plan import Plan, ThreadPlan
from engine.placement.windows import window_pages
from engine.runtime.prefix_cache import PrefixCache
from engine.runtime.requests import Request, Sampled
from engine.runtime.runner import ModelRunner
from engine.runtime.scheduler import Scheduler
from tests.runtime.harness import GREEDY
from tests.tiny_models import tiny_model

PLAN = Plan(1024, ThreadPlan(1), step_tokens=100, step_sequences=2)


def conversations(rng):
    """Pairs of prompts: new ones, and earlier ones cut short anywhere and carried on."""
    earlier = [[]]
    for _ in range(10):
        starts = (earlier[rng.integers(len(earlier))] for _ in range(2))
        kept = (each[: rng.integers(len(each) // 2, len(each) + 1)][:500] for each in starts)
        pair = [each + rng.integers(256, size=rng.integers(1, 300)).tolist() for each in kept]
        earlier += pair
        yield pair


@pytest.mark.parametrize("window", [20, 130])
def test_edits_batches_and_spills(tmp_path, monkeypatch, window):
    monkeypatch.setattr("engine.runtime.prefix_cache.SLACK_BYTES", 0)
    path = tiny_model("gpt_oss", sliding_window=window).write_gguf(tmp_path / "tiny.gguf")
    decoder = build_decoder(open_checkpoint(str(path)))

    def run(plan):
        runner, results = ModelRunner(decoder, plan), []
        runner.lends_pages = True  # so that the extent falls and pages move
        cache = PrefixCache(runner, plan.kv_pages, 30 * runner.page_bytes)
        scheduler = Scheduler(runner, plan, cache, clock=count(0, 1e-3).__next__)
        for pair in conversations(np.random.default_rng(0)):
            for key, prompt in enumerate(pair):
                scheduler.add(key, Request(tuple(prompt), GREEDY, 3, logprobs=1))
            while scheduler.busy:
                events = (event for _, event in scheduler.step())
                results += (e.logprob for e in events if isinstance(e, Sampled))
                cache.lower_extent()
        return results, scheduler.statistics().totals

    parking = replace(PLAN, parks_windows=True)
    assert window_pages(decoder.blocks, parking) < PLAN.kv_pages
    assert run(parking) == run(PLAN)

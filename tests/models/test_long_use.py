"""Earlier requests leave no trace in later ones, however the CPU's threads are grouped."""

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.layers.deferral import defer_experts
from engine.models import build_decoder
from engine.placement.plan import Plan, ThreadPlan
from engine.runtime.requests import Finished, Request, Sampling
from engine.runtime.runner import ModelRunner
from engine.runtime.scheduler import Scheduler
from engine.runtime.step import Span
from tests.tiny_models import VOCABULARY_SIZE, tiny_model

PAGES = [3, 0, 5]
PROBE = [
    Span(range(90), 0, PAGES, 8),
    Span(range(90, 150), 90, PAGES, 8),
    Span(range(150, 153), 150, PAGES, 3),
    Span([153], 153, PAGES, 1),
]


def start(decoder, threads):
    plan = Plan(512, threads, step_tokens=96)
    return ModelRunner(decoder, plan), plan


def probe(runner):
    return np.vstack([runner.step([span]).copy() for span in PROBE])


def serve_mixed_requests(scheduler, count):
    """Up to four at a time, some with a common prefix, and more than the pages hold at once."""
    rng, reasons = np.random.default_rng(0), []
    common = rng.integers(VOCABULARY_SIZE, size=130).tolist()
    for key in range(count):
        own = rng.integers(VOCABULARY_SIZE, size=rng.choice([1, 5, 12, 40, 70, 300])).tolist()
        prompt = (*common[: rng.choice([0, 70, 130])], *own)
        scheduler.add(key, Request(prompt, Sampling(seed=key), max_tokens=int(rng.integers(1, 5))))
        while key % 4 == 3 and scheduler.busy:
            reasons += [each.reason for _, each in scheduler.step() if isinstance(each, Finished)]
    assert reasons == ["max_tokens"] * count


@pytest.mark.parametrize(("pools", "deferred"), [(1, 0), (2, 2), (3, 0), (4, 2)])
def test_logits_equal_a_cold_starts_after_100_requests(tmp_path, pools, deferred):
    model = tiny_model("deepseek_v3", num_hidden_layers=4, moe_intermediate_size=128)
    path = model.write_gguf(tmp_path / "m.gguf", "Q8_0")
    decoder = defer_experts(build_decoder(open_checkpoint(str(path))), deferred)
    cold = probe(start(decoder, ThreadPlan(1))[0])
    runner, plan = start(decoder, ThreadPlan(max(pools, 2), pools=pools))

    serve_mixed_requests(Scheduler(runner, plan), 100)

    np.testing.assert_allclose(probe(runner), cold, rtol=0, atol=1e-4 * cold.std())

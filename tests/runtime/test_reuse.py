"""Real models, whose logits after any reuse of KV must be those of a cold start."""

import os
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from engine import Engine, EngineError, Settings
from engine.checkpoint import open_checkpoint
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.placement.team import Team
from engine.runtime.cache_limits import CacheLimits
from engine.runtime.cache_setup import prepare_cache
from engine.runtime.fingerprint import fingerprint
from engine.runtime.requests import Request, Sampled
from engine.runtime.runner import ModelRunner
from engine.runtime.scheduler import Scheduler
from engine.runtime.step import Span
from tests.end_to_end.programs import ON_CPU_OR_GPU
from tests.runtime.harness import GREEDY
from tests.tiny_models import VOCABULARY_SIZE, tiny_model

PLAN = Plan(384, ThreadPlan(1), step_tokens=50)
A, B = (tuple(np.random.default_rng(seed).integers(40, 200, 300).tolist()) for seed in range(2))


def decoder_of(path):
    return build_decoder(open_checkpoint(str(path)))


def cold(decoder, tokens):
    runner = ModelRunner(decoder, replace(PLAN, step_tokens=384))
    logits = runner.step([Span(tokens, 0, range(6), 1)])[0]
    return logits - np.logaddexp.reduce(logits)


def as_row(logprob):
    return [logprob.alternatives[token] for token in range(VOCABULARY_SIZE)]


def check(engine, path, prompt, rounding):
    """Return how many of its tokens were cached."""
    stream = engine.generate(prompt, max_tokens=1, logprobs=VOCABULARY_SIZE)
    stream.read()
    assert as_row(stream.logprobs[0]) == pytest.approx(cold(decoder_of(path), prompt), abs=rounding)
    return stream.usage.cached_tokens


class Rig:
    def __init__(self, decoder):
        self.decoder, runner = decoder, ModelRunner(decoder, PLAN)
        cache = prepare_cache(decoder, Team((PLAN,)), CacheLimits(ram_gib=1))(runner)
        self.scheduler = Scheduler(runner, PLAN, cache)

    def check(self, prompt):
        """Return how many of its tokens were cached."""
        self.scheduler.add(0, Request(prompt, GREEDY, 3, logprobs=VOCABULARY_SIZE))
        events = []
        while self.scheduler.busy:
            events += [event for _, event in self.scheduler.step()]
        for sampled in (event for event in events if isinstance(event, Sampled)):
            assert as_row(sampled.logprob) == pytest.approx(cold(self.decoder, prompt), abs=5e-3)
            prompt += (sampled.token,)
        return events[0].cached


@pytest.fixture(params=["granitemoe", "deepseek_v3"])
def rig(request, tmp_path):
    return Rig(decoder_of(tiny_model(request.param).write_safetensors(tmp_path)))


def test_a_prompt_repeated_edited_shortened_and_spilled(rig):
    edited = (*A[:150], 7, *A[151:])
    prompts = A, A, edited, A[:100], B, A, edited
    assert [rig.check(prompt) for prompt in prompts] == [0, 299, 150, 99, 0, 299, 299]


def test_the_same_with_recurrent_state(tmp_path):
    rig = Rig(decoder_of(tiny_model("qwen3_next").write_safetensors(tmp_path)))
    edited = (*A[:150], 7, *A[151:])
    prompts = A, A, edited, A[:100], B, A, edited
    assert [rig.check(prompt) for prompt in prompts] == [0, 292, 0, 0, 0, 292, 292]


@pytest.mark.parametrize(("turns", "kept"), [(0, 0), (3, 100), (12, 299)])
def test_a_request_cancelled_in_the_queue_in_prefill_or_in_decode(rig, turns, kept):
    rig.scheduler.add(1, Request(A, GREEDY, 4000))
    for _ in range(turns):
        rig.scheduler.step()
    rig.scheduler.cancel(1)
    assert not rig.scheduler.busy
    assert rig.check(A) == kept


@pytest.mark.parametrize("split", ["tensor", "layer"])
@pytest.mark.parametrize("devices", ON_CPU_OR_GPU)
def test_a_team_restores_from_ram_and_after_a_kill_or_an_exit_from_disk(tmp_path, devices, split):
    path = tiny_model().write_gguf(tmp_path / "m.gguf")
    settings = Settings(devices, 2, context=384, split=split, cache_dir=str(tmp_path / "cache"))
    rounding = 5e-3 if devices.startswith("cpu") else 0.1

    with Engine(path, replace(settings, cache_ram_gib=1)) as engine:
        assert [check(engine, path, prompt, rounding) for prompt in (A, B, A)] == [0, 0, 299]
        while len(list(tmp_path.rglob("*.kv"))) < 10 or not engine.statistics().ram_cache_bytes:
            time.sleep(0.01)
        psutil.Process(engine.pids[1]).kill()
        while engine.failure is None:
            time.sleep(0.01)
        assert [check(engine, path, prompt, rounding) for prompt in (B, A[::-1])] == [299, 0]
    with Engine(path, settings) as engine:
        assert check(engine, path, A[::-1], rounding) == 299


@pytest.mark.parametrize("devices", ON_CPU_OR_GPU)
def test_a_team_restores_recurrent_state_from_ram_and_from_disk(tmp_path, devices):
    path = tiny_model("qwen3_5_moe_text").write_gguf(tmp_path / "m.gguf", "F16")
    settings = Settings(devices, 2, context=384, split="tensor", cache_dir=str(tmp_path / "cache"))
    rounding = 5e-3 if devices.startswith("cpu") else 0.1
    for prompts, cached in ((A, B, A), [0, 0, 292]), ((B,), [292]):
        with Engine(path, settings) as engine:
            assert [check(engine, path, prompt, rounding) for prompt in prompts] == cached


def test_an_unusable_cache_folder_is_refused(tmp_path):
    path = tiny_model().write_gguf(tmp_path / "m.gguf")
    with pytest.raises(EngineError, match=r"Cannot use .*m\.gguf as the cache"):
        Engine(path, Settings("cpu", 1, cache_dir=str(path)))


def test_the_fingerprint_follows_all_that_changes_kv_and_nothing_else(tmp_path):
    def digest(path, team=None, **options):
        decoder = decoder_of(path)
        return fingerprint(replace(decoder, **options), team or Team((PLAN,)))

    def on_gpu(first_block, experts):
        return Team((replace(PLAN, gpu=GpuPlan(0, first_block, (experts,) * 2)),))

    path, other = (tiny_model(seed=n).write_gguf(tmp_path / f"{n}.gguf") for n in range(2))
    os.utime(other, ns=(0, path.stat().st_mtime_ns))
    first = digest(path)
    different = [
        first,
        digest(other),
        digest(tiny_model().write_gguf(tmp_path / "q.gguf", "Q8_0")),
        digest(path, embedding_scale=0.7),
        digest(path, Team((PLAN,) * 2, shares=(1, 1))),
        digest(path, Team((PLAN,) * 2, shares=(1, 0.01))),
        digest(path, Team((PLAN,) * 2, cuts=(1,))),
        digest(path, on_gpu(0, 1)),
        digest(path, on_gpu(1, 1)),
    ]
    assert len(set(different)) == len(different)
    assert digest(path, on_gpu(0, 2)) in different
    assert digest(path, Team((PLAN,) * 2, shares=(1, 1.01))) in different
    assert digest(path, Team((replace(PLAN, context=999, threads=ThreadPlan(3)),))) == first
    path = path.rename(tmp_path / "moved.gguf")
    assert digest(path) == first
    os.utime(path, ns=(0, 0))
    assert digest(path) != first

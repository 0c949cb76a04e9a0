"""Random combinations of a family, a division, a drafter, caches and traffic.

Every token's log-probabilities must be those of one rank that reads the whole text in one step.
WINDLASS_TEST_SEEDS=300 runs that many, of all families.
"""

import itertools
import os
import random
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from engine import EngineError, Settings
from engine.api.drafting import with_drafter
from engine.api.opening import describe_layers, open_files
from engine.hosts.pipeline import PipelinedScheduler
from engine.hosts.ring import RingRunner
from engine.placement.plan import Plan, ThreadPlan
from engine.placement.planner import place
from engine.placement.sizes import GIB
from engine.placement.team import layer_part
from engine.runtime import prefix_cache
from engine.runtime.cache_limits import CacheLimits
from engine.runtime.cache_setup import prepare_cache
from engine.runtime.requests import Finished, Request, Sampled, Sampling
from engine.runtime.runner import ModelRunner
from engine.runtime.scheduler import Scheduler
from engine.runtime.step import Span
from tests import tiny_heads
from tests.hosts.test_pipeline import LazyNetwork
from tests.placement.described import machine
from tests.runtime.test_reuse import as_row
from tests.threaded_team import threaded_team
from tests.tiny_models import FAMILIES, VOCABULARY_SIZE, tiny_model

CONTEXT = 256
SEEDS = range(int(os.environ.get("WINDLASS_TEST_SEEDS", "0")))
CASES = [*zip(itertools.cycle(FAMILIES + tiny_heads.FAMILIES), SEEDS)] or [
    ("qwen4_exp_text", 208),
    ("glm5_next_text", 207),
    ("deepseek_v4", 209),
    ("gemma4_text", 141),
    ("glm_moe_dsa", 124),
    ("granitemoe", 102),
]
# The text then repeats itself, but not for long, so some guesses are right and others wrong.
TWO_TOKENS = Sampling(0, frequency_penalty=0.3, logit_bias=((7, 90.0), (8, 90.0)))
# As in the published DeepSeek V4, a group and a window are longer than a page.
LONG_GROUPS = {
    "compress_rates": {"heavily_compressed_attention": 128},
    "compress_ratios": [0, 4, 128, 4],
    "sliding_window": 70,
}
REFUSALS = "at which one can begin|only 16-bit KV"


def draw_model(rng, family, folder):
    if family in tiny_heads.FAMILIES and rng.random() < 0.6:
        tiny = tiny_heads.tiny_head(family, 3).model
    else:
        tiny = tiny_model(family, **LONG_GROUPS if family == tiny_heads.V4 else {})
    return str(tiny.write_safetensors(folder / family))


def draw_settings(rng, folder):
    ranks, drafter = (
        rng.choice([1, 1, 1, 2, 2, 2, 3]),
        rng.choice([None] * 5 + ["llama", "gemma4_text"]),
    )
    settings = Settings(
        ",".join(["cpu"] * ranks),
        ranks,
        context=CONTEXT,
        kv_tokens=rng.choice([None, None, 320, 640]),
        split=rng.choice(["tensor", "layer"]),
        step_tokens=rng.choice([16, 37, 256]),
        max_running=rng.choice([1, 3, 5, 5]),
        cache_mode=rng.choice([None, None, "8,8", "6,4"]),
        draft_tokens=rng.choice([2, 7] if drafter else [0, 2, 7, 7]),
        draft_model=drafter and str(tiny_model(drafter).write_safetensors(folder / "draft")),
    )
    if rng.random() < 0.25:
        return replace(settings, machines="127.0.0.1,127.0.0.1", draft_model=None)
    return settings


def draw_engine(rng, decoder, settings, folder):
    """Return what starts it, again and again on the same cache folder."""
    cuts = tuple(sorted(rng.sample(decoder.entry_blocks[1:], 1 + (len(decoder.entry_blocks) > 2))))
    cuts = cuts[: rng.choice([1, 2])] if settings.machines else ()
    parts = [layer_part(decoder, cuts, index) for index in range(len(cuts) + 1)]
    own = {"paged_share": rng.choice([None, None, 0.3]), "parks_windows": rng.random() < 0.5}
    teams = [place(part, settings.placement_request(), machine()).team for part in parts]
    teams = [
        replace(team, plans=tuple(replace(p, threads=ThreadPlan(1), **own) for p in team.plans))
        for team in teams
    ]
    ram, saves, lends = rng.choice([0, 1 << 18, 1 << 24]), rng.random() < 0.5, rng.random() < 0.3
    limits, plan = CacheLimits(ram / GIB, folder / "cache" if saves else None), teams[-1].plans[0]

    def start(stack):
        pairs = zip(parts, teams, strict=True)
        *others, last = (stack.enter_context(threaded_team(*p, whole=not cuts)) for p in pairs)
        runner = RingRunner(LazyNetwork(others), last) if cuts else last
        runner.lends_pages = lends
        with patch.object(prefix_cache, "SLACK_BYTES", 0):
            cache = prepare_cache(parts[-1], teams[-1], limits)(runner)
        stack.callback(cache.save_all)
        # All steps take the same time, so it drafts wherever there is a chance.
        clock = itertools.count(step=0.01).__next__
        if cuts:
            return PipelinedScheduler(runner, plan, cache, len(parts), clock)
        return Scheduler(runner, plan, cache, clock, runner.drafter)

    return start


def draw_request(rng, texts):
    """A new text, or an earlier one that is repeated, continued, cut short or edited."""
    earlier, new = rng.choice(texts), [rng.randrange(256) for _ in range(rng.choice([1, 55, 120]))]
    cut = rng.randint(1, len(earlier) or 1)
    edited = earlier[:cut] + new[:3] + earlier[cut:]
    prompt = rng.choice([new, earlier, earlier + new, earlier[:cut], edited])[: CONTEXT - 10] or new
    sampling = rng.choice([TWO_TOKENS, Sampling(seed=rng.randrange(99))])
    return Request(tuple(prompt), sampling, rng.choice([1, 20, 80]), logprobs=VOCABULARY_SIZE)


def serve(rng, scheduler, texts):
    """Return the requests, and the events of each that were reported before any cancellation."""
    requests, events = [], defaultdict(list)

    def turn():
        for key, event in scheduler.step():
            events[key].append(event)
            if isinstance(event, Finished):
                assert event.reason in ("max_tokens", "context"), event
                texts.append([*requests[key].prompt, *(each.token for each in sampled(key))])

    def sampled(key):
        return [event for event in events[key] if isinstance(event, Sampled)]

    cancelled = set()
    for key in range(6):
        requests.append(draw_request(rng, texts))
        texts.append(list(requests[key].prompt))
        scheduler.add(key, requests[key])
        for _ in range(rng.choice([0, 0, 0, 6, 60])):
            if scheduler.busy:
                turn()
        if rng.random() < 0.2:
            cancelled.add(victim := rng.randint(0, key))
            scheduler.cancel(victim)
    while scheduler.busy:
        turn()
    assert all(isinstance(events[key][-1], Finished) for key in set(range(6)) - cancelled)
    assert scheduler.cache.leased_pages == 0
    return [(request.prompt, sampled(key)) for key, request in enumerate(requests)]


def errors_of(plain, prompt, reply):
    """For each of its tokens, as a share of the logits' spread."""
    tokens = [*prompt, *(each.token for each in reply[:-1])]
    logits = plain.step([Span(tokens, 0, range(plain.kv_extent), len(reply))])
    wanted = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return np.std([as_row(each.logprob) for each in reply] - wanted, axis=1) / wanted.std()


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_a_combination_gives_the_plain_logits_or_is_refused_at_the_start(tmp_path, family, seed):
    rng = random.Random(seed)
    path, settings = draw_model(rng, family, tmp_path), draw_settings(rng, tmp_path)
    try:
        checkpoint = open_files(path, settings, None)
        layers = describe_layers(checkpoint, settings)
        decoder = with_drafter(layers, checkpoint, settings, None)
        start = draw_engine(rng, decoder, settings, tmp_path)
    except EngineError as error:
        with pytest.raises(EngineError, match=REFUSALS):
            raise error
        return
    plain = ModelRunner(layers, Plan(CONTEXT, ThreadPlan(1), step_outputs=CONTEXT))
    texts, replies = [[]], []
    for _ in range(2):  # the second finds only what the disk has kept
        with ExitStack() as stack:
            replies += serve(rng, start(stack), texts)
    errors = [errors_of(plain, prompt, reply) for prompt, reply in replies if reply]
    # Rounding may tip a near-tie in routing or selection, so a few tokens may stand apart.
    # It also tips levels of quantised KV, where latent attention has two ways to one result.
    assert max(map(np.median, errors)) < (0.02 if settings.cache_mode else 0.01), errors

"""Replies with drafts are those without, on a fake model that mostly counts round and round."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import EngineError
from engine.runtime.requests import Finished, Request, Sampled, Sampling
from engine.runtime.sampler import Sampler, score
from tests.runtime import fake_runner, harness, test_recurrent_cache
from tests.runtime.fake_runner import VOCABULARY, logits_after
from tests.runtime.harness import GREEDY, Harness, alone, text

ROUND = tuple(range(VOCABULARY))
STRIDES = np.roll(np.float32([4, *np.linspace(1, -0.5, VOCABULARY - 1)]), 1)


def counting(tokens):
    """It still depends on every token, so a wrong one in the pages shows."""
    logits = logits_after(tokens)
    logits[(tokens[-1] + 1) % VOCABULARY] += 3.9
    return logits


def striding(tokens):
    """Each token lies a random stride from the last, most often of 1."""
    return np.roll(STRIDES, tokens[-1])


@pytest.fixture(autouse=True, scope="module")
def counting_model():
    with pytest.MonkeyPatch.context() as patch:
        for module in (fake_runner, harness):
            patch.setattr(module, "logits_after", counting)
        yield


def drafting(recurrent=False, samples=False, **limits):
    if recurrent:
        return test_recurrent_cache.harness(samples=samples, draft_tokens=7, **limits)
    return Harness(runner={"samples": samples}, draft_tokens=7, **limits)


SAMPLINGS = st.sampled_from(
    [
        GREEDY,
        Sampling(temperature=0.6, seed=1),
        Sampling(top_k=3, top_p=0.9, seed=2),
        Sampling(temperature=0.3, frequency_penalty=0.2, repetition_penalty=1.1, seed=3),
        Sampling(temperature=0, logit_bias=((5, -9.0),)),
    ]
)
REQUESTS = st.builds(
    Request,
    st.builds(
        lambda seed, length: text(seed, length) + ROUND, st.integers(0, 2), st.integers(1, 70)
    ),
    SAMPLINGS,
    st.none() | st.integers(1, 90),
    st.sampled_from([frozenset(), frozenset({9})]),
)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(REQUESTS, st.integers(0, 20), st.booleans()), min_size=1, max_size=4),
    st.booleans(),
    st.booleans(),
    st.integers(1, 3),
)
def test_any_requests_get_their_own_replies(arrivals, recurrent, samples, running):
    """They share too few pages, some are cancelled, and then each is continued from the cache."""
    h, cancelled = drafting(recurrent, samples, context=192, step_sequences=running), set()
    for request, steps, cancels in arrivals:
        key = h.add(request)
        h.run(steps)
        if cancels:
            h.scheduler.cancel(key)
            cancelled.add(key)
    h.run()
    for key, (request, _, _) in enumerate(arrivals):
        reply, (expected, reason) = h.reply(key), alone(request, 192)
        assert reply == (expected[: len(reply)] if key in cancelled else expected)
        assert key in cancelled or h.events[key][-1] == Finished(reason)
        later = h.add(Request((request.prompt + reply)[:180], GREEDY, 3))
        h.run()
        assert h.reply(later) == alone(h.requests[later], 192)[0]
    assert h.cache.leased_pages == 0
    assert h.cache.spare_slots in (None, h.plan.state_slots)


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize("recurrent", [False, True])
def test_drafts_spare_steps_and_are_counted(recurrent, samples):
    h = drafting(recurrent, samples)
    for seed in range(2):
        h.add(Request(ROUND * 2, Sampling(temperature=0.3, seed=seed), 200))
    h.run()
    h.check_replies()
    now = h.scheduler.statistics()
    assert len(h.runner.steps) < 140
    assert max(map(sum, h.runner.steps[2:])) == 8
    assert 120 < now.totals.accepted_tokens < now.totals.drafted_tokens
    assert now.draft_acceptance == now.totals.accepted_tokens / now.totals.drafted_tokens


def test_sampled_tokens_have_the_models_distribution(monkeypatch):
    monkeypatch.setattr(fake_runner, "logits_after", striding)
    h, counts = drafting(), np.zeros(VOCABULARY)
    for seed in range(8):
        key = h.add(Request(ROUND, Sampling(temperature=0.8, seed=seed), 500))
        h.run()
        counts += np.bincount(np.diff(h.reply(key)) % VOCABULARY, minlength=VOCABULARY)
    totals = h.scheduler.statistics().totals
    assert min(totals.accepted_tokens, totals.drafted_tokens - totals.accepted_tokens) > 800
    weights = np.exp(STRIDES / 0.8)
    expected = counts.sum() * weights / weights.sum()
    # Chi-square with 15 degrees of freedom passes this one time in a hundred.
    assert ((counts - expected) ** 2 / expected).sum() < 30.6


class EveryTenthIsZero:
    """A grammar that fails at a given token."""

    def __init__(self, fails_at):
        self.count, self.fails_at = 0, fails_at

    def start(self, vocabulary):
        return self

    def mask(self, logits):
        if self.count == self.fails_at:
            raise EngineError("stuck")
        if self.count % 10 == 9:
            logits[1:] = -np.inf

    def accept(self, token):
        self.count += 1


@pytest.mark.parametrize("recurrent", [False, True])
def test_grammars_and_log_probabilities_see_only_the_tokens_kept(recurrent):
    h, tokens = drafting(recurrent), list(ROUND * 2)
    h.add(Request(tuple(tokens), GREEDY, logprobs=2, grammar=EveryTenthIsZero(45)))
    h.run()
    sampler, grammar = Sampler(GREEDY, tokens), EveryTenthIsZero(None)
    for event in (event for event in h.events[0] if isinstance(event, Sampled)):
        grammar.mask(allowed := counting(tokens))
        grammar.accept(token := sampler.sample(allowed))
        assert event[:2] == (token, score(counting(tokens), token, 2))
        tokens.append(token)
    assert (grammar.count, h.events[0][-1]) == (45, Finished("error", "stuck"))
    assert h.scheduler.statistics().totals.accepted_tokens > 15
    assert h.prompt_cost((*tokens, 1)) < 10


def seconds(prompt, sampling, cost, draft_tokens):
    h = Harness(runner={"cost": cost}, draft_tokens=draft_tokens)
    h.add(Request(prompt, sampling, 500))
    h.run()
    return h.runner.now


@pytest.mark.parametrize(
    ("temperature", "token_cost", "least_speedup"),
    [(0.1, 0.1, 2), (0.1, 1.0, 0.97), (3.0, 0.4, 0.98)],
)
def test_drafts_are_as_long_as_pays(temperature, token_cost, least_speedup):
    case = ROUND, Sampling(temperature, seed=0), lambda tokens: 1 + token_cost * (tokens - 1)
    assert seconds(*case, 0) / seconds(*case, 7) > least_speedup


def test_with_no_draft_a_device_still_goes_on_by_itself(monkeypatch):
    monkeypatch.setattr(fake_runner, "logits_after", striding)
    starts = []
    for draft_tokens in (0, 7):
        h = Harness(runner={"samples": True}, draft_tokens=draft_tokens)
        h.add(Request((0,), GREEDY, 12))
        h.run()
        assert len(set(h.reply(0))) == 12
        starts.append(h.runner.replies.starts)
    assert starts == [1, 1]

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import EngineError
from engine.runtime.requests import Sampling
from engine.runtime.sampler import NonFiniteLogitsError, Sampler, score


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def reference_probabilities(logits, sampling, prompt, reply):
    """The definitions, in float64, with full sorts."""
    logits = logits.astype(np.float64)
    for token, amount in sampling.logit_bias:
        logits[token] += amount
    for token in {*prompt, *reply}:
        logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token, count in Counter(reply).items():
        logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    if sampling.temperature == 0:
        return (np.arange(len(logits)) == logits.argmax()).astype(float)
    logits /= sampling.temperature
    if sampling.top_k:
        logits[logits < np.sort(logits)[::-1][: sampling.top_k][-1]] = -np.inf
    if sampling.top_p < 1:
        ranked = np.sort(logits)[::-1]
        logits[logits < ranked[np.argmax(softmax(ranked).cumsum() >= sampling.top_p)]] = -np.inf
    probabilities = softmax(logits)
    probabilities[probabilities < sampling.min_p * probabilities.max()] = 0
    return probabilities / probabilities.sum()


samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 0.05, 0.7, 1, 3]),
    top_k=st.sampled_from([0, 0, 1, 2, 40, 2048, 3000, 10**6]),
    top_p=st.sampled_from([1, 1, 0, 0.3, 0.95]),
    min_p=st.sampled_from([0, 0, 0.05, 1]),
    repetition_penalty=st.sampled_from([1, 1.3, 0.7]),
    presence_penalty=st.sampled_from([0, 1.5, -0.5]),
    frequency_penalty=st.sampled_from([0, 0.4]),
    seed=st.integers(0, 2**32),
    logit_bias=st.sampled_from([(), (), ((1, 6.0), (4, -100.0))]),
)


@settings(max_examples=250, derandomize=True, deadline=None)
@given(samplings, st.sampled_from([5, 300, 2048, 9001]), st.sampled_from([0.3, 3, 10]))
def test_draws_the_token_that_the_definitions_give(sampling, vocabulary, spread):
    source, uniform = np.random.default_rng(vocabulary), np.random.default_rng(sampling.seed)
    logits = (source.standard_normal(vocabulary) * spread).astype(np.float32)
    untouched = logits.copy()
    prompt, reply = [int(logits.argmax()), 1, 1, 3], []
    sampler = Sampler(sampling, prompt)
    for _ in range(6):
        probabilities = reference_probabilities(logits, sampling, prompt, reply)
        token = sampler.sample(logits)
        above = probabilities[: token + 1].sum()
        assert probabilities[token] > 0
        assert above - probabilities[token] - 1e-5 <= uniform.random() <= above + 1e-5
        reply.append(token)
    np.testing.assert_array_equal(logits, untouched)


@pytest.mark.parametrize("places", [[0, 2048, 4096], [4997, 4998, 4999]])
def test_top_k_finds_tokens_that_share_a_chunk_or_lie_past_the_last(places):
    logits = np.zeros(5000, np.float32)
    logits[places] = 0.1
    sampler = Sampler(Sampling(top_k=3, seed=0), [0])
    assert {sampler.sample(logits) for _ in range(60)} == set(places)


@pytest.mark.parametrize("alternatives", [0, 1, 20, 1000])
@pytest.mark.parametrize("vocabulary", [50, 5000])
def test_log_probabilities_match_a_full_softmax(alternatives, vocabulary):
    logits = np.random.default_rng(0).normal(0, 4, vocabulary).astype(np.float32)
    expected = np.log(softmax(logits.astype(np.float64)))
    result = score(logits, 7, alternatives)
    assert result.logprob == pytest.approx(expected[7], abs=1e-5)
    assert list(result.alternatives) == np.argsort(-expected)[:alternatives].tolist()
    assert result.alternatives == pytest.approx(
        {token: expected[token] for token in result.alternatives}, abs=1e-5
    )


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(), Sampling(top_k=5)])
@pytest.mark.parametrize(
    ("where", "value"), [(3, np.nan), (4999, np.nan), (70, np.inf), (slice(None), -np.inf)]
)
def test_non_finite_logits_are_an_error(sampling, where, value):
    logits = np.arange(5000, dtype=np.float32)
    logits[where] = value
    with pytest.raises(NonFiniteLogitsError):
        Sampler(sampling, [0]).sample(logits)
    with pytest.raises(NonFiniteLogitsError):
        score(logits, 0, 2)


@pytest.mark.parametrize(
    "bad",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 1.1}, {"top_k": 2.5}, {"seed": -1}],
)
def test_a_bad_value_is_named(bad):
    with pytest.raises(EngineError, match=next(iter(bad))):
        Sampling(**bad)

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.kernels.cpu import CpuOps
from engine.kernels.ops import NOT_FINITE, SMALL_STEP
from engine.runtime.requests import Sampling
from engine.runtime.sampler import Sampler, choose
from tests.gpu.backend import HAS_CUDA, make_gpu_ops
from tests.runtime.test_sampler import reference_probabilities

pytestmark = pytest.mark.triton
LARGE = 151_936 if HAS_CUDA else 9001


@pytest.fixture(scope="module")
def on_gpu():
    """Return what draws a token from one row of logits for each Draw."""
    ops, recorded = make_gpu_ops(CpuOps(1), 16), {}

    def record(rows, size):
        arrays = ((rows, size), "float32"), ((rows, 6), "float32"), ((rows,), "int32")
        host, device = ([make(*each) for each in arrays] for make in (ops.host_array, ops.allocate))
        host[1][:, 0] = np.inf

        def step():
            ops.upload(host[0], device[0])
            ops.upload(host[1], device[1])
            ops.sample(*device)
            ops.download(device[2], host[2])

        return host, ops.record(step)

    def sample(logits, draws):
        key = len(draws), logits.shape[-1]
        if key not in recorded:
            recorded[key] = record(*key)
        host, replay = recorded[key]
        host[0][:], host[1][:] = logits, draws
        replay()
        return host[2].tolist()

    return sample


def random_logits(size, spread, ties=False):
    logits = np.random.default_rng(size).standard_normal(size) * spread
    logits[3::7] = -np.inf
    return (logits.round() if ties else logits).astype(np.float32)


@settings(max_examples=600 if HAS_CUDA else 25, derandomize=True, deadline=None)
@given(
    st.builds(
        Sampling,
        temperature=st.sampled_from([0.7, 1, 3, 0.05, 0]),
        top_k=st.sampled_from([0, 40, 0, 2, 3000, 10**40]),
        top_p=st.sampled_from([0.95, 1, 0.3, 0]),
        min_p=st.sampled_from([0, 0, 0.05, 1]),
        seed=st.integers(0, 2**32),
    ),
    st.sampled_from([LARGE, 300]),
    st.sampled_from([3, 0.3, 10]),
    st.booleans(),
)
def test_it_draws_the_token_that_the_definitions_give(on_gpu, sampling, size, spread, ties):
    logits, sampler = random_logits(size, spread, ties), Sampler(sampling, ())
    draws = [sampler.draw() for _ in range(SMALL_STEP if HAS_CUDA else 1)]
    probabilities = reference_probabilities(logits, sampling, (), ())
    for token, draw in zip(on_gpu(logits, draws), draws, strict=True):
        above = probabilities[: token + 1].sum()
        assert probabilities[token] > 0
        assert above - probabilities[token] - 3e-5 <= draw.fraction <= above + 3e-5


def test_its_distribution_is_the_hosts(on_gpu):
    """Evenly spaced fractions trace out the whole distribution, its two ends included."""
    logits, count = random_logits(LARGE, 3), 4000 if HAS_CUDA else SMALL_STEP
    rule = Sampler(Sampling(0.9, 50, 0.9, 0.02), ()).draw()
    draws = [rule._replace(fraction=each) for each in np.linspace(0, 1 - 1e-9, count)]
    batches = (draws[at : at + SMALL_STEP] for at in range(0, count, SMALL_STEP))
    tokens = [token for batch in batches for token in on_gpu(logits, batch)]
    expected = [choose(logits, draw) for draw in draws]
    assert len(set(expected)) > 3
    assert np.not_equal(tokens, expected).sum() <= count // 1000


@pytest.mark.parametrize("temperature", [0, 1])
def test_only_the_rows_that_are_not_finite_are_reported(on_gpu, temperature):
    rows = np.zeros((4, 300), np.float32)
    rows[0, 299], rows[1, 130], rows[2], rows[3, 200] = np.nan, np.inf, -np.inf, 99
    draw = Sampler(Sampling(temperature), ()).draw()
    assert on_gpu(rows, [draw] * 4) == [NOT_FINITE] * 3 + [200]

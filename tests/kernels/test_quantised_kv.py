import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine.kernels import reference
from engine.kernels.cache_mode import FLOAT16, QUANTISED_BITS, CacheMode
from engine.kernels.ops import Batch, Heads
from tests.kernels.test_attention import EPS, Sequences, grouped_error, latent_error

BITS = st.sampled_from([*QUANTISED_BITS, FLOAT16])


@pytest.mark.parametrize("bits", QUANTISED_BITS)
def test_rounding_is_near_a_gaussians_best_with_or_without_outliers(bits):
    rows = np.random.default_rng(0).standard_normal((200, 128))
    for _ in range(2):
        kept = reference.cached(rows, bits)
        assert np.square(kept - rows).sum() / np.square(rows).sum() < 3 / 4**bits
        assert (kept * rows).sum(1) == pytest.approx(np.square(rows).sum(1))
        rows[:, 5] *= 40


def test_an_anchor_takes_what_keys_have_in_common_and_never_harms():
    rng = np.random.default_rng(0)
    for mean, gain in (0, 1), (3 * rng.standard_normal(64), 4):
        keys = rng.standard_normal((256, 64)) + mean
        plain, anchored = (np.var(reference.cached(keys, 4, each) - keys) for each in (False, True))
        assert anchored < plain / gain


def tolerance(bench, bits, size):
    """A value halfway between two levels may go either way."""
    return (3e-2 if bench.in_bfloat16 else 5e-3) + 6 / 2**bits / size**0.5


def check_grouped(bench, heads, steps):
    # Keys with much in common, on which a wrong anchor would show.
    mean = bench.normal(heads.row_width) * (
        np.arange(heads.row_width) >= heads.queries * heads.size
    )
    error = grouped_error(bench, heads, Sequences(bench, steps, 16, heads.window), 2 * mean)
    assert error < tolerance(bench, min(heads.cache.keys, heads.cache.values), heads.size)


@pytest.mark.parametrize(
    ("size", "bits", "steps"),
    [
        (64, (6, 4), [(62, 1), (4, 2), (9, 0)]),
        (48, (8, 3), [(17, 0), (1, 1)]),
        (16, (16, 7), [(9, 1)]),
    ],
)
def test_grouped_heads(bench, size, bits, steps):
    check_grouped(bench, Heads(2, 2 - size // 64, size, 0.2, False, cache=CacheMode(*bits)), steps)


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
@given(
    size=st.sampled_from([16, 32, 80, 96, 128, 512]),
    mode=st.builds(CacheMode, BITS, BITS),
    window=st.sampled_from([0, 0, 70]),
    first=st.integers(1, 150),
)
def test_any_size_and_bits_on_the_cpu(bench, size, mode, window, first):
    if bench.interpreted:
        pytest.skip("too slow in the interpreter")
    norms = (1 + bench.normal(size) / 4 for _ in range(2))
    extras = {"window": window, "sinks": bench.normal(4), "cache": mode}
    heads = Heads(4, 2, size, size**-0.5, True, *norms, EPS, **extras)
    check_grouped(bench, heads, [(first, 1), (17, 3), (1, 1)])


@pytest.mark.parametrize(
    ("sizes", "bits", "steps"),
    [
        ((2, 32, 32, 32, 96), 5, [(66, 0), (1, 1)]),
        ((2, 32, 0, 32, 64), 8, [(20, 0), (1, 0)]),
        ((33, 32, 32, 32, 64), 2, [(3, 0), (1, 0)]),
        ((2, 32, 16, 32, 96), 4, [(300, 0)] * 3 + [(230, 2), (1, 0)]),
    ],
    ids=["expanded", "unrotated", "many-heads", "long"],
)
def test_latent_heads(bench, sizes, bits, steps):
    if bench.interpreted and (sizes[0] > 2 or len(steps) > 2):
        pytest.skip("too slow in the interpreter")
    error = latent_error(bench, sizes, 0, ("F16", "F16"), True, steps, CacheMode(bits, 2))
    assert error < tolerance(bench, bits, sizes[-1])


def test_rows_of_zeros_and_whatever_unwritten_slots_hold_do_no_harm(bench):
    """VRAM that the expert cache gives back is full of weights."""
    ops, heads = bench.ops, Heads(1, 1, 32, 0.2, False, cache=CacheMode(5, 8))
    sequences = Sequences(bench, [(33, 0), (1, 0)], 32)
    kv = ops.kv_pages(sequences.pages, heads)
    junk = bench.host(np.full(kv.nbytes, 255, np.uint8))
    ops.run(lambda: ops.upload(junk, kv))
    readout, _ = bench.tensor("F32", 32, 32)
    for batch, (which, _) in sequences:
        qkv = bench.put(np.zeros((len(which), heads.row_width), np.float32))
        out = ops.operand("attended", len(which), 32)
        ops.run(lambda: ops.attention(qkv, heads, kv, batch, out))  # noqa: B023
        assert not bench.product(out, len(which), readout).any()


def test_stored_pages_keep_their_meaning(bench):
    """Users keep cache folders across releases, so these figures change only with a migration."""
    ops, heads = bench.ops, Heads(1, 1, 64, 0.5, False, cache=CacheMode(7, 8))
    kv, out = ops.kv_pages(1, heads), ops.operand("attended", 1, 64)
    page = np.uint8(np.arange(kv.nbytes) ** 2 % 251)
    page[1::2] = page[1::2] & 0x8F | 0x30  # as float16, these are all of a moderate size
    page, waves = bench.host(page), np.float32([np.sin(np.arange(3 * 64) ** 2)]) / 4
    integers = (bench.put(np.int32(each)) for each in ([63], [0], [[0]]))
    batch = Batch(*integers, bench.put(np.float32([[1] * 8 + [0] * 8])), [range(1)], [64])
    qkv, (readout, weights) = bench.put(waves), bench.tensor("F32", 64, 64)
    ops.run(lambda: ops.upload(page, kv))
    ops.run(lambda: ops.attention(qkv, heads, kv, batch, out))

    result = np.linalg.solve(weights, bench.product(out, 1, readout)[0])
    expected = [0.1174, -0.0134, -0.0203] if bench.on_gpu else [0.0115, -0.0579, -0.0157]
    assert result[:3] == pytest.approx(expected, abs=1e-3)

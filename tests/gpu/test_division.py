"""How a large step's misses are divided, and how the CPU's costs are learnt."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.kernels.gpu.cache.division import CpuCosts, LinkCosts, divide


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 300), st.booleans()), max_size=40),
    st.floats(1e-6, 1e-2),
    st.integers(0, 500),
)
def test_every_miss_goes_to_one_side_and_the_cpus_rows_fit(experts, link_seconds, most_rows):
    counts, pinned = np.array(experts, np.int32).reshape(-1, 2).T
    ids, link = np.arange(len(counts)), LinkCosts(link_seconds, 1e-7, most_rows)

    on_cpu, streamed = divide(ids, counts, pinned > 0, CpuCosts(3 << 20, 5 << 20), link)

    assert sorted([*on_cpu, *streamed]) == list(ids)
    assert counts[on_cpu].sum() <= most_rows
    assert list(counts[streamed]) == sorted(counts[streamed], reverse=True)


def test_the_cpu_takes_the_least_used_experts_until_both_sides_finish_together():
    counts, cpu = np.arange(100, 0, -1), CpuCosts(1, 1)
    cpu.expert, cpu.pair = 1.0, 0.1

    on_cpu, _ = divide(np.arange(100), counts, counts > 0, cpu, LinkCosts(1.0, 0.0, 10_000))

    assert sorted(counts[on_cpu]) == list(range(1, 29))  # 28 + 40.6 seconds, beside 72


def test_costs_are_learnt_from_timings_far_from_the_guess():
    rng, costs = np.random.default_rng(0), CpuCosts(3 << 20, 5 << 20)

    for _ in range(60):
        experts = int(rng.integers(5, 40))
        pairs = experts * int(rng.integers(1, 30))
        costs.observe(experts, pairs, experts * 300e-6 + pairs * 4e-6)

    assert 20 * costs.expert + 200 * costs.pair == pytest.approx(20 * 300e-6 + 200 * 4e-6, rel=0.1)

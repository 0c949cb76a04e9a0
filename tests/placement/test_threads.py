from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from engine.placement.plan import ThreadPlan
from engine.placement.threads import divide_threads, plan_threads
from tests.placement.described import cpu

HYBRID = cpu(p_cores=8, e_cores=16)
P_CORES, SIBLINGS, E_CORES = range(0, 16, 2), range(1, 16, 2), range(16, 32)


def masked(layout, ids):
    return replace(layout, processors=tuple(each for each in layout.processors if each.id in ids))


def test_p_cores_come_before_e_cores_before_siblings():
    assert plan_threads(HYBRID) == ThreadPlan(24, (*P_CORES, *E_CORES))
    assert plan_threads(HYBRID, 6).processors == tuple(P_CORES[:6])
    assert plan_threads(HYBRID, 28).processors == (*P_CORES, *E_CORES, *SIBLINGS[:4])


def test_a_mask_of_one_processor_gives_one_thread():
    assert plan_threads(masked(HYBRID, {17})) == ThreadPlan(1)


def test_a_sibling_stands_in_for_a_masked_core():
    assert plan_threads(masked(HYBRID, {1, 2, 3, 20})).processors == (1, 2, 20)


def test_a_quota_caps_the_count_and_leaves_threads_unpinned():
    assert plan_threads(cpu(32, quota=4.5)) == ThreadPlan(4)
    assert plan_threads(cpu(32, quota=0.5)) == ThreadPlan(1)


def test_equal_cores_are_pinned_only_when_all_are_used():
    assert plan_threads(cpu(8)) == ThreadPlan(8, tuple(P_CORES))
    assert plan_threads(cpu(8), 4) == ThreadPlan(4)
    assert plan_threads(cpu(8, smt=1)) == ThreadPlan(8)


def test_threads_reach_every_processor_group():
    assert plan_threads(cpu(96, smt=1)).processors == tuple(range(96))


def nodes_of(layout, plan):
    node = {each.id: each.node for each in layout.processors}
    return [node[each] for each in plan.processors]


def test_each_node_gets_a_pool_of_its_own_cores():
    xeon = cpu(64, nodes=4)
    assert plan_threads(xeon) == ThreadPlan(64, tuple(range(0, 128, 2)), pools=4)
    assert nodes_of(xeon, plan_threads(xeon, 6)) == [0, 0, 1, 2, 2, 3]
    assert plan_threads(xeon, 3).pools == 3
    assert plan_threads(cpu(64, nodes=4, quota=8)) == ThreadPlan(8)


def test_any_number_of_pools_fits_any_number_of_nodes():
    xeon = cpu(8, nodes=2)
    assert nodes_of(xeon, plan_threads(xeon, 4, pools=4)) == [0, 0, 1, 1]
    assert plan_threads(xeon, pools=1).pools == 1
    assert plan_threads(cpu(8), 4, pools=2) == ThreadPlan(4, pools=2)
    assert plan_threads(cpu(8), 2, pools=4) == ThreadPlan(2, pools=2)
    lopsided = masked(xeon, {0, 8, 10, 12})
    assert nodes_of(xeon, plan_threads(lopsided)) == [0, 1, 1, 1]


def test_cpu_ranks_keep_to_their_own_nodes():
    xeon = cpu(8, nodes=4)
    plans = divide_threads(xeon, None, 2)
    assert [(nodes_of(xeon, each), each.pools) for each in plans] == [
        ([0, 0, 1, 1], 2),
        ([2, 2, 3, 3], 2),
    ]


@settings(derandomize=True, deadline=None)
@given(
    layout=st.builds(
        cpu,
        st.integers(1, 40),
        st.integers(0, 16),
        st.integers(1, 2),
        st.integers(1, 4),
        st.none() | st.floats(0.1, 100),
    ),
    mask=st.sets(st.integers(0, 96)),
    requested=st.none() | st.integers(1, 100),
    pools=st.none() | st.integers(1, 9),
)
def test_threads_stay_inside_the_mask_and_quota(layout, mask, requested, pools):
    layout = masked(layout, mask | {0})
    plan = plan_threads(layout, requested, pools)
    assert 1 <= plan.pools <= plan.count
    assert set(plan.processors) <= mask | {0}
    assert len(set(plan.processors)) in (0, plan.count)
    if requested:
        assert plan.count == requested
    else:
        assert 1 <= plan.count <= min(layout.cores, max(1, layout.quota or layout.cores))

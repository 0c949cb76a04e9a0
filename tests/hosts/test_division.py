from itertools import accumulate

from engine.hosts.division import divide_blocks, make_offer
from engine.placement.planner import Request, place
from engine.placement.team import layer_part
from tests.placement.described import geforce, machine, model

HUGE = model(blocks=61, hidden=7168, experts=64, inner=2048, kv_heads=1, dense_first=1)  # 104 GiB


def divide(decoder, *machines):
    offers = [make_offer(decoder, Request(), each, len(machines)) for each in machines]
    return divide_blocks(decoder, Request(), offers)


def test_equal_machines_take_equal_shares():
    assert divide(model(), machine(), machine(), machine()) == [16, 16, 16]


def test_a_machine_with_a_gpu_takes_more():
    slow, fast = divide(model(), machine(), machine(geforce("4090")))
    assert fast > 4 * slow > 0


def test_memory_limits_the_faster_machine_so_that_every_part_fits():
    machines = machine(geforce("4090"), ram=16), machine(ram=96)
    counts = divide(HUGE, *machines)
    assert 15 < counts[0] < 22
    for index, each in enumerate(machines):
        part = layer_part(HUGE, tuple(accumulate(counts[:-1])), index)
        assert place(part, Request(), each).ram.total < each.memory.available


def test_too_little_memory_is_overfilled_evenly():
    assert divide(HUGE, machine(ram=20), machine(geforce("3050"), ram=57)) in ([16, 45], [17, 44])


def test_the_smallest_machine_still_gets_a_block():
    assert divide(HUGE, machine(ram=0.5), machine(ram=200)) == [1, 60]

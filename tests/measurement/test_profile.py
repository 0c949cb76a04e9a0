import pytest

from engine.kernels.ops import ExpertCounts
from engine.measurement.profile import Decoding, profile_of
from engine.placement.planner import place
from engine.placement.request import Request
from tests.placement.described import card, machine, model

SPEEDS = {"ram": 60e9, "to_gpu": 20e9, "vram": 900e9}


def layout(**request):
    return place(model(), Request(**request), machine(card())).layout


def test_with_a_cache_the_parts_add_up_and_misses_share_both_links():
    before = ExpertCounts(50, 1, 9, 9, 9, 1.0, 1.0, 1.0, 1.0)
    gained = ExpertCounts(1000, 750, 4e9, 1e9, 12e9, 0.6, 0.25, 0.05, 0.28)
    after = ExpertCounts(*map(sum, zip(before, gained, strict=True)))
    profile = profile_of(Decoding(100, 100.0, 500, before, after), layout(vram_gib=8), SPEEDS)

    milliseconds = {name: 1e3 * seconds for name, seconds in profile.seconds.items()}
    assert milliseconds == pytest.approx(
        {"all": 10, "dense": 4, "hits": 3, "pcie": 2.5, "waiting": 0.5, "cpu": 2.8}
    )
    assert profile.hit_rate == 0.75
    assert profile.ceiling == pytest.approx(1 / (0.007 + 160e6 / 80e9))
    assert "90% reached" in "\n".join(profile.lines())


@pytest.mark.parametrize(("devices", "memory"), [("cpu", "ram"), ("cuda:0", "vram")])
def test_with_no_cache_the_ceiling_is_reading_a_tokens_weights_and_kv(devices, memory):
    placed = layout(devices=devices, context=4096)
    short, long = (profile_of(Decoding(9, 9.0, n, None, None), placed, SPEEDS) for n in (0, 1000))

    assert list(short.bytes) == [memory]
    # MB of attention, routers, eight experts in each block, and the head.
    assert short.bytes[memory] / 1e6 == pytest.approx(509.6 + 50.3 + 1097.1 + 255.3, abs=1)
    assert long.bytes[memory] - short.bytes[memory] == 1000 * 48 * 2 * 4 * 128 * 2
    assert long.ceiling == pytest.approx(SPEEDS[memory] / long.bytes[memory])


def test_a_bandwidth_that_could_not_be_measured_leaves_no_ceiling():
    profile = profile_of(Decoding(9, 9.0, 9, None, None), layout(devices="cpu"), {})
    assert "No ceiling" in list(profile.lines())[-1]

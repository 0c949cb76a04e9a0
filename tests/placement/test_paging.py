import re
from dataclasses import replace

import pytest

from engine.errors import EngineError
from engine.placement.decode_time import bytes_on_disk, decode_seconds
from engine.placement.footprint import all_expert_bytes
from engine.placement.planner import Request, place
from engine.placement.sizes import GIB
from engine.weights import ScaledFloats
from tests.placement.described import card, machine, model
from tests.placement.test_pinning import converted

MOE = model(blocks=48, experts=512)
EXPERTS = all_expert_bytes(MOE.blocks)  # 65.4 GiB
ASKED = Request(context=4096)
REARRANGED = converted(MOE, lambda each: ScaledFloats(each, each, 128, 128))


@pytest.mark.parametrize("decoder", [MOE, REARRANGED], ids=["in place", "rearranged"])
@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu", "cuda:0", "cuda:0,cuda:1"])
def test_the_cache_takes_the_ram_that_is_left_and_the_table_says_so(decoder, devices):
    described = machine(card(8, "a"), card(8, "b"), ram=32)
    placement = place(decoder, replace(ASKED, devices=devices), described)
    assert 30.6 * GIB < placement.ram.total < 30.7 * GIB
    assert all(0.3 < plan.paged_share < 0.45 for plan in placement.team.plans)
    in_vram = sum(each.experts for each in placement.vram)
    assert bytes_on_disk(placement.layout) == EXPERTS - placement.ram.experts - in_vram
    assert re.search(
        r"\ndisk .* GiB.*as a cache.*Expect about [\d.]+ tokens/s", placement.table(), re.S
    )


@pytest.mark.parametrize("cards", [(), (card(8),)])
def test_a_model_that_fits_is_not_paged(cards):
    placement = place(MOE, ASKED, machine(*cards, ram=69))
    assert placement.plan.paged_share is None and "disk" not in placement.table()


def test_more_ram_and_a_faster_disk_are_predicted_to_be_faster():
    def seconds(ram, disk_speed):
        placement = place(MOE, ASKED, machine(ram=ram))
        return decode_seconds(placement.layout, replace(placement.memory, disk_speed=disk_speed))

    assert seconds(16, 5e8) > seconds(16, 5e9) > seconds(48, 5e9) > seconds(96, 5e9)


def test_steps_are_longer_unless_the_user_has_set_them():
    assert place(MOE, ASKED, machine(ram=32)).plan.step_tokens == 4096
    assert place(MOE, replace(ASKED, step_tokens=100), machine(ram=32)).plan.step_tokens == 100


def test_the_cache_borrows_what_kv_and_long_steps_may_never_touch():
    placement = place(MOE, Request(context=65536), machine(ram=32))
    plan, ram = placement.plan, placement.ram
    assert 0.99 * ram.kv < plan.kv_loan * EXPERTS < ram.kv
    assert 0.5 * ram.workspace < plan.step_loan * EXPERTS < ram.workspace
    on_windows = place(MOE, Request(context=65536), machine(ram=32, commit=64)).plan
    assert on_windows.most_paged_share == on_windows.paged_share


def test_experts_are_pinned_only_if_few_are_left_on_disk():
    few, many = (place(MOE, ASKED, machine(card(8), ram=ram)) for ram in (61, 40))
    assert few.plan.paged_share and few.plan.gpu.pinned_bytes > 16 * GIB
    assert many.plan.gpu.pinned_bytes == 0


def test_the_cache_stays_within_the_commit_limit():
    placement = place(MOE, ASKED, machine(card(8), ram=48, commit=40))
    assert placement.ram.total + placement.layout.vram_budget <= 38 * GIB


def test_with_no_room_for_a_cache_only_mapped_experts_can_run():
    assert "very slow" in place(MOE, ASKED, machine(ram=1.9)).table()
    with pytest.raises(EngineError, match="even with the experts read from disk"):
        place(REARRANGED, ASKED, machine(ram=1.9))

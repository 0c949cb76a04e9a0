"""A card that is short of room holds only the windows of its sliding layers."""

from dataclasses import replace

from engine.placement.planner import Request, place
from engine.placement.sizes import GIB
from tests.placement.described import card, machine, model

PLAIN = model(blocks=30, kv_heads=16)
# As in Gemma 4, five layers in six slide, and together take 200 KiB a token.
SLIDING = replace(
    PLAIN,
    blocks=tuple(
        replace(block, attention=replace(block.attention, window=1024 * (index % 6 < 5)))
        for index, block in enumerate(PLAIN.blocks)
    ),
)


def test_a_long_context_fits_a_small_card():
    placement = place(SLIDING, Request(context=65536), machine(card(8)))
    plan = placement.plan
    assert (plan.parks_windows, plan.gpu.first_block, plan.step_sequences) == (True, 0, 2)
    assert 2.5 * GIB < placement.vram[0].kv < 4.1 * GIB
    assert placement.ram.kv == 12.5 * GIB
    assert place(PLAIN, Request(context=65536), machine(card(8))).plan.gpu.first_block > 15


def test_nothing_is_parked_where_all_fits_or_little_is_gained():
    for gib, request in (80, Request(context=65536)), (8, Request(context=2048)):
        plan = place(SLIDING, request, machine(card(gib))).plan
        assert (plan.parks_windows, plan.step_sequences) == (False, 32)

from dataclasses import replace

import pytest

from engine.errors import EngineError
from engine.kernels.ops import ExpertWeights
from engine.placement.footprint import all_expert_bytes
from engine.placement.planner import Request, place
from engine.placement.sizes import GIB
from engine.weights import Recoded
from tests.placement.described import card, machine, model

MOE = model(blocks=12, experts=1024)
EXPERTS = all_expert_bytes(MOE.blocks)  # 32.7 GiB
ASKED = Request(context=4096)


def converted(decoder, recipe=Recoded):
    def convert(block):
        stored = block.experts
        matrices = (
            each.derive(recipe(each), each.shape, each.format)
            for each in (stored.gate[0], stored.up[0], stored.down[0])
        )
        experts = ExpertWeights(*((each,) * stored.count for each in matrices))
        return replace(block, feed_forward=replace(block.feed_forward, experts=experts))

    return replace(decoder, blocks=tuple(map(convert, decoder.blocks)))


def pinned(described, decoder=MOE, request=ASKED):
    return [plan.gpu.pinned_bytes for plan in place(decoder, request, described).team.plans]


def test_all_experts_are_pinned_where_ram_holds_them():
    placement = place(MOE, ASKED, machine(card(8)))
    assert placement.plan.gpu.pinned_bytes == placement.ram.experts == EXPERTS
    assert placement.table().endswith("Experts in RAM: 32.7 GiB pinned for the GPU")


def test_none_are_pinned_where_vram_holds_them():
    assert pinned(machine(card(48))) == [0]


def test_a_model_that_barely_fits_leaves_a_file_cache():
    sizes = [pinned(machine(card(8), ram=ram))[0] / GIB for ram in (32, 34, 37)]
    assert sizes == sorted(sizes)
    assert 16 < sizes[0] < 24 and 28 < sizes[2] < 32


@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_windows_limits_all_ranks_together(split):
    two = machine(card(8, "a"), card(8, "b"), commit=200)
    sizes = pinned(two, request=Request("cuda:0,cuda:1", context=4096, split=split))
    assert 0.37 * 64 * GIB < sum(sizes) < 0.4 * 64 * GIB
    assert min(sizes) > 0.4 * sum(sizes)


def test_the_commit_limit_also_has_to_back_vram():
    assert 4 * GIB < pinned(machine(card(8), commit=20))[0] < 7 * GIB


def test_the_users_limit_only_lowers():
    def with_limit(gib):
        described = machine(card(8))
        return replace(described, memory=replace(described.memory, pin_limit=gib * GIB))

    none, some, every = (pinned(with_limit(gib))[0] for gib in (0, 3, 100))
    assert (none, every) == (0, EXPERTS)
    assert 2.5 * GIB < some < 2.9 * GIB  # the rest is for rings and a step's inputs


def test_converted_experts_need_ram_whether_pinned_or_not():
    decoder = converted(MOE)
    placement = place(decoder, ASKED, machine(card(8), commit=100))
    assert placement.ram.converted == EXPERTS
    tight = place(decoder, ASKED, machine(card(8), ram=36))
    assert tight.plan.gpu.locks_experts and not placement.plan.gpu.locks_experts
    assert tight.ram.converted == EXPERTS - tight.vram[0].experts
    assert "converted while loading" in placement.table()
    assert "mapped" not in placement.table()
    with pytest.raises(EngineError, match="cannot be paged from disk"):
        place(decoder, ASKED, machine(card(8), ram=24))
    with pytest.raises(EngineError, match=r"Converted weights.* page file"):
        place(decoder, ASKED, machine(card(8), commit=24))

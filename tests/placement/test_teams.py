"""Plans for several ranks, on described machines."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import EngineError
from engine.placement.card_choice import cards_to_measure
from engine.placement.cards import visible_cards
from engine.placement.planner import Request, place
from engine.placement.sizes import GIB, MIB
from engine.runtime.relay import TeamMemory
from tests.placement.described import GEFORCES, card, cpu, geforce, machine, model

MOE = model()
DENSE = model(blocks=64, hidden=5120, experts=0, inner=25600, kv_heads=8, limit=131072)
HUGE = model(blocks=61, hidden=7168, experts=384, inner=2048, kv_heads=1, dense_first=1)


def with_cards(*names, hand_off=10e-6, **options):
    return machine(*(geforce(name, i, hand_off) for i, name in enumerate(names)), **options)


def refusal(decoder, request, described):
    with pytest.raises(EngineError) as caught:
        place(decoder, request, described)
    return str(caught.value)


def held(placement):
    return [sum(plan.gpu.resident_experts) for plan in placement.team.plans]


@pytest.mark.parametrize("request_", [Request(), Request(tensor_parallel_size=4)])
def test_four_mixed_cards_add_up_their_vram_for_a_model_far_larger(request_):
    described = with_cards("3090", "3090", "3090", "4090", ram=768)
    placement = place(HUGE, request_, described)
    assert {plan.gpu.uuid for plan in placement.team.plans} == {
        each.uuid for each in described.gpus.cards
    }
    assert all(23.7 * GIB < used.total <= 23.75 * GIB for used in placement.vram)
    everything = sum(384 * block.experts.bytes_each for block in HUGE.blocks[1:])
    assert placement.ram.experts == placement.layout.pinned_bytes == everything


def test_two_16_gb_cards_share_a_dense_model_under_windows():
    cards = geforce("5070 Ti", 0, desktop=True, free=15), geforce("5070 Ti", 1, desktop=True)
    placement = place(DENSE, Request(), machine(*cards, commit=96))
    assert placement.team.shares == (0.5, 0.5)
    assert placement.ram.dense == placement.ram.kv == 0
    assert [plan.environment["CUDA_VISIBLE_DEVICES"] for plan in placement.team.plans] == [
        cards[1].uuid,
        cards[0].uuid,
    ]
    assert "Tensor split: 50% + 50%, with 16 + 16 attention heads" in placement.table()


def test_slow_hand_offs_choose_a_layer_split():
    fast, slow = (
        place(MOE, Request(), with_cards("5070 Ti", "5070 Ti", hand_off=seconds))
        for seconds in (2e-6, 60e-6)
    )
    assert (fast.layout.split, slow.layout.split) == ("tensor", "layer")
    assert sum(held(fast)) == sum(held(slow)) == 48 * 128
    assert "Layer split: 24 + 24 blocks" in slow.table()


@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_the_split_can_be_forced_even_where_one_card_is_best(split):
    assert place(MOE, Request(split=split), with_cards("4090", "3050")).layout.split == split
    assert place(MOE, Request(split=split), with_cards("4090")).team.ranks == 1


def test_a_card_that_does_not_help_is_left_idle_with_a_note():
    placement = place(MOE, Request(), with_cards("3050", "4090"))
    assert placement.devices == ("cuda:1",)
    assert "cuda:0 would not help" in placement.table()
    assert placement.predictions().count("tokens/s") == 3
    full = machine(geforce("5070 Ti"), geforce("5070 Ti", 1, free=0.5))
    assert place(MOE, Request(), full).devices == ("cuda:0",)


def test_the_faster_card_takes_more_until_its_vram_is_full():
    roomy = place(DENSE, Request("cuda:0,cuda:1", context=4096), with_cards("4090", "3060"))
    assert [roomy.team.part(DENSE, rank).blocks[0].attention.heads for rank in (0, 1)] == [24, 8]
    small_but_fast = machine(geforce("4090", free=6), geforce("3090", 1))
    tight = place(DENSE, Request("cuda:0,cuda:1", context=4096), small_but_fast)
    assert tight.team.shares[0] < 0.3
    assert tight.plan.gpu.first_block == 0


@pytest.mark.parametrize("devices", ["cuda:0,cuda:1", "cuda:1,cuda:0"])
def test_a_layer_split_fills_the_faster_card_first(devices):
    placement = place(MOE, Request(devices, split="layer"), with_cards("5070 Ti", "3060"))
    assert ",".join(placement.devices) == devices
    assert placement.vram[placement.devices.index("cuda:0")].total > 15 * GIB
    assert sum(held(placement)) == 48 * 128


@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_rank_0s_cpu_runs_the_blocks_that_the_cards_cannot_hold(split):
    placement = place(DENSE, Request("cuda:0,cuda:1", split=split), with_cards("3060", "3050"))
    first, second = (plan.gpu.first_block for plan in placement.team.plans)
    assert 0 < first < 16
    assert second == (first if split == "tensor" else 0)
    leading = DENSE.blocks[:first]
    assert placement.ram.dense == sum(t.nbytes for each in leading for t in each.dense_tensors())


def test_the_vram_budget_is_for_each_card_and_ranks_on_one_card_share_it():
    described = with_cards("4090", "4090")
    apart = place(MOE, Request("cuda:0,cuda:1", vram_gib=8), described)
    together = place(MOE, Request("cuda:0,cuda:0", vram_gib=8), described)
    assert all(7.9 * GIB < used.total <= 8 * GIB for used in apart.vram)
    assert all(3.9 * GIB < used.total <= 4 * GIB for used in together.vram)
    assert together.team.shares_a_card
    assert not apart.team.shares_a_card


def test_cuda_numbers_count_among_the_visible_cards():
    cards = [geforce("3090", number) for number in range(4)]
    described = machine(*visible_cards(cards, f"3,{cards[1].uuid}"), hidden=2)
    team = place(MOE, Request(tensor_parallel_size=2), described).team
    assert [plan.gpu.uuid for plan in team.plans] == [cards[3].uuid, cards[1].uuid]
    message = refusal(MOE, Request(tensor_parallel_size=4), described)
    assert "needs 4 GPUs, but only 2" in message
    assert "CUDA_VISIBLE_DEVICES hides 2" in message


@pytest.mark.parametrize(
    ("request_", "described", "words"),
    [
        (Request(tensor_parallel_size=2), machine(), "No NVIDIA GPU"),
        (Request("cuda:0,cuda:2"), with_cards("3090", "3090"), "There is no cuda:2"),
        (Request("cuda:0,cuda:1"), machine(card(), card(11, "2080", (7, 5))), "cuda:1 cannot"),
        (Request(tensor_parallel_size=2), machine(card(), card(11, "2080", (7, 5))), "7.5"),
        (Request("cuda:0,cuda:1"), machine(card(), card(8, free=0.5)), "little VRAM on cuda:1"),
        (Request("cuda:0,cuda:0", vram_gib=1), machine(card()), "512 MiB for each of its ranks"),
        (Request("cpu,cpu,cpu,cpu", split="layer"), machine(), "this model has 3"),
    ],
)
def test_a_team_that_cannot_be_formed_is_explained(request_, described, words):
    assert words in refusal(model(blocks=3), request_, described)


def test_threads_go_to_those_that_compute():
    def threads(request, processor):
        described = replace(with_cards("3060", "3060", "3060"), cpu=processor)
        return [plan.threads for plan in place(model(blocks=4), request, described).team.plans]

    def counts(request, processor):
        return [each.count for each in threads(request, processor)]

    assert counts(Request(tensor_parallel_size=3), cpu(8)) == [3, 3, 2]
    assert counts(Request("cuda:0,cuda:1", split="layer"), cpu(8)) == [8, 8]
    assert counts(Request("cpu,cpu,cpu"), cpu(2, smt=1)) == [1, 1, 1]
    assert [each.processors for each in threads(Request("cpu,cpu,cpu"), cpu(8))] == [
        (0, 2, 4),
        (6, 8, 10),
        (12, 14),
    ]


@pytest.mark.parametrize("split", ["tensor", "layer"])
def test_cpu_ranks_hold_one_copy_of_the_weights(split):
    one, four = (place(MOE, Request("cpu", None, None, 8192, n, split), machine()) for n in (1, 4))
    assert (four.ram.experts, four.ram.kv) == (one.ram.experts, one.ram.kv)
    assert four.ram.overhead == 4 * one.ram.overhead
    # Only routers and norms are repeated.
    assert one.ram.dense <= four.ram.dense < one.ram.dense + 3 * 50 * MIB
    assert (four.ram.private > 0) == (split == "tensor")
    memory = TeamMemory.allocate(MOE, four.team)
    real = sum(len(each.view()) for each in (memory.relay, memory.exchange) if each)
    assert real <= four.layout.shared_bytes < real + 2 * MIB


def test_cached_experts_need_room_for_a_copy_too():
    def copies(ram):
        team = place(MOE, Request(vram_gib=9), with_cards("3060", "3060", ram=ram)).team
        return [plan.copy_to_large_pages for plan in team.plans]

    assert copies(20) == [False, False]
    assert copies(32) == [True, True]


def test_cards_are_measured_only_where_their_speeds_decide_something():
    alike, mixed = with_cards("3090", "3090"), with_cards("3090", "3060")
    assert cards_to_measure(alike, Request())
    assert cards_to_measure(mixed, Request(tensor_parallel_size=2))
    assert not cards_to_measure(alike, Request(tensor_parallel_size=2))
    assert not cards_to_measure(with_cards("3090"), Request())
    assert not cards_to_measure(machine(card(), card(8, free=0.4)), Request())
    for devices in ("cpu,cpu", "cuda:1", "cuda:0,cuda:0"):
        assert not cards_to_measure(mixed, Request(devices))


def test_the_prediction_agrees_with_a_sum_by_hand():
    decoder = model(blocks=1, experts=0, inner=1024, kv_heads=2, vocabulary=1024)
    placement = place(decoder, Request("cuda:0,cuda:1"), with_cards("4090", "4090"))
    weights = (2 * 4096 + 2 * 256 + 3 * 1024) * 2048 * 144 / 256 + 1024 * 2048 * 210 / 256
    read = (weights + 2048 * 2 * 256 * 2) / 2 + 2 * 4 * 2048
    expected = read / (0.85 * 1008e9) + 40e-6 + 2 * 10e-6 + 50e-6
    assert placement.candidates[0].seconds == pytest.approx(expected)


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    decoder=st.builds(
        model,
        blocks=st.integers(4, 9),
        hidden=st.sampled_from([1024, 7168]),
        experts=st.sampled_from([0, 2, 8, 64]),
        inner=st.sampled_from([256, 2048, 14336]),
        kv_heads=st.sampled_from([1, 2, 8]),
        limit=st.sampled_from([100, 32768]),
        dense_first=st.integers(0, 2),
    ),
    kinds=st.lists(st.tuples(st.sampled_from(list(GEFORCES)), st.floats(1, 6)), min_size=3),
    devices=st.none() | st.lists(st.integers(0, 2), min_size=2, max_size=4) | st.integers(2, 4),
    split=st.sampled_from([None, "tensor", "layer"]),
)
def test_no_rank_exceeds_its_budget_and_every_expert_runs_once(decoder, kinds, devices, split):
    cards = [geforce(name, i, free=free) for i, (name, free) in enumerate(kinds[:3])]
    if isinstance(devices, int):
        devices = ",".join(["cpu"] * devices)
    elif devices:
        devices = ",".join(f"cuda:{index}" for index in devices)
    try:
        placement = place(decoder, Request(devices, split=split), machine(*cards, ram=256))
    except EngineError as error:
        if devices and "Too little VRAM" in str(error):
            return
        raise
    team, runs, vram = placement.team, Counter(), Counter()
    assert len({(plan.context, plan.step_tokens) for plan in team.plans}) == 1
    if team.shares:
        assert len({plan.gpu and plan.gpu.first_block for plan in team.plans}) == 1
    for rank, plan in enumerate(team.plans):
        part, gpu = team.part(decoder, rank), plan.gpu
        start, stored = (0, *team.cuts)[rank] if team.cuts else 0, part.head.weight.nbytes
        assert part.blocks
        for index, block in enumerate(part.blocks):
            leading = gpu and index < gpu.first_block
            if gpu and not leading:
                stored += sum(tensor.nbytes for tensor in block.dense_tensors())
                stored += plan.context * block.attention.kv_bytes_per_token
            if block.experts and not (leading and team.shares and rank):
                share = team.expert_shares(rank, part)[index]
                runs.update((start + index, each) for each in (*share.held, *share.on_host))
                if not leading:
                    stored += (len(share.held) + share.slots) * block.experts.bytes_each
                assert max(share.slots, share.pinned) <= len(share.on_host)
        if gpu:
            assert stored < gpu.arena_bytes
            vram[gpu.uuid] += gpu.arena_bytes + placement.vram[rank].overhead
    assert all(vram[each.uuid] <= each.free_bytes - 256 * MIB for each in cards)
    assert runs == Counter(
        (index, expert)
        for index, block in enumerate(decoder.blocks)
        for expert in range(block.experts.count if block.experts else 0)
    )

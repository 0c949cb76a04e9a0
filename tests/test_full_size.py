"""Opening and placing real models at their full size, for real users' machines."""

import os
import shutil
from dataclasses import replace

import pytest

from engine.api.opening import describe_layers, open_files
from engine.errors import EngineError
from engine.placement.footprint import all_expert_bytes
from engine.placement.planner import Request, place
from engine.placement.sizes import GIB
from engine.settings import Settings
from tests import full_size
from tests.checkpoint.test_locate import LFS_POINTER
from tests.placement.described import card, cpu, geforce, machine
from tests.setups import arguments, write_json
from tests.test_settings import EXPECTED, read

pytestmark = pytest.mark.skipif(
    not hasattr(os.stat_result, "st_blocks"), reason="truncate makes no sparse file here"
)
GB = 1e9 / GIB


def described(path, **settings):
    return describe_layers(open_files(str(path), Settings(**settings), None), Settings())


def refusal(path, **settings):
    with pytest.raises(EngineError) as caught:
        described(path, **settings)
    return str(caught.value)


def sound(decoder, request, described):
    """Every block is on the cards, and nothing passes a limit."""
    placement = place(decoder, request, described)
    layout, ram, memory = placement.layout, placement.ram, described.memory
    assert ram.dense == ram.kv == 0
    for rank, used in enumerate(placement.vram):
        assert used.experts > 0
        assert used.total <= layout.cards[rank].budget < layout.cards[rank].card.free_bytes
    assert ram.essential + max(ram.converted, layout.pinned_bytes) + 4 * GIB <= memory.available
    if described.windows:
        assert 0 < layout.pinned_bytes < 0.4 * memory.total
        assert ram.scratch + layout.pinned_bytes + layout.vram_budget < memory.commit_available
    return placement


def windows(*cards):
    """128 GB with the desktop running, and the page file that Windows makes by itself."""
    described = machine(*cards, ram=128, commit=132)
    return replace(described, memory=replace(described.memory, available=120 * GIB))


def test_r1_on_windows_stays_mapped_where_it_is_not_pinned(tmp_path):
    shards = full_size.write_r1(tmp_path, "IQ1_S", 3)
    assert 130e9 < sum(path.stat().st_size for path in shards) < 145e9
    decoder = described(shards[1])
    one = windows(geforce("4090", free=23, desktop=True))
    two = windows(geforce("5070 Ti", 0, free=15, desktop=True), geforce("5070 Ti", 1, desktop=True))
    setup = EXPECTED[1][1].placement_request()
    for request, desktop in ((setup, one), (Request(), two), (Request("cuda:0,cuda:1"), two)):
        placement = sound(decoder, request, desktop)
        assert placement.team.ranks == len(desktop.gpus.cards)
        assert placement.plan.context >= 16384
        assert placement.ram.converted == 0 and not placement.plan.copy_to_large_pages
        assert 48 * GIB < placement.layout.pinned_bytes < placement.ram.experts / 2
        assert "mapped from the files" in placement.table()


@pytest.mark.parametrize("ranks", [2, 4])
def test_r1_on_several_cards(tmp_path, ranks):
    decoder = described(full_size.write_r1(tmp_path, "IQ2_XXS", 5)[0])
    request = replace(EXPECTED[5][1], tensor_parallel_size=ranks).placement_request()
    cards = (geforce("4090", number) for number in range(ranks))
    placement = sound(decoder, request, machine(*cards, ram=256))
    heads = [part.blocks[0].attention.heads for part in placement.layout.parts]
    assert heads == [128 // ranks] * ranks
    # Each rank keeps every token's latents.
    assert {used.kv for used in placement.vram} == {8192 * 61 * 576 * 2}
    assert placement.layout.pinned_bytes == all_expert_bytes(decoder.blocks)


def test_kimi_with_converted_experts(tmp_path):
    decoder = described(full_size.write_kimi_converted(tmp_path, parts=1)[7])
    experts = all_expert_bytes(decoder.blocks)
    assert 500e9 < experts < 530e9

    a6000 = machine(card(48, "RTX A6000", (8, 6), 10752), ram=630 * GB)
    a6000 = replace(a6000, cpu=cpu(64, nodes=4))
    placement = sound(decoder, EXPECTED[2][1].placement_request(), a6000)
    assert placement.plan.gpu.resident_experts == (0, *[12] * 60)
    assert (placement.plan.step_tokens, placement.plan.threads.count) == (4096, 64)
    assert placement.vram[0].total <= 0.92 * 48 * GIB
    assert placement.layout.pinned_bytes == experts

    cards = *(geforce("3090", number) for number in range(3)), geforce("4090")
    mixed = replace(machine(*cards, ram=768), cpu=cpu(24, nodes=2))
    placement = sound(decoder, EXPECTED[3][1].placement_request(), mixed)
    held = (plan.gpu.resident_experts for plan in placement.team.plans)
    assert list(map(sum, zip(*held, strict=True))) == [0, *[4] * 60]
    assert (placement.plan.context, placement.plan.step_tokens) == (32768, 4096)
    assert sum(part.blocks[0].attention.heads for part in placement.layout.parts) == 64

    placement = place(decoder, Request(), machine(geforce("4090"), ram=384))
    assert placement.ram.total <= 380 * GIB and "read from disk" in placement.table()


def test_faults_in_r1_are_named(tmp_path):
    shards = full_size.write_r1(tmp_path / "UD-IQ1_S", "IQ1_S", 3)
    other = full_size.write_r1(tmp_path / "UD-IQ2_XXS", "IQ2_XXS", 5)
    assert f"UD-IQ1_S/{shards[0].name}, UD-IQ2_XXS/{other[0].name}" in refusal(tmp_path)
    write_json(tmp_path / "kimi" / "config.json", full_size.KIMI)
    message = refusal(shards[0], config_path=str(tmp_path / "kimi"))
    assert "config.json comes from another model" in message
    os.truncate(shards[2], 20 * 10**9)
    assert f"{shards[2]} is cut off" in refusal(shards[0])
    other[1].replace(shards[1])
    assert f"{shards[1]} does not belong" in refusal(shards[0].parent)


def test_most_faults_in_kimi_are_named_before_any_header_is_parsed(tmp_path, monkeypatch):
    shards = full_size.write_kimi(tmp_path / "base")
    experts = tmp_path / "experts"
    one_layer = full_size.KIMI | {"num_hidden_layers": 2, "n_routed_experts": 256}
    full_size.write_kimi_converted(experts, 2, one_layer)
    monkeypatch.setattr("engine.checkpoint.safetensors_set.read_safetensors_header", None)
    assert "has 256 experts, not 384" in refusal(shards[0], expert_path=str(experts))
    os.truncate(shards[60], shards[60].stat().st_size - 1)
    assert f"{shards[60]} is cut off" in refusal(shards[0])
    shards[59].write_text(LFS_POINTER)
    assert f"{shards[59]} is a Git LFS pointer" in refusal(shards[0])
    shards[61].unlink()
    assert f"lacks {shards[61].name}" in refusal(shards[0].parent)


def test_the_last_converted_shard_is_missed_though_no_name_gives_their_number(tmp_path):
    config = full_size.KIMI | {"num_hidden_layers": 2}
    first, last = full_size.write_kimi_converted(tmp_path / "experts", 2, config)
    full_size.write_kimi(tmp_path / "base", config)
    shutil.move(last, tmp_path)
    assert f"lacks {last.name}" in refusal(first)
    assert f"lacks {last.name}" in refusal(tmp_path / "base", expert_path=str(first))


def test_qwen3_vl_32b_in_exl3_fits_two_16_gb_cards_with_its_whole_context(tmp_path):
    folder = full_size.write_qwen3_vl_exl3(tmp_path)
    settings = read(*arguments(4, tmp_path))[1]
    decoder = describe_layers(open_files(str(folder), settings, None), settings)
    # The desktop takes a gigabyte of the first card.
    cards = geforce("5070 Ti", 0, free=15, desktop=True), geforce("5070 Ti", 1, free=15.7)

    placement = place(decoder, settings.placement_request(), machine(*cards, ram=32, commit=64))

    print(placement.table())
    assert decoder.vision and placement.team.shares
    assert placement.plan.context == placement.plan.kv_pages * 64 == 98304
    assert placement.ram.dense == placement.ram.kv == 0
    assert 16.1e9 < sum(used.dense for used in placement.vram) < 16.3e9
    for used, each in zip(placement.vram, placement.layout.cards, strict=True):
        assert used.kv > 4e9 and used.total <= each.budget < each.card.free_bytes

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import EngineError
from engine.kernels.ops import ExpertVectors
from engine.layers.decoder import Block
from engine.placement.machine import Driver, Software
from engine.placement.planner import Request, place
from engine.placement.sizes import GIB, MIB
from tests.placement.described import WORKING_SOFTWARE, card, hybrid, machine, model, tensor

MOE = model()
DENSE = model(blocks=64, hidden=5120, experts=0, inner=25600, kv_heads=8, limit=40960)


def refusal(decoder, request, described):
    with pytest.raises(EngineError) as caught:
        place(decoder, request, described)
    return str(caught.value)


def test_a_machine_without_a_gpu_runs_on_its_cpu_without_comment():
    placement = place(MOE, Request(), machine())
    plan = placement.plan
    assert (plan.gpu, plan.context, plan.step_tokens, plan.environment) == (None, 32768, 512, {})
    assert placement.notes == ()
    assert placement.ram.kv == 3 * GIB  # 48 layers x 2 x 4 heads x 128 x 2 bytes x 32,768
    assert "Context 32,768 of 262,144 tokens, 8 threads" in placement.table()


def test_the_gpu_takes_the_dense_part_and_an_even_share_of_experts():
    placement = place(MOE, Request(vram_gib=8, context=16384), machine(card()))
    gpu = placement.plan.gpu
    assert gpu.first_block == 0
    assert max(gpu.resident_experts) - min(gpu.resident_experts) <= 1
    assert 8 * GIB - 3 * MIB < placement.vram[0].total <= 8 * GIB
    assert placement.ram.dense == placement.ram.kv == 0
    assert placement.plan.step_tokens == 8192
    assert f"caching at least {sum(gpu.resident_experts):,} of 6,144 experts" in placement.table()


@pytest.mark.parametrize("request_", [Request("cpu"), Request()])
def test_biases_and_convolutions_count_as_the_float32_that_they_are_loaded_as(request_):
    def dense_bytes(format):
        decoder = hybrid(blocks=1)
        delta, mixture = decoder.blocks[0].attention, decoder.blocks[0].feed_forward
        taps = tuple(tensor(*each.shape, format=format) for each in delta.convolutions)
        biases = ExpertVectors(*(tensor(512, size, format=format) for size in (512, 512, 2048)))
        mixture = replace(mixture, experts=replace(mixture.experts, vectors=biases))
        block = Block(replace(delta, convolutions=taps), mixture)
        placement = place(replace(decoder, blocks=(block,)), request_, machine(card()))
        return [used.dense for used in (placement.ram, *placement.vram)]

    assert dense_bytes("BF16") == dense_bytes("F32")


def test_a_model_that_fits_is_on_the_gpu_whole():
    placement = place(MOE, Request(), machine(card(32)))
    assert placement.plan.gpu.resident_experts == (128,) * 48
    assert placement.ram.experts == 0
    assert not placement.plan.copy_to_large_pages


def test_the_first_blocks_move_to_the_cpu_when_vram_is_short():
    placement = place(DENSE, Request(), machine(card(12)))
    first = placement.plan.gpu.first_block
    assert 0 < first < 64
    block = sum(tensor.nbytes for tensor in DENSE.blocks[first - 1].dense_tensors())
    assert (
        placement.layout.cards[0].budget - placement.vram[0].total
        < block + placement.ram.kv / first + 8 * MIB
    )


def test_the_automatic_context_shrinks_with_vram_and_with_the_model():
    contexts = [place(MOE, Request(), machine(card(gib))).plan.context for gib in (24, 10, 4)]
    assert contexts == [32768, 16384, 4096]
    assert place(model(limit=1000), Request(), machine()).plan.context == 1000


def test_a_desktop_keeps_more_vram_than_a_headless_card():
    desktop = place(MOE, Request(), machine(card(12, free=10, desktop=True)))
    headless = place(MOE, Request(), machine(card(12, free=10)))
    assert desktop.vram[0].total <= 9 * GIB < headless.vram[0].total < 10 * GIB


def test_a_budget_past_free_vram_is_lowered_with_a_note():
    placement = place(MOE, Request(vram_gib=24), machine(card(12, free=10)))
    assert placement.vram[0].total < 10 * GIB
    assert "more than the 10.0 GiB free" in placement.table()


def test_the_roomiest_usable_card_wins_and_the_worker_sees_only_it():
    old = card(32, "V100", (7, 0))
    cards = old, card(8, "RTX 4060"), card(24, "RTX 3090", cores=10496), card(24, free=23.5)
    placement = place(MOE, Request(tensor_parallel_size=1), machine(*cards))
    assert placement.plan.environment == {"CUDA_VISIBLE_DEVICES": cards[3].uuid}
    assert placement.plan.gpu.index == 0
    assert "cuda:3" in placement.table()
    assert place(MOE, Request("cuda:1"), machine(*cards)).plan.gpu.uuid == cards[1].uuid


@pytest.mark.parametrize("request_", [Request("cpu"), Request(vram_gib=0)])
def test_the_gpu_can_be_declined(request_):
    placement = place(MOE, request_, machine(card()))
    assert placement.plan.gpu is None
    assert placement.notes == ()


@pytest.mark.parametrize(
    ("described", "words"),
    [
        (
            machine(card(), commit=80, software=Software("2.13.0+cpu", None, "3.7.0")),
            'without CUDA. Fix: uv pip install --torch-backend=cu128 "torch==2.11.0+cu128" '
            '"triton-windows==3.6.*"',
        ),
        (machine(card(), software=Software()), "torch is not installed"),
        (machine(card(), software=Software("2.13.0", (13, 0))), '"triton==3.7.*"'),
        (machine(card(), software=replace(WORKING_SOFTWARE, has_c_compiler=False)), "C compiler"),
        (machine(card(), driver=Driver("520.61", (11, 8))), "goes only up to 11.8"),
        (machine(card(11, "RTX 2080 Ti", (7, 5))), "compute capability 7.5"),
        (
            machine(card(32, "RTX 5090", (12, 0)), software=Software("2.11.0", (12, 6), "3.6.0")),
            "needs CUDA 12.8",
        ),
        (machine(card(free=0.5)), "Too little VRAM on cuda:0"),
    ],
)
def test_an_unusable_gpu_is_a_note_unless_it_was_asked_for(described, words):
    placement = place(MOE, Request(), described)
    assert placement.plan.gpu is None
    assert words in placement.table()
    assert words in refusal(MOE, Request("cuda"), described)


def test_a_missing_card_is_explained():
    assert "No NVIDIA GPU" in refusal(MOE, Request("cuda"), machine())
    assert "CUDA_VISIBLE_DEVICES" in refusal(MOE, Request("cuda"), machine(hidden=1))
    assert "Choose from cuda:0 (RTX 4090)" in refusal(MOE, Request("cuda:1"), machine(card()))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"devices": "cuda:0,cpu"}, "mixes the CPU with GPUs"),
        ({"devices": "cuda,cuda"}, "each card's number"),
        ({"devices": "cuda:0,"}, "a list such as"),
        ({"devices": "cpu," * 99 + "cpu"}, "32 at most"),
        ({"tensor_parallel_size": 0}, "from 1 to 32"),
        ({"tensor_parallel_size": 10**30}, "from 1 to 32"),
        ({"tensor_parallel_size": 2, "devices": "cuda:0"}, "Make them agree"),
        ({"tensor_parallel_size": 1, "devices": "cpu,cpu"}, "Make them agree"),
        ({"tensor_parallel_size": 2, "vram_gib": 0}, "declines them"),
        ({"split": "row"}, "tensor or layer"),
        ({"devices": "gpu"}, "cpu, cuda or cuda:N"),
        ({"devices": "cuda:-1"}, "cpu, cuda or cuda:N"),
        ({"threads": 0}, "--threads"),
        ({"vram_gib": float("nan")}, "--vram-gib"),
        ({"vram_gib": float("inf")}, "--vram-gib"),
        ({"context": 0}, "--context"),
        ({"context": 200, "kv_tokens": 100}, "does not fit in --kv-tokens"),
        ({"vram_share": 92}, "--vram-share"),
        ({"vram_share": float("nan")}, "--vram-share"),
        ({"step_tokens": -1}, "--step-tokens"),
        ({"max_running": 0}, "--max-running"),
        ({"gpu_experts": -1}, "--gpu-experts"),
        ({"thread_pools": 0}, "--thread-pools"),
    ],
)
def test_bad_flags_are_refused(flags, words):
    with pytest.raises(EngineError, match=words):
        Request(**flags)


def test_a_context_past_the_models_limit_is_refused():
    assert "--context 40960 or less" in refusal(DENSE, Request(context=40961), machine())


def test_requests_share_the_kv_and_each_keeps_to_the_context():
    def tokens(decoder=MOE, **flags):
        plan = place(decoder, Request(**flags), machine()).plan
        return plan.context, plan.kv_pages * 64

    assert tokens(context=4096, kv_tokens=16384) == (4096, 16384)
    assert tokens(kv_tokens=16384) == (16384, 16384)
    assert tokens(model(limit=1000), kv_tokens=16384) == (1000, 16384)
    message = refusal(MOE, Request(context=4096, kv_tokens=10**6), machine(ram=8))
    assert re.search(r"KV for 1,000,000 tokens.* --kv-tokens \d+ would fit", message)


def test_a_share_of_vram_is_of_the_whole_card_and_keeps_the_reserve():
    def budget(share):
        described = machine(card(16, free=14, desktop=True))
        return place(MOE, Request(vram_share=share), described).layout.cards[0].budget

    assert (budget(0.5), budget(0.98)) == (8 * GIB, 13 * GIB)


def test_a_step_has_the_length_asked_for_if_that_fits():
    def step(tokens, *cards):
        placement = place(MOE, Request(context=32768, step_tokens=tokens), machine(*cards))
        return placement.plan.step_tokens, "do not fit in VRAM" in placement.table()

    assert step(100) == step(100, card(8)) == (100, False)
    assert step(4096) == step(4096, card(8)) == (4096, False)
    tokens, noted = step(32768, card(6))
    assert noted and tokens <= 8192


def test_a_limit_on_a_layers_experts_holds_for_all_cards_together():
    cards = card(24, "a"), card(24, "b")
    placement = place(MOE, Request(gpu_experts=6, tensor_parallel_size=2), machine(*cards))
    assert [plan.gpu.resident_experts for plan in placement.team.plans] == [(3,) * 48] * 2
    assert "--gpu-experts 6 leaves" in placement.table()


def test_too_little_ram_names_the_longest_context_that_fits():
    small = machine(ram=8)
    message = refusal(MOE, Request(context=200_000), small)
    longest = int(re.search(r"--context (\d+) would fit", message)[1])
    assert place(MOE, Request(context=longest), small).plan.context == longest
    assert "Too little RAM" in refusal(MOE, Request(context=longest + 64), small)


def test_a_dense_part_larger_than_ram_is_refused():
    assert "smaller quantisation" in refusal(DENSE, Request(), machine(ram=8))


def test_the_commit_limit_binds_kv_and_copies_but_not_mapped_weights():
    assert place(MOE, Request(), machine(commit=64)).plan.copy_to_large_pages
    assert not place(MOE, Request(), machine(commit=8)).plan.copy_to_large_pages
    assert "page file" in refusal(MOE, Request(context=100_000), machine(commit=8))


def test_the_automatic_context_yields_to_the_commit_limit():
    assert place(MOE, Request(), machine(commit=2)).plan.context == 16384


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    decoder=st.builds(
        model,
        blocks=st.integers(1, 12),
        hidden=st.sampled_from([1024, 7168]),
        experts=st.sampled_from([0, 8, 64, 384]),
        inner=st.sampled_from([768, 2048, 14336]),
        kv_heads=st.sampled_from([1, 8, 32]),
        limit=st.sampled_from([100, 8192, 262144]),
        dense_first=st.integers(0, 2),
    ),
    ram=st.floats(1, 128),
    commit=st.none() | st.floats(1, 128),
    free=st.floats(0.5, 24),
    vram_gib=st.none() | st.floats(0.5, 24),
    context=st.none() | st.integers(1, 262144),
)
def test_a_plan_never_exceeds_its_budgets(decoder, ram, commit, free, vram_gib, context):
    context = context and min(context, decoder.max_context)
    described = machine(card(free=free), ram=ram, commit=commit)
    try:
        placement = place(decoder, Request(vram_gib=vram_gib, context=context), described)
    except EngineError as error:
        if advice := re.search(r"--context (\d+) would fit", str(error)):
            place(decoder, Request(vram_gib=vram_gib, context=int(advice[1])), described)
        return
    plan, gpu = placement.plan, placement.plan.gpu
    assert plan.context == (context or min(plan.context, decoder.max_context))

    def dense_and_kv(blocks):
        weights = sum(tensor.nbytes for block in blocks for tensor in block.dense_tensors())
        return weights + plan.context * sum(block.attention.kv_bytes_per_token for block in blocks)

    split = gpu.first_block if gpu else len(decoder.blocks)
    assert dense_and_kv(decoder.blocks[:split]) <= placement.ram.essential <= ram * GIB
    assert placement.ram.scratch <= (commit or ram) * GIB
    if plan.paged_share is not None:
        assert placement.ram.total <= min(ram, commit or ram) * GIB - 256 * MIB
    elif plan.copy_to_large_pages:
        assert placement.ram.total <= 0.75 * min(ram, commit or ram) * GIB
    if gpu is None:
        return
    if gpu.pinned_bytes:
        locked = gpu.pinned_bytes + placement.ram.essential
        assert locked + 4 * GIB <= ram * GIB
        assert commit is None or gpu.pinned_bytes < min(0.4 * ram, commit) * GIB
    assert not any(gpu.resident_experts[:split])
    pairs = zip(decoder.blocks[split:], gpu.resident_experts[split:], strict=True)
    layers = [(block.experts, count) for block, count in pairs if block.experts]
    stored = dense_and_kv(decoder.blocks[split:]) + decoder.head.weight.nbytes
    stored += sum(count * experts.bytes_each for experts, count in layers)
    assert stored + 300 * MIB < placement.vram[0].total <= min(free, vram_gib or free) * GIB
    assert stored < gpu.arena_bytes <= placement.vram[0].total - placement.vram[0].overhead
    left = placement.layout.cards[0].budget - placement.vram[0].total
    for experts, count in layers:
        assert count == experts.count or (count < experts.count and left < experts.bytes_each)

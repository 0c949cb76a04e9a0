"""Quantised KV in whole models: its flags, its place in the plan, and its reuse."""

import re
from dataclasses import replace

import numpy as np
import pytest

from engine import Engine, EngineError, Settings
from engine.kernels.cache_mode import CacheMode
from engine.layers.cache_modes import read_cache_mode, with_cache_mode
from engine.placement.planner import Request, place
from engine.placement.team import Team
from engine.runtime.fingerprint import fingerprint
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from tests.placement.described import geforce, machine, model
from tests.runtime.test_reuse import PLAN, A, B, as_row, cold, decoder_of
from tests.test_settings import read
from tests.tiny_models import VOCABULARY_SIZE, tiny_model


@pytest.mark.parametrize(
    ("line", "bits"),
    [
        ("", (16, 16)),
        ("--cache-mode 6,4", (6, 4)),
        ("--cache_mode Q6", (6, 6)),
        ("--cache-mode FP16", (16, 16)),
        ("--cache-mode 16,2", (16, 2)),
        ("-ctk q8_0 -ctv iq4_nl", (8, 4)),
        ("--cache-type-v q5_1", (16, 5)),
        ("--kv-cache-dtype fp8_e4m3", (8, 8)),
        ("--kv-cache-dtype auto", (16, 16)),
    ],
)
def test_spellings(line, bits):
    assert read_cache_mode(read(*line.split())[1].cache_mode) == CacheMode(*bits)


@pytest.mark.parametrize("text", ["", "1", "9,4", "4,", "4,4,4", "f32", "-4", "4.5", "q" * 9999])
def test_other_modes_are_refused(text):
    with pytest.raises(EngineError, match="from 2 to 8"):
        read_cache_mode(text)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_next"])
def test_more_bits_come_closer_and_take_the_planned_room(tmp_path, family):
    decoder = decoder_of(tiny_model(family).write_safetensors(tmp_path))
    step, plan = [Span(A[:48], 0, [0], 48)], replace(PLAN, step_outputs=48)
    exact, errors = ModelRunner(decoder, plan).step(step), []
    digests = {fingerprint(decoder, Team((plan,)))}
    for bits in 2, 5, 8:
        rounded = with_cache_mode(decoder, CacheMode(bits, bits))
        runner = ModelRunner(rounded, plan)
        # A few tokens go to other experts, however fine the rounding.
        errors.append(np.median(np.std(runner.step(step) - exact, 1)) / exact.std())
        digests.add(fingerprint(rounded, Team((plan,))))
        planned = 64 * sum(block.attention.kv_bytes_per_token for block in rounded.blocks)
        assert runner.page_bytes == planned
    assert errors[0] > 3 * errors[1] > 9 * errors[2] > 0
    assert errors[2] < 0.03
    assert len(digests) == 4


def test_two_ranks_restore_it_from_ram_and_disk_but_never_for_another_mode(tmp_path):
    path = tiny_model().write_gguf(tmp_path / "m.gguf")
    folder, answers = str(tmp_path / "cache"), []
    settings = Settings("cpu,cpu", 2, context=384, cache_dir=folder, cache_ram_gib=1)

    def cached(mode, *prompts):
        with Engine(path, replace(settings, cache_mode=mode)) as engine:
            for prompt in prompts:
                stream = engine.generate(prompt, max_tokens=1, logprobs=VOCABULARY_SIZE)
                stream.read()
                answers.extend([as_row(stream.logprobs[0])] * (prompt == A))
                yield stream.usage.cached_tokens

    assert [*cached("6,4", A, B, A), *cached("4,6", B), *cached("6,4", A)] == [0, 0, 299, 0, 299]
    alone = cold(with_cache_mode(decoder_of(path), CacheMode(6, 4)), A)
    for answer in answers:
        assert np.std(answer - alone) < 0.02 * alone.std()


def test_a_refusal_names_a_mode_that_fits():
    decoder, request, small = model(), Request(context=100_000), machine(ram=8)
    with pytest.raises(EngineError, match=r"--context \d+ would fit") as refusal:
        place(decoder, request, small)
    mode = read_cache_mode(re.search(r"--cache-mode (\d,\d)", str(refusal.value))[1])
    assert f"cache mode {mode}," in place(with_cache_mode(decoder, mode), request, small).table()


def test_a_note_names_a_mode_that_keeps_all_blocks_on_the_card():
    decoder, request, pc = model(), Request(context=200_000), machine(geforce("3060"))
    mode = read_cache_mode(re.search(r"mode (\d,\d)", place(decoder, request, pc).table())[1])
    placement = place(with_cache_mode(decoder, mode), request, pc)
    assert not placement.layout.on_cpu(0)
    assert "--cache-mode" not in placement.table()


def test_a_block_that_is_added_later_gets_the_mode_too():
    """As the prediction head is."""
    plain, mode = model(blocks=2), CacheMode(6, 4)
    mixed = replace(plain, blocks=(with_cache_mode(plain, mode).blocks[0], plain.blocks[1]))
    assert [block.attention.cache for block in with_cache_mode(mixed, mode).blocks] == [mode] * 2

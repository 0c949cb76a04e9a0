"""Whole models give the same logits with their experts read on demand."""

from dataclasses import replace

import numpy as np
import pytest

from engine import Engine, EngineError, Settings
from engine.kernels.cpu import CpuOps
from engine.kernels.ops import ExpertShare
from engine.kernels.paging import LEAST_SLOTS
from engine.layers.deferral import defer_experts
from engine.models import build_decoder
from engine.native import native
from engine.placement import paging
from engine.placement.sizes import GIB
from engine.placement.team import Team
from engine.runtime.ram_watch import RamWatch
from tests.formats.test_models import CASES, FAMILIES
from tests.models.test_ranks import PLAN, load, logits  # noqa: F401
from tests.tiny_models import tiny_model

PAGED = replace(PLAN, paged_share=0.3)


@pytest.mark.parametrize(
    "split", [{}, {"shares": (2.0, 1.0)}, {"cuts": (1,)}], ids=["alone", "tensor", "layer"]
)
def test_ranks_give_the_same_bits(logits, tmp_path, split):  # noqa: F811
    decoder = defer_experts(load(tmp_path, "qwen3_moe", num_experts=24), 1)
    paged, whole = (Team((plan,) * (1 + len(split)), **split) for plan in (PAGED, PLAN))
    np.testing.assert_array_equal(logits(decoder, paged), logits(decoder, whole))


@pytest.mark.parametrize("case", ["deepseek-fp8", "kimi-int4", "deepseek-amxint8"])
def test_rearranged_formats_give_the_same_bits(logits, tmp_path, case):  # noqa: F811
    family, write = CASES[case]
    sizes = FAMILIES[family] | {"n_routed_experts": 7, "moe_intermediate_size": 256}
    decoder = build_decoder(write(tiny_model(family, **sizes), tmp_path / "model")[0])
    assert not decoder.blocks[-1].experts.gate[0].in_place
    np.testing.assert_array_equal(logits(decoder, Team((PAGED,))), logits(decoder, Team((PLAN,))))


def test_an_engine_with_little_ram_pages_by_itself_and_reports_a_changed_file(
    tmp_path, monkeypatch
):
    path = tiny_model("qwen3_moe", num_experts=64).write_gguf(tmp_path / "m.gguf")
    settings = Settings("cpu", 1, context=128)

    def reply(engine, first=0):
        stream = engine.generate(list(range(first, first + 30)), temperature=0, max_tokens=20)
        stream.read()
        return stream.tokens

    with Engine(path, settings) as engine:
        expected, ram = reply(engine), engine.placement.ram
    monkeypatch.setenv("WINDLASS_RAM_GIB", str((ram.essential + ram.experts / 4) / GIB))
    monkeypatch.setattr(paging, "spare_bytes", lambda available: 0)
    monkeypatch.setattr("engine.measurement.survey.Calibration.ram", lambda *_: {})
    with Engine(path, settings) as engine:
        assert "read from disk" in engine.placement.table()
        assert "assumed" not in engine.placement.table()
        assert reply(engine) == expected
        with path.open("ab") as file:
            file.write(b"more")
        with pytest.raises(EngineError, match=r"Cannot read .*m\.gguf: it has changed"):
            reply(engine, 100)


def test_the_cache_yields_to_kv_steps_and_other_programs(tmp_path):
    experts = load(tmp_path, "qwen3_moe", num_experts=48).blocks[0].experts
    plan = replace(PLAN, paged_share=0.5, kv_loan=0.25, step_loan=0.25)
    cpu = CpuOps(1, paged_share=plan.most_paged_share)
    cpu.expert_bank(experts, 2, ExpertShare(range(48)))
    pager, watch = cpu.pager, RamWatch(cpu.pager, plan, ranks=1)
    slot = sum(native.UnbufferedFile.room_for(experts.bytes_each // 3) for _ in range(3))
    slots = pager.capacity // slot

    def slots_after(change):
        change()
        return pytest.approx(pager.cache.bytes_in_use / slot, abs=1)

    assert slots_after(lambda: watch.look(64 * GIB)) == slots
    assert slots_after(lambda: watch.make_room(pages=plan.kv_pages)) == 0.75 * slots
    assert slots_after(lambda: watch.make_room(tokens=plan.step_tokens)) == 0.5 * slots
    assert slots_after(lambda: watch.look(0)) == LEAST_SLOTS

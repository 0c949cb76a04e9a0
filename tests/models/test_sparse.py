"""What models with an indexer have beyond the shared tests: settings, and blocks that share."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.hosts.division import divide_blocks, make_offer
from engine.layers.indexer import NO_INDEXER, Indexer, SharedSelection
from engine.models import build_decoder
from engine.placement.plan import Plan, ThreadPlan
from engine.placement.planner import Request, place
from engine.placement.team import layer_part
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span
from tests.placement import described
from tests.placement.described import geforce, machine
from tests.tiny_models import tiny_model

PLAN = Plan(64, ThreadPlan(1), step_tokens=64, step_outputs=64)


def build(path):
    return build_decoder(open_checkpoint(str(path)))


def selecting(decoder):
    return "".join("F" if isinstance(block.indexer, Indexer) else "S" for block in decoder.blocks)


def test_selection_changes_nothing_until_there_are_too_many_keys(tmp_path):
    sparse = build(tiny_model("glm_moe_dsa").write_gguf(tmp_path / "m.gguf"))
    blocks = (replace(b, attention=replace(b.attention, indexer=NO_INDEXER)) for b in sparse.blocks)
    logits = [
        ModelRunner(decoder, PLAN).step([Span(range(60), 0, [0], 60)]).copy()
        for decoder in (sparse, replace(sparse, blocks=tuple(blocks)))
    ]
    changes = np.abs(logits[0] - logits[1]).max(axis=1)
    assert changes[:40].max() < 0.01 < changes[41:].min()


@pytest.mark.parametrize(
    "settings",
    [
        {"indexer_types": ["full", "full", "shared"]},
        {"index_topk_pattern": "FFS"},
        {"index_topk_freq": 2, "index_skip_topk_offset": 2},
    ],
)
def test_every_way_to_say_which_layers_select(tmp_path, settings):
    model = tiny_model("glm_moe_dsa")
    del model.config["index_topk_freq"]
    model.config |= settings
    assert selecting(build(model.write_safetensors(tmp_path))) == "FFS"


@pytest.mark.parametrize(("context", "expected"), [(202752, "FFFFFFF"), (1 << 20, "FFFSSSF")])
def test_early_gguf_files_are_told_apart_by_their_context(tmp_path, context, expected):
    model = tiny_model("deepseek_v32", num_hidden_layers=7, max_position_embeddings=context)
    model.config["model_type"] = "glm_moe_dsa"
    assert selecting(build(model.write_gguf(tmp_path / "m.gguf"))) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"indexer_types": ["shared", "full", "full"]}, "begin with 'full'"),
        ({"indexer_types": ["full", "full"]}, "for 3 layers"),
        ({"indexer_types": ["full", {}, "sometimes"]}, "should say 'full' or 'shared'"),
        ({"index_skip_topk_offset": 0}, "leaves the first layer with no indexer"),
        ({"index_topk_pattern": "FFF"}, r"lacks the tensor \S*2.self_attn.indexer"),
        ({"index_topk_pattern": "FSS"}, r"no place: '\S*1.self_attn.indexer"),
        ({"index_head_dim": 48}, "index_head_dim = 48 is not supported"),
        ({"index_n_heads": 129}, "up to 128 heads"),
        ({"index_topk": 0}, "index_topk = 0 should be"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, settings, message):
    model = tiny_model("glm_moe_dsa")
    model.config |= settings
    with pytest.raises(EngineError, match=message):
        build(model.write_safetensors(tmp_path))


def test_a_device_never_runs_a_block_without_its_selection(tmp_path):
    decoder = build(tiny_model("glm_moe_dsa").write_gguf(tmp_path / "m.gguf"))
    with pytest.raises(EngineError, match="what an earlier one selects"):
        ModelRunner(layer_part(decoder, (2,), 1), PLAN)


def test_placements_keep_blocks_that_share_a_selection_together(tmp_path):
    indexer = build(tiny_model("glm_moe_dsa").write_gguf(tmp_path / "m.gguf")).blocks[0].indexer
    dense = described.model(blocks=50, hidden=7168, experts=8, inner=256)
    blocks = (
        replace(
            b, attention=replace(b.attention, indexer=SharedSelection(40) if i % 7 else indexer)
        )
        for i, b in enumerate(dense.blocks)
    )
    decoder, cards = replace(dense, blocks=tuple(blocks)), (geforce("3060"), geforce("4090"))
    cuts = [
        place(decoder, Request(vram_gib=2.5), machine(cards[0])).plan.gpu.first_block,
        *place(decoder, Request("cuda:0,cuda:1", split="layer"), machine(*cards)).team.cuts,
        *place(decoder, Request("cpu,cpu,cpu", split="layer"), machine()).team.cuts,
    ]
    offers = [make_offer(decoder, Request(), each, 3) for each in [machine()] * 3]
    cuts += accumulate(divide_blocks(decoder, Request(), offers)[:-1])
    assert len(cuts) == 6
    assert all(cut > 0 and cut % 7 == 0 for cut in cuts), cuts

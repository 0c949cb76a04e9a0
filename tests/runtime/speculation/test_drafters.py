"""Prediction heads and draft models, from their files to the replies."""

import copy
import threading
from dataclasses import replace

import numpy as np
import pytest

from engine.api.drafting import with_drafter
from engine.checkpoint import open_checkpoint
from engine.errors import EngineError
from engine.kernels.reference import relative_error
from engine.models import build_decoder
from engine.placement.planner import Request as Wishes
from engine.placement.planner import place
from engine.placement.team import Team
from engine.runtime.relay import TeamMemory
from engine.runtime.requests import Request, Sampling
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots
from engine.settings import Settings
from tests.placement.described import geforce, machine
from tests.runtime.speculation.test_tiny_models import PLAN, replies, scheduler_for
from tests.tiny_heads import FAMILIES, tiny_head
from tests.tiny_models import tiny_model

TOKENS = np.random.default_rng(0).integers(256, size=24).tolist()


def describe(path, **settings):
    checkpoint = open_checkpoint(str(path))
    return with_drafter(build_decoder(checkpoint), checkpoint, Settings(**settings), None)


def head_logits(runner, tokens=TOKENS, first=20):
    """For the rows from `first`: one after a long span, and the others in one small step."""
    runner.step([Span(tokens[:-1], 0, [1], 1, StateSlots(0, 1))])
    head = runner.drafter
    hidden = head.model_hidden()[: len(tokens) - 1].copy()
    head.step([Span(tokens[1 : first - 1], 0, [1], 0)], hidden[: first - 2])
    one = head.step(
        [Span(tokens[first - 1 : first + 2], first - 2, [1], 1)], hidden[first - 2 : first + 1]
    )
    found = [one.logits.copy()]
    rest = head.step([Span(tokens[first + 2 :], first + 1, [1], 2)], hidden[first + 1 :])
    found.append(rest.logits.copy())
    again = head.step([Span([5], len(tokens) - 1, [1], 1)], rest.hidden[-1:].copy())
    return np.vstack([*found, again.logits])


def reference_logits(tiny, folder):
    """The longer model, with transformers' own joining layer before its last block."""
    from transformers.modeling_layers import MtpLayer

    from tests.models.oracle import load_reference, torch

    model = load_reference(tiny.longer.write_safetensors(folder))
    body, own = model.model, {name: torch.tensor(each) for name, each in tiny.own.items()}
    final, body.norm.weight.data = copy.deepcopy(body.norm), own.pop("shared_head.norm")
    join = MtpLayer(model.config, lambda *_: lambda x, **_: x, type(final), 0, use_post_norm=False)
    join.load_state_dict({f"{name}.weight": each for name, each in own.items()})
    following, guessed = torch.tensor([[*TOKENS[1:], 5]]), []

    def joined(layer, inputs):
        hidden = final(inputs[0])
        if guessed:  # the last row goes on from the head's own state
            hidden[:, -1] = guessed[0]
        return (join(body.embed_tokens(following), hidden, None, None, None, None), *inputs[1:])

    body.layers[-1].register_forward_pre_hook(joined)
    with torch.no_grad():
        guessed.append(body(torch.tensor([TOKENS])).last_hidden_state[:, -2])
        return model(torch.tensor([TOKENS])).logits[0, 20:].numpy()


def assert_agree(found, expected, tolerance=0.005):
    assert max(relative_error(*rows) for rows in zip(found, expected, strict=True)) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_matches_transformers_from_either_container(tmp_path, family):
    pytest.importorskip("transformers")
    tiny = tiny_head(family)
    expected = reference_logits(tiny, tmp_path / "longer")
    for path in (
        tiny.model.write_safetensors(tmp_path / "tiny"),
        tiny.write_gguf(tmp_path / "t.gguf"),
    ):
        assert_agree(head_logits(ModelRunner(describe(path), PLAN)), expected)


def team_runner(decoder, team):
    memory = TeamMemory.allocate(decoder, team)
    for rank in range(1, team.ranks):
        threading.Thread(
            target=lambda rank=rank: ModelRunner(decoder, team, None, rank, memory).follow(),
            daemon=True,
        ).start()
    return ModelRunner(decoder, team, None, 0, memory)


@pytest.mark.parametrize("division", [{"shares": (1.0, 1.0)}, {"cuts": (1,)}, {"cuts": (1, 2)}])
def test_ranks_give_one_ranks_guesses(tmp_path, division):
    decoder = describe(tiny_head("glm4_moe").write_gguf(tmp_path / "tiny.gguf"))
    ranks = 1 + len(division.get("cuts", [0]))
    runner = team_runner(decoder, Team((PLAN,) * ranks, **division))
    assert_agree(head_logits(runner), head_logits(ModelRunner(decoder, PLAN)))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_a_head_leaves_greedy_text_unchanged(tmp_path, family):
    path = tiny_head(family, talkative=True).write_gguf(tmp_path / "tiny.gguf")
    requests = [Request(tuple(TOKENS[:length] * 3), Sampling(0), 50) for length in (23, 5)]
    found = []
    for plan in replace(PLAN, draft_tokens=0), PLAN:
        decoder = describe(path, draft_tokens=plan.draft_tokens)
        scheduler = scheduler_for(ModelRunner(decoder, plan), plan)
        found.append(replies(scheduler, *requests) + replies(scheduler, requests[0]))
    assert found[0] == found[1]
    assert decoder.predicts
    assert scheduler.statistics().totals.drafted_tokens > 10


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_that_drafts_for_itself_is_right_after_its_pages_return_from_ram(tmp_path, ranks):
    path = tiny_model("qwen3_moe").write_gguf(tmp_path / "tiny.gguf")
    decoder, plan = describe(path, draft_model=str(path)), replace(PLAN, context=128)
    team = Team((plan,) * ranks, cuts=(1,) * (ranks - 1))
    runner = team_runner(decoder, team) if ranks > 1 else ModelRunner(decoder, plan)
    scheduler = scheduler_for(runner, plan)
    first, other = (
        Request(tuple(tokens * 3), Sampling(seed=0), 40) for tokens in (TOKENS, TOKENS[::-1])
    )
    found = [replies(scheduler, each) for each in (first, other, first)]
    totals = scheduler.statistics().totals
    assert found[0] == found[2]
    assert totals.cached_tokens == 71
    assert totals.accepted_tokens > max(80, 0.9 * totals.drafted_tokens)


def test_the_plan_has_room_for_either_drafter(tmp_path):
    path, card = tiny_head("glm4_moe").write_gguf(tmp_path / "tiny.gguf"), geforce("4090")
    options = {"draft_head": False}, {}, {"draft_model": str(path)}
    for wishes in Wishes(devices="cpu"), Wishes():
        plans = [place(describe(path, **each), wishes, machine(card)) for each in options]
        sizes = [each.vram[0] if each.vram else each.ram for each in plans]
        assert [each.kv / sizes[0].kv for each in sizes] == [1, 1.5, 2]
        assert sizes[0].dense < sizes[1].dense < sizes[2].dense


def test_a_partial_head_is_left_out_unless_it_is_asked_for(tmp_path):
    tiny = tiny_head("glm4_moe")
    del tiny.own["hnorm"]
    path = tiny.write_gguf(tmp_path / "tiny.gguf")
    assert len(describe(path).blocks) == 2
    with pytest.raises(EngineError, match="has none that Windlass can run"):
        describe(path, draft_head=True)


def test_unfit_draft_models_and_flags_are_refused(tmp_path):
    tiny = tiny_model("llama")
    path = str(tiny.write_gguf(tmp_path / "tiny.gguf"))
    tokens = tiny.gguf_metadata()["tokenizer.ggml.tokens"]
    tokens[:256] = reversed(tokens[:256])
    other = tiny.write_gguf(tmp_path / "other.gguf", metadata={"tokenizer.ggml.tokens": tokens})
    hybrid = tiny_model("qwen3_next").write_gguf(tmp_path / "hybrid.gguf")
    for complaint, settings in {
        "another vocabulary": {"draft_model": str(other)},
        "cannot be taken back": {"draft_model": str(hybrid)},
        "with --draft-tokens 0": {"draft_model": path, "draft_tokens": 0},
        "with --draft-head": {"draft_model": path, "draft_head": True},
        "with --machines": {"draft_model": path, "machines": "127.0.0.1,127.0.0.2"},
    }.items():
        with pytest.raises(EngineError, match=complaint):
            describe(path, **settings)

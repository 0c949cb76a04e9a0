"""Prediction heads and draft models, from their files to the replies."""

import copy
from dataclasses import replace
from itertools import zip_longest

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
from engine.runtime.requests import Request, Sampling
from engine.runtime.runner import ModelRunner
from engine.runtime.speculation import follower
from engine.runtime.speculation.follower import Follower
from engine.runtime.step import Span, StateSlots
from engine.settings import Settings
from tests.placement.described import geforce, machine
from tests.runtime.speculation.test_tiny_models import PLAN, replies, scheduler_for
from tests.threaded_team import threaded_team
from tests.tiny_heads import FAMILIES, GLM, QWEN, V4, tiny_head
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
    head.step([Span(tokens[1 : first - 1], 0, [1], 0, StateSlots(0, 1))], hidden[: first - 2])
    span = Span(tokens[first - 1 : first + 2], first - 2, [1], 1, StateSlots(1, 0))
    found = [head.step([span], hidden[first - 2 : first + 1]).logits.copy()]
    span = Span(tokens[first + 2 :], first + 1, [1], 2, StateSlots(0, 1))
    rest = head.step([span], hidden[first + 1 :])
    found.append(rest.logits.copy())
    again = head.step(
        [Span([5], len(tokens) - 1, [1], 1, StateSlots(1, 0))], rest.hidden[-1:].copy()
    )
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
        hidden = final(inputs[0].mean(2) if inputs[0].dim() == 4 else inputs[0])
        if guessed:  # the last row goes on from the head's own state
            hidden[:, -1] = guessed[0]
        hidden = join(body.embed_tokens(following), hidden, None, None, None, None)
        return (hidden[:, :, None] if inputs[0].dim() == 4 else hidden, *inputs[1:])

    def plain_sum(stream):
        return torch.ones(1, 1, 1), torch.ones(1, 1, 1, 1), stream[:, :, 0]

    if tiny.longer.config["model_type"] == GLM:
        body.layers[-1].attn_hc.forward = body.layers[-1].ffn_hc.forward = plain_sum
    body.layers[-1].register_forward_pre_hook(joined)
    with torch.no_grad():
        guessed.append(body(torch.tensor([TOKENS])).last_hidden_state[:, -2])
        return model(torch.tensor([TOKENS])).logits[0, 20:].numpy()


def streams_reference_logits(tiny, folder):
    """The same for a head that takes all streams, as DeepSeek's code and vLLM's describe it."""
    from tests.models.oracle import load_reference, torch

    model, config = load_reference(tiny.longer.write_safetensors(folder)), tiny.longer.config
    own, ends = {name: torch.tensor(each) for name, each in tiny.own.items()}, []

    def norm(rows, name):
        weight = own[name] + (config["model_type"] == QWEN)
        runs = rows.reshape(-1, len(weight))
        runs = torch.nn.functional.rms_norm(runs, weight.shape, weight, config["rms_norm_eps"])
        return runs.reshape(len(TOKENS), -1, config["hidden_size"])

    def joined(layer, inputs):
        streams = inputs[0].clone()
        if ends:  # the last row goes on from the head's own state
            streams[:, -1] = ends[0][:, -2]
        embedded = norm(model.model.embed_tokens(torch.tensor([*TOKENS[1:], 5])), "enorm")
        both = torch.cat(torch.broadcast_tensors(embedded, norm(streams, "hnorm")), dim=2)
        return ((both @ own["eh_proj"].T).reshape(streams.shape), *inputs[1:])

    model.model.layers[-1].register_forward_pre_hook(joined)
    model.model.layers[-1].register_forward_hook(lambda layer, inputs, result: ends.append(result))
    with torch.no_grad():
        model(torch.tensor([TOKENS]))
        return model(torch.tensor([TOKENS])).logits[0, 20:].numpy()


def assert_agree(found, expected, tolerance=0.005):
    assert max(relative_error(*rows) for rows in zip(found, expected, strict=True)) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_matches_transformers_from_either_container(tmp_path, family):
    pytest.importorskip("transformers")
    tiny = tiny_head(family)
    reference = streams_reference_logits if family in (QWEN, V4) else reference_logits
    expected = reference(tiny, tmp_path / "longer")
    paths = [tiny.model.write_safetensors(tmp_path / "tiny")]
    if family != V4:  # the converter writes its head to a file apart
        paths.append(tiny.write_gguf(tmp_path / "t.gguf"))
    for path in paths:
        assert_agree(head_logits(ModelRunner(describe(path), PLAN)), expected)


@pytest.mark.parametrize("division", [{"shares": (1.0, 1.0)}, {"cuts": (1,)}, {"cuts": (1, 2)}])
@pytest.mark.parametrize("family", ["glm4_moe", GLM, V4])
def test_ranks_give_one_ranks_guesses(tmp_path, family, division):
    decoder = describe(tiny_head(family).model.write_safetensors(tmp_path))
    ranks = 1 + len(division.get("cuts", [0]))
    with threaded_team(decoder, Team((PLAN,) * ranks, **division)) as runner:
        assert_agree(head_logits(runner), head_logits(ModelRunner(decoder, PLAN)))


@pytest.mark.parametrize("family", [QWEN, V4])
def test_a_head_with_state_guesses_from_its_own_sequence_alone(tmp_path, family, monkeypatch):
    """Whatever came of earlier drafts, and whatever runs beside it."""
    decoder = describe(tiny_head(family, indexer_budget=8).model.write_safetensors(tmp_path))
    runner, fresh, errors = ModelRunner(decoder, PLAN), ModelRunner(decoder, PLAN), []
    draft, choose, seen = Follower.draft, follower.choose, []

    def from_the_start(tokens, guesses):
        fresh.step([Span(tokens[:-1], 0, [0, 1], 0)])
        hidden = fresh.drafter.model_hidden()[: len(tokens) - 1].copy()
        for count in range(len(guesses)):
            text = tokens[1:] + guesses[:count]
            logits, last = fresh.drafter.step([Span(text, 0, [0, 1], 1)], hidden)
            hidden = np.vstack([hidden, last])
            yield logits[0].copy()

    def checked(self, lengths):
        seen.clear()
        drafts = draft(self, lengths)
        wanted = [[*from_the_start(each.tokens, drafts[each])] for each in drafts]
        rows = [row for depth in zip_longest(*wanted) for row in depth if row is not None]
        errors.append(max(relative_error(*pair) for pair in zip(seen, rows, strict=True)))
        return drafts

    monkeypatch.setattr(Follower, "draft", checked)
    monkeypatch.setattr(Follower, "chances", lambda _, each, most: [1.0] * min(most, 3))
    monkeypatch.setattr(follower, "choose", lambda *a: seen.append(a[0].copy()) or choose(*a))
    requests = [Request(tuple(TOKENS[first:]), Sampling(0), 9) for first in (1, 6)]
    replies(scheduler_for(runner, PLAN), *requests)
    assert len(errors) > 4
    assert max(errors) < 0.005


def test_a_head_with_a_window_reads_only_a_prompts_end_and_guesses_the_same(tmp_path):
    decoder = describe(tiny_head(V4).model.write_safetensors(tmp_path))
    window, prompt = decoder.blocks[-1].attention.window, tuple(TOKENS * 7)

    def rows_and_guesses(**changes):
        runner, rows, guesses = ModelRunner(decoder, PLAN), [], []
        step = runner.drafter.step

        def noting(spans, hidden):
            rows.extend(hidden)
            result = step(spans, hidden)
            guesses.extend(result.logits.copy())
            return result

        vars(runner.drafter).update(changes, step=noting)
        replies(scheduler_for(runner, PLAN), Request(prompt, Sampling(0), 9))
        return len(rows), guesses

    (few, guesses), (many, expected) = rows_and_guesses(), rows_and_guesses(window=0)
    assert many - few == len(prompt) - window
    assert_agree(guesses, expected, 1e-4)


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
    assert decoder.predictor
    assert scheduler.statistics().totals.drafted_tokens > 10


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_that_drafts_for_itself_is_right_after_its_pages_return_from_ram(tmp_path, ranks):
    path = tiny_model("qwen3_moe").write_gguf(tmp_path / "tiny.gguf")
    decoder, plan = describe(path, draft_model=str(path)), replace(PLAN, context=128)
    first, other = (
        Request(tuple(tokens * 3), Sampling(seed=0), 40) for tokens in (TOKENS, TOKENS[::-1])
    )
    with threaded_team(decoder, Team((plan,) * ranks, cuts=(1,) * (ranks - 1))) as runner:
        scheduler = scheduler_for(runner, plan)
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

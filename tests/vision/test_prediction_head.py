"""A prediction head beside images."""

from dataclasses import replace

import numpy as np

from engine.runtime.requests import Sampled
from engine.runtime.speculation import follower
from tests import tiny_vision
from tests.runtime.speculation.test_tiny_models import scheduler_for
from tests.tiny_heads import tiny_head
from tests.vision.test_qwen3_vl import CHAT, PLAN, Local


def test_its_guesses_do_not_depend_on_where_steps_cut_an_image(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_vision, "tiny_model", lambda *a, **k: tiny_head(*a, **k).model)
    folder = tiny_vision.write_hybrid_vision_model(tmp_path)
    choose, guesses, texts = follower.choose, {}, []

    def noting(logits, draw):
        guesses.setdefault(plan.step_tokens, logits.copy())
        return choose(logits, draw)

    monkeypatch.setattr(follower, "choose", noting)
    for step_tokens, draft_tokens in (48, 0), (48, 3), (20, 3):
        plan = replace(PLAN, step_tokens=step_tokens, draft_tokens=draft_tokens)
        local = Local(folder, plan, draft_tokens=draft_tokens)
        local.scheduler = scheduler_for(local.runner, plan)
        ((_, events),) = local.run(CHAT, max_tokens=8)
        texts.append([event.token for event in events if isinstance(event, Sampled)])
    assert texts[0] == texts[1] == texts[2]
    np.testing.assert_allclose(guesses[48], guesses[20], atol=0.01)

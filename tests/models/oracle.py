"""Logits from transformers, and a comparison of the engine's with them."""

import json
import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from engine.checkpoint import open_checkpoint
from engine.kernels import reference
from engine.layers.deferral import defer_experts
from engine.models import build_decoder
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span, StateSlots, tokens_before
from tests.tiny_models import VOCABULARY_SIZE

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
torch.set_num_threads(1)  # Tiny models lose time to more.

# The prompt goes in two steps, and crosses a page of KV and the scalings' original context.
STEPS = [50, 26, 3, 1, 1, 1, 1, 1]
PAGES = [2, 0]
PLAN = Plan(192, ThreadPlan(2), step_tokens=64, step_outputs=64)
# Of the logits' standard deviation. KV is float16; the reference is float32 throughout.
TOLERANCE = 0.01
GPU_TOLERANCE = 0.03  # its large steps keep all activations as float16
# If moving a router's logit by this much changes its choice, then so might rounding.
MARGIN = 0.01

_needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PLACEMENTS = [
    "cpu",
    *(pytest.param(name, marks=[_needs_gpu, pytest.mark.triton]) for name in ("gpu", "split")),
]


@cache
def _glm5_next():
    """transformers has its head only on the model with a vision tower."""
    from transformers.models.glm5_next import modeling_glm5_next as code

    class Glm5NextForCausalLM(code.Glm5NextPreTrainedModel):
        __module__ = code.__name__

        def __init__(self, config):
            super().__init__(config)
            self.model = code.Glm5NextTextModel(config)
            self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        def forward(self, tokens):
            return SimpleNamespace(logits=self.lm_head(self.model(tokens).last_hidden_state))

    return Glm5NextForCausalLM


def load_reference(folder):
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    # Kimi K2 comes with code of its own, which is DeepSeek V3's.
    family = settings.pop("model_type").replace("kimi_k2", "deepseek_v3")
    kind = _glm5_next() if family == "glm5_next_text" else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(
        folder,
        config=transformers.AutoConfig.for_model(family, **settings),
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], report
    assert not report["unexpected_keys"], report
    return model


def run_reference(folder, model=None, deferred=0):
    """Return random tokens, with no near-tie in routing or selection, and the logits for them."""
    model, rng = model or load_reference(folder), np.random.default_rng(0)
    tokens, near_ties = rng.integers(VOCABULARY_SIZE, size=sum(STEPS)), []
    blocks = build_decoder(open_checkpoint(str(folder))).blocks
    mixture = next((block.feed_forward for block in blocks if block.experts), None)

    def watch(router, inputs):
        linear = router.weight, getattr(router, "bias", None)
        logits = torch.nn.functional.linear(inputs[0].flatten(0, -2), *linear).numpy()
        bias = inputs[1] if inputs[1:] else getattr(router, "e_score_correction_bias", None)
        gating = replace(mixture.gating, bias=None if bias is None else bias.numpy())
        for top_k in {mixture.top_k, mixture.top_k - deferred}:
            near_ties.extend(_near_ties(logits, top_k, gating))

    code = sys.modules[type(model).__module__]
    select = getattr(code, "select_topk_indices", None)

    def watch_selection(scores, kept, *others):
        near_ties.extend(_near_selections(scores[0].numpy(), kept))
        return select(scores, kept, *others)

    for module in model.modules():
        if type(module).__name__.endswith("Router") and not hasattr(module, "tid2eid"):
            getattr(module, "proj", module).register_forward_pre_hook(watch)
    while True:
        watching = mock.patch.object(code, "select_topk_indices", watch_selection, create=True)
        with torch.no_grad(), watching:
            logits = model(torch.tensor(tokens[None])).logits[0].numpy()
        if not near_ties:
            return tokens.tolist(), logits
        tokens[near_ties] = rng.integers(VOCABULARY_SIZE, size=len(near_ties))
        near_ties.clear()


def _near_ties(logits, top_k, gating):
    tokens, experts = logits.shape
    nudges = MARGIN * np.vstack([np.eye(experts), -np.eye(experts)])
    chosen, _ = reference.route((logits[:, None] + nudges).reshape(-1, experts), top_k, gating)
    sets = np.sort(chosen).reshape(tokens, len(nudges), top_k)
    return np.flatnonzero((sets != sets[:, :1]).any(axis=(1, 2)))


def _near_selections(scores, kept):
    """The tokens for which an indexer's last kept key hardly beats the next."""
    rows = (np.sort(row[np.isfinite(row)])[::-1] for row in scores)
    return [
        token
        for token, row in enumerate(rows)
        if len(row) > kept and row[kept - 1] - row[kept] <= MARGIN * row.std()
    ]


def load_runner(path, placement="cpu", deferred=0):
    decoder = defer_experts(build_decoder(open_checkpoint(str(path))), deferred)
    gpu = None
    if placement != "cpu":
        # Some experts are on the card, and the others go through the mailbox.
        first = 1 if placement == "split" else 0
        blocks = enumerate(decoder.blocks)
        gpu = GpuPlan(0, first, tuple(3 if b.experts and i >= first else 0 for i, b in blocks))
    return ModelRunner(decoder, replace(PLAN, gpu=gpu))


def assert_close(logits, wanted, tolerance=TOLERANCE):
    np.testing.assert_allclose(logits, wanted, rtol=0, atol=tolerance * wanted.std())


def logits_by_step(runner, tokens):
    start = 0
    for step, count in enumerate(STEPS):
        slots = StateSlots.in_turn(step)
        own, before = tokens[start : start + count], tokens_before(tokens, start)
        yield runner.step([Span(own, start, PAGES, count, slots, before=before)]).copy()
        start += count


def assert_matches(path, expected, placement="cpu", deferred=0):
    (tokens, wanted), tolerance = expected, TOLERANCE if placement == "cpu" else GPU_TOLERANCE
    steps = logits_by_step(load_runner(path, placement, deferred), tokens)
    for logits, own in zip(steps, np.split(wanted, np.cumsum(STEPS[:-1])), strict=True):
        assert_close(logits, own, tolerance)

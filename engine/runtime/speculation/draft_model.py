"""A whole small model as the drafter. It runs on rank 0 alone, on the model's own back end."""

from collections.abc import Callable, Sequence

import numpy as np

from engine.kernels.cpu import CpuOps
from engine.kernels.ops import ExpertShare, Ops
from engine.layers.base import Allotment
from engine.layers.decoder import Decoder
from engine.placement.plan import Plan, drafter_plan
from engine.runtime.inputs import StepInputs, StepShape
from engine.runtime.speculation.drafter import Guesses
from engine.runtime.stages import FinalStage
from engine.runtime.step import Span, token_ids


class DraftModel:
    """It implements Drafter. The two vocabularies may differ in how far they are padded."""

    reads_hidden = False
    state_slots = window = 0

    def __init__(
        self, ops: Ops, cpu: CpuOps, model: Decoder, plan: Plan, claim_kv: Callable[[], None]
    ) -> None:
        draft = model.draft
        assert draft is not None
        self._plan, self._claim_kv = drafter_plan(plan), claim_kv
        self.step_tokens = self._plan.step_tokens
        self._vocabulary = min(model.vocabulary_size, draft.vocabulary_size)
        self._embed = cpu.row_reader(draft.embedding, draft.embedding_scale)
        inputs = StepInputs(ops, draft, self._plan)
        self.stage = FinalStage(ops, inputs, draft, self._plan, sharded=False)
        self.stage.streams_experts = False
        pager, cpu.pager = cpu.pager, None  # its experts stay in RAM, even if the model's cannot
        for block in draft.blocks:
            experts = ExpertShare(range(block.experts.count if block.experts else 0))
            self.stage.load(block, Allotment(plan.kv_pages, experts))
        cpu.pager = pager

    def model_hidden(self) -> np.ndarray:
        raise ValueError("a draft model reads no hidden states")

    def step(self, spans: Sequence[Span], hidden: np.ndarray | None) -> Guesses:
        shape, stage, ids = StepShape.of(spans, self._plan), self.stage, token_ids(spans)
        ids[ids >= self._vocabulary] = 0
        self._embed(ids, stage.inputs.hidden[: shape.tokens])
        self._claim_kv()
        stage.inputs.describe(spans, shape)
        stage.run(shape)
        return Guesses(stage.result[: shape.outputs, : self._vocabulary])

"""The checkpoint's own prediction head as the drafter.

Its block is placed as the model's last one: ranks share it, and a GPU caches its experts.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from engine.kernels.cpu import CpuOps
from engine.layers.decoder import Decoder
from engine.placement.draft_memory import drafter_plan
from engine.placement.plan import Plan
from engine.runtime.inputs import StepInputs, StepShape
from engine.runtime.relay import HANDED_ON, HeadStep, Relay
from engine.runtime.speculation.drafter import Guesses
from engine.runtime.stages import FinalStage, Stage
from engine.runtime.step import Span, token_ids


class HeadStage(Stage):
    """Its logits go where the model's do. `previous` takes the hidden states to go on from."""

    streams_experts = False

    def __init__(self, model: FinalStage, part: Decoder, plan: Plan, sharded: bool) -> None:
        ops, plan, predictor = model.ops, drafter_plan(plan), part.blocks[-1].predictor
        assert predictor is not None
        inputs = StepInputs(ops, replace(part, blocks=part.blocks[-1:]), plan)
        super().__init__(ops, inputs, sharded)
        self.model = model
        self.previous = ops.host_array(inputs.hidden.shape, "float32")
        self.hidden = ops.host_array((plan.step_outputs, part.hidden_size), "float32")
        self._join = predictor.load(ops)
        self._norm = predictor.output_norm.load(ops)
        self._keep = predictor.output_norm.load_download(ops, self.hidden)

    def _forward(self, shape: StepShape) -> None:
        hidden, batch = self.inputs.upload(shape)
        previous = self.ops.buffer("chosen", *hidden.shape)
        self.ops.upload(self.previous[: shape.tokens], previous)
        with self.ops.layer(0):
            self._join(hidden, previous)
        hidden = self._apply_for_outputs(hidden, batch, shape)
        if shape.outputs:
            self.model.score(self._norm(hidden), shape.outputs)
            self._keep(hidden)


class PredictionHead:
    """It implements Drafter on rank 0, and the others `follow`. Some have no stage of it."""

    reads_hidden = True

    def __init__(
        self,
        stage: HeadStage | None,
        cpu: CpuOps,
        part: Decoder,
        plan: Plan,
        relay: Relay | None,
        leading_team: Callable[[HeadStep], AbstractContextManager[None]],
    ) -> None:
        self._stage, self._relay, self._leading_team = stage, relay, leading_team
        self._plan = drafter_plan(plan)
        self.step_tokens = self._plan.step_tokens
        self._embed = cpu.row_reader(part.embedding, part.embedding_scale)
        self._vocabulary = part.head.tokens

    def model_hidden(self) -> np.ndarray:
        if self._stage:
            assert self._stage.model.hidden is not None
            return self._stage.model.hidden
        assert self._relay
        hidden: np.ndarray = self._relay.hidden
        return hidden

    def step(self, spans: Sequence[Span], hidden: np.ndarray | None) -> Guesses:
        shape, relay, stage = self._shape(spans), self._relay, self._stage
        embedded, previous = self._inputs(shape.tokens, relay)
        self._embed(token_ids(spans), embedded)
        previous[:] = hidden
        with self._leading_team(HeadStep(list(spans))):
            self.follow(spans)
        logits = relay.logits if relay else self._own.model.result
        states = relay.hidden if relay and not stage else self._own.hidden
        return Guesses(logits[: shape.outputs], states[: shape.outputs])

    def follow(self, spans: Sequence[Span]) -> None:
        """This rank's share of a step."""
        shape, relay, stage = self._shape(spans), self._relay, self._stage
        if relay:
            relay.announce(HANDED_ON)
        if stage is None:
            return
        if relay:
            given = self._inputs(shape.tokens, relay)
            for own, rows in zip(self._inputs(shape.tokens, None), given, strict=True):
                own[:] = rows
        stage.inputs.describe(spans, shape)
        stage.run(shape)
        if relay:
            relay.logits[: shape.outputs, self._vocabulary] = stage.model.result[: shape.outputs]
        if relay and not relay.exchange:
            relay.hidden[: shape.outputs] = stage.hidden[: shape.outputs]

    @property
    def _own(self) -> HeadStage:
        assert self._stage
        return self._stage

    def _shape(self, spans: Sequence[Span]) -> StepShape:
        """Images give its tokens their positions, but no features."""
        return replace(StepShape.of(spans, self._plan), images=())

    def _inputs(self, tokens: int, relay: Relay | None) -> tuple[np.ndarray, np.ndarray]:
        """Room for the embeddings, and for the hidden states."""
        if relay:
            return relay.hidden[:tokens], relay.hidden[tokens : 2 * tokens]
        return self._own.inputs.hidden[:tokens], self._own.previous[:tokens]

"""The checkpoint's own prediction head as the drafter.

Its block is placed as the model's last one: ranks share it, and a GPU caches its experts.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from engine.kernels.cpu import CpuOps
from engine.layers.base import Allotment, Source, load_last_norm
from engine.layers.compressed_attention import CompressedAttention
from engine.layers.decoder import Block, Decoder
from engine.placement.plan import Plan, drafter_plan
from engine.runtime.inputs import StepInputs, StepShape, embedder
from engine.runtime.kept_rows import KeptRows
from engine.runtime.relay import HANDED_ON, HeadStep, Relay
from engine.runtime.speculation.drafter import Guesses
from engine.runtime.stages import FinalStage, Stage
from engine.runtime.step import Span, token_ids


class HeadStage(Stage):
    """Its logits go where the model's do. `previous` takes the hidden states to go on from."""

    streams_experts = False

    def __init__(self, model: FinalStage, part: Decoder, plan: Plan, sharded: bool) -> None:
        ops, predictor = model.ops, part.predictor
        assert predictor is not None
        plan = replace(drafter_plan(plan), step_sequences=plan.step_sequences)  # for its slots
        own = replace(part, blocks=part.blocks[-1:], streams=predictor.streams)
        super().__init__(ops, StepInputs(ops, own, plan), sharded)
        self.model = model
        self.previous = ops.host_array(self.inputs.hidden.shape, "float32")
        self.hidden = ops.host_array((plan.step_outputs, own.residual_size), "float32")
        self._join = predictor.load(ops, plan.step_tokens)
        ending = predictor.output_norm, predictor.output_connection
        self._norm = load_last_norm(ops, *ending)
        self._keep = predictor.load_download(ops, *ending, self.hidden)

    def load(self, block: Block, allotment: Allotment, source: Source = Source.OWN) -> None:
        """It lags behind the model, so its state has no place in the model's snapshots."""
        super().load(block, allotment, source)
        self.states = KeptRows(self.ops)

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
        decoder: Decoder,
        plan: Plan,
        relay: Relay | None,
        leading_team: Callable[[HeadStep], AbstractContextManager[None]],
        vocabulary: slice,
    ) -> None:
        """`vocabulary` is the part that this rank scores."""
        assert decoder.predictor
        self._stage, self._relay, self._leading_team = stage, relay, leading_team
        self._plan = drafter_plan(plan)
        self.step_tokens = self._plan.step_tokens
        self.state_slots = plan.state_slots if decoder.blocks[-1].state_bytes else 0
        attention = decoder.blocks[-1].attention
        self.window = 0
        if isinstance(attention, CompressedAttention) and not attention.keys:
            self.window = attention.window
        self._embed, self._vocabulary = embedder(cpu, decoder), vocabulary
        self._width = decoder.predictor.residual_size

    def model_hidden(self) -> np.ndarray:
        if self._stage:
            assert self._stage.model.hidden is not None
            return self._stage.model.hidden
        return self._relayed

    def step(self, spans: Sequence[Span], hidden: np.ndarray | None) -> Guesses:
        shape, relay, stage = self._shape(spans), self._relay, self._stage
        embedded, previous = self._inputs(shape.tokens, relay)
        self._embed(token_ids(spans), embedded)
        previous[:] = hidden
        with self._leading_team(HeadStep(list(spans))):
            self.follow(spans)
        logits = relay.logits if relay else self._own.model.result
        states = self._relayed if relay and not stage else self._own.hidden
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
            self._relayed[: shape.outputs] = stage.hidden[: shape.outputs]

    @property
    def _own(self) -> HeadStage:
        assert self._stage
        return self._stage

    @property
    def _relayed(self) -> np.ndarray:
        assert self._relay
        rows: np.ndarray = self._relay.hidden.reshape(-1, self._width)
        return rows

    def _shape(self, spans: Sequence[Span]) -> StepShape:
        """Images give its tokens their positions, but no features."""
        return replace(StepShape.of(spans, self._plan), images=())

    def _inputs(self, tokens: int, relay: Relay | None) -> tuple[np.ndarray, np.ndarray]:
        """Room for the embeddings, and for the hidden states."""
        if relay:
            return self._relayed[:tokens], self._relayed[tokens : 2 * tokens]
        return self._own.inputs.hidden[:tokens], self._own.previous[:tokens]

"""Consecutive layers on one back end, from hidden states in RAM to a result in RAM."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from engine.errors import EngineError
from engine.kernels.ops import SMALL_STEP, Batch, Buffer, Operand, Ops
from engine.layers.base import Allotment, AppliedNorm, Apply, Link, Source, load_last_norm
from engine.layers.decoder import Block, Decoder
from engine.layers.indexer import Indexer
from engine.placement.plan import Plan
from engine.placement.windows import widest_window
from engine.runtime.inputs import StepInputs, StepShape
from engine.runtime.kept_rows import KeptRows


class Stage(ABC):
    """With `sharded`, other ranks run the rest of each layer at the same time."""

    # A large step starts a GPU's expert cache on its first layer, which a drafter's never reach.
    streams_experts = True

    def __init__(self, ops: Ops, inputs: StepInputs, sharded: bool = False) -> None:
        self.ops = ops
        self.inputs = inputs
        self.layers: list[Apply] = []
        # The KV of the layers that see all tokens, and if there are any, of those that slide.
        self.kv, self.states = [KeptRows(ops)], KeptRows(ops)
        self._sharded = sharded
        self._selects = False  # whether a block so far fills Batch.selected
        self._connected = False  # then ranks add up a layer's result, and not the residual
        self._recorded: dict[tuple[int, int], Callable[[], None]] = {}

    def load(self, block: Block, allotment: Allotment, source: Source = Source.OWN) -> None:
        """`source` is that of a connected mixture's input."""
        allotment = replace(allotment, sharded=self._sharded, look_up=self.inputs.lookups.add)
        if block.ngrams:
            add, states = block.ngrams.load(self.ops, allotment)
            self.layers.append(add)
            self.states.add(states)
        if not block.connections:
            self.layers += self._load_layers(block, allotment)
            return
        self._connected = True
        norms = block.attention.norm, block.feed_forward.norm
        first, second = (AppliedNorm(norm.weight, norm.eps) for norm in norms)
        inner = Block(
            replace(block.attention, norm=first), replace(block.feed_forward, norm=second)
        )
        layers = self._load_layers(inner, replace(allotment, keeps_residual=True))
        sources = Source.OWN, source if block.experts else Source.OWN
        for layer, connection, norm, own in zip(
            layers, block.connections, norms, sources, strict=True
        ):
            self.layers.append(partial(self._through, connection.load(self.ops, norm, own), layer))

    def _load_layers(self, block: Block, allotment: Allotment) -> tuple[Apply, Apply]:
        self._selects |= isinstance(block.indexer, Indexer)
        if block.indexer.kept and not self._selects:
            raise EngineError(
                "A device has a block that attends to what an earlier one selects, but not that "
                "block. Use fewer devices, or divide the model among them in another way."
            )
        slides = widest_window([block]) > 0
        if slides and len(self.kv) == 1:
            self.kv.append(self.inputs.windows or KeptRows(self.ops))
        if windows := self.inputs.windows if slides else None:
            allotment = replace(allotment, kv_pages=windows.rows)
        attend, kv, states, parts = block.attention.load(self.ops, allotment)
        for pages, slots in ((kv, states), *parts):
            self.kv[slides].add(pages)
            self.states.add(slots)
        attend = windows.serve(attend) if windows else attend
        return attend, block.feed_forward.load(self.ops, allotment)

    def run(self, shape: StepShape) -> None:
        if shape.tokens > SMALL_STEP or shape.images:
            self.ops.run(partial(self._forward, shape))
        else:
            self._replay_for(shape)()

    def _replay_for(self, shape: StepShape) -> Callable[[], None]:
        key = shape.tokens, shape.outputs
        if key not in self._recorded:
            self._recorded[key] = self.ops.record(partial(self._forward, shape))
        return self._recorded[key]

    def _apply(self, layers: list[Apply], hidden: Buffer, batch: Batch) -> None:
        for layer in layers:
            with self.ops.layer(len(hidden) if self.streams_experts else 0):
                routing = layer(hidden, batch)
                if self._sharded and not self._connected:
                    self.ops.all_reduce(hidden, routing)

    def _through(self, link: Link, layer: Apply, residual: Buffer, batch: Batch) -> None:
        result = link.enter(residual)
        routing = layer(result, batch)
        if self._sharded:
            self.ops.all_reduce(result, routing)
        link.leave(result, residual)

    def _apply_for_outputs(self, hidden: Buffer, batch: Batch, shape: StepShape) -> Buffer:
        """The last layer is a feed-forward one, so it matters only to rows that give logits."""
        self._apply(self.layers[:-1], hidden, batch)
        chosen = self._output_rows(hidden, shape)
        self._apply(self.layers[-1:] if shape.outputs else [], chosen, batch)
        return chosen

    def _output_rows(self, hidden: Buffer, shape: StepShape) -> Buffer:
        if not 0 < shape.outputs < shape.tokens:
            return hidden[: shape.outputs]
        chosen = self.ops.buffer("chosen", shape.outputs, hidden.shape[1])
        self.ops.take_rows(hidden, self.inputs.output_rows(shape), chosen)
        return chosen

    @abstractmethod
    def _forward(self, shape: StepShape) -> None: ...


class MiddleStage(Stage):
    """Its result is hidden states."""

    def __init__(self, ops: Ops, decoder: Decoder, plan: Plan, sharded: bool = False) -> None:
        super().__init__(ops, StepInputs(ops, decoder, plan), sharded)
        self.result = ops.host_array((plan.step_tokens, decoder.residual_size), "float32")

    def _forward(self, shape: StepShape) -> None:
        hidden, batch = self.inputs.upload(shape)
        self._apply(self.layers, hidden, batch)
        self.ops.download(hidden, self.result[: shape.tokens])


class FinalStage(Stage):
    """Its result is the logits of this rank's part of the vocabulary."""

    def __init__(
        self, ops: Ops, inputs: StepInputs, decoder: Decoder, plan: Plan, sharded: bool
    ) -> None:
        super().__init__(ops, inputs, sharded)
        ending = decoder.head.norm, decoder.head.connection
        self._head = decoder.head.load(ops) if decoder.vocabulary_size else None
        self._norm = load_last_norm(ops, *ending) if self._head else None
        # For a prediction head: every token's final hidden state.
        self.hidden: np.ndarray | None = None
        self._keep: Callable[[Buffer], None] | None = None
        if predictor := decoder.predictor:
            self.hidden = ops.host_array((plan.step_tokens, predictor.residual_size), "float32")
            self._keep = predictor.load_download(ops, *ending, self.hidden)
        shape = plan.step_outputs, decoder.vocabulary_size
        self._logits: Buffer = ops.allocate(shape, "float32") if self._head else None
        self.result = ops.host_array(shape, "float32") if self._head else np.zeros(shape, "float32")

    def score(self, normed: Operand, outputs: int) -> None:
        """Bring another stage's logits to `result`."""
        if self._head:
            self._head(normed, self._logits[:outputs])
            self._download(outputs)

    def _forward(self, shape: StepShape) -> None:
        hidden, batch = self.inputs.upload(shape)
        if self._keep:
            self._apply(self.layers, hidden, batch)
            chosen = self._output_rows(hidden, shape)
        else:
            chosen = self._apply_for_outputs(hidden, batch, shape)
        if self._head and self._norm and shape.outputs:
            self._head(self._norm(chosen), self._logits[: shape.outputs])
            self._deliver(shape)
        if self._keep:
            self._keep(hidden)

    def _deliver(self, shape: StepShape) -> None:
        self._download(shape.outputs)

    def _download(self, outputs: int) -> None:
        self.ops.download(self._logits[:outputs], self.result[:outputs])

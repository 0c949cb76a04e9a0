"""A whole model on one device, from token ids to token ids."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np

from engine.kernels.cpu import CpuOps
from engine.kernels.ops import SMALL_STEP, DeviceOps, Draw, Replay
from engine.layers.decoder import Decoder
from engine.placement.plan import Plan
from engine.runtime.inputs import StepShape
from engine.runtime.stages import FinalStage
from engine.runtime.step import Span
from engine.runtime.token_inputs import TokenInputs

_GREEDY = Draw(np.inf, 0, 0, 1, 0)


class WholeStage(FinalStage):
    """Its small steps draw tokens, and their logits are fetched only if the host asks for them.

    So one recording serves both. It implements ReplySteps.
    """

    inputs: TokenInputs

    def __init__(
        self,
        ops: DeviceOps,
        cpu: CpuOps,
        decoder: Decoder,
        plan: Plan,
        claim_kv: Callable[[], None],
    ) -> None:
        super().__init__(ops, TokenInputs(ops, cpu, decoder, plan), decoder, plan, sharded=False)
        self._device, self._plan, self._claim_kv = ops, plan, claim_kv
        draws, tokens = ((SMALL_STEP, len(Draw._fields)), "float32"), ((SMALL_STEP,), "int32")
        self._draws, self._uploaded_draws = ops.host_array(*draws), ops.allocate(*draws)
        self._tokens, self._drawn = ops.host_array(*tokens), ops.allocate(*tokens)
        self._fetches: dict[int, Replay] = {}
        # Of the latest reply step.
        self._replay: Replay
        self._count = 0

    def run(self, shape: StepShape) -> None:
        self._draws[:] = _GREEDY
        super().run(shape)
        if shape.outputs and shape.tokens <= SMALL_STEP:
            if shape.outputs not in self._fetches:
                self._fetches[shape.outputs] = self._device.record(partial(super()._deliver, shape))
            self._fetches[shape.outputs]()

    def start(self, spans: Sequence[Span], draws: Sequence[Draw]) -> None:
        shape = StepShape.of(spans, self._plan)
        self._claim_kv()
        self.inputs.describe(spans, shape)
        self._count = count = shape.tokens
        self._tokens[:count] = [token for span in spans for token in span.tokens]
        self._fill(draws)
        self._replay = cast(Replay, self._replay_for(shape))
        self._replay.start()

    def finish(self) -> list[int]:
        self._replay.finish()
        tokens: list[int] = self._tokens[: self._count].tolist()
        return tokens

    def go_on(self, draws: Sequence[Draw]) -> None:
        self.inputs.advance(self._count)
        self.inputs.lookups.advance(self._tokens[: self._count])
        self._fill(draws)
        self._replay.start()

    def _fill(self, draws: Sequence[Draw]) -> None:
        self.inputs.embed(self._tokens[: self._count])
        self._draws[: self._count] = draws

    def _deliver(self, shape: StepShape) -> None:
        if shape.tokens > SMALL_STEP:
            super()._deliver(shape)
            return
        ops, rows = self._device, slice(shape.outputs)
        ops.upload(self._draws[rows], self._uploaded_draws[rows])
        ops.sample(self._logits[rows], self._uploaded_draws[rows], self._drawn[rows])
        ops.download(self._drawn[rows], self._tokens[rows])

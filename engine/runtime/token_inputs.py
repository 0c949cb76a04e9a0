"""The inputs of a step that starts on a device, from token ids."""

import numpy as np

from engine.kernels.cpu import CpuOps
from engine.kernels.ops import SMALL_STEP, Buffer, DeviceOps
from engine.layers.decoder import Decoder
from engine.placement.plan import Plan
from engine.runtime.inputs import StepInputs


class TokenInputs(StepInputs):
    """A large step's embeddings cross the link as they lie in the file, and are decoded there."""

    def __init__(self, ops: DeviceOps, cpu: CpuOps, decoder: Decoder, plan: Plan) -> None:
        table, scale = decoder.embedding, decoder.embedding_scale
        size = table.format.size(decoder.hidden_size)
        # Copies go by words.
        packs = size % 4 == 0 and size <= 2 * decoder.hidden_size
        super().__init__(ops, decoder, plan, SMALL_STEP if packs else plan.step_tokens)
        data = cpu.files.bytes(table)
        self._cpu, self._matrix = cpu, cpu.matrix_from(data, table.format, table.shape)
        self._scale = scale
        if packs:
            self._table = data.view(np.float32).reshape(-1, size // 4)
            self._packed = ops.host_array((plan.step_tokens, size // 4), "float32")
            self._unpack = ops.row_decoder(table, scale)

    def embed(self, tokens: np.ndarray) -> None:
        cpu, count = self._cpu, len(tokens)
        if count <= len(self.hidden):
            cpu.processor.dequantise_rows(self._matrix, tokens, self._scale, self.hidden[:count])
        else:
            cpu.run(lambda: cpu.take_rows(self._table, tokens, self._packed[:count]))

    def _upload_hidden(self, out: Buffer) -> None:
        if len(out) <= len(self.hidden):
            super()._upload_hidden(out)
        else:
            self._unpack(self._packed[: len(out)], out)

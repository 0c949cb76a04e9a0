"""The inputs of a step that starts on a device, from token ids."""

import numpy as np

from engine.kernels.cpu import CpuOps
from engine.kernels.ops import SMALL_STEP, Buffer, DeviceOps
from engine.layers.decoder import Decoder
from engine.placement.plan import Plan
from engine.runtime.inputs import StepInputs, StepShape


class TokenInputs(StepInputs):
    """A large step's embeddings cross the link as they lie in the file, and are decoded there."""

    def __init__(self, ops: DeviceOps, cpu: CpuOps, decoder: Decoder, plan: Plan) -> None:
        table, scale = decoder.embedding, decoder.embedding_scale
        size = table.format.size(decoder.hidden_size)
        # Copies go by words.
        packs = size % 4 == 0 and size <= 2 * decoder.hidden_size
        rows = SMALL_STEP if packs else plan.step_tokens
        super().__init__(ops, decoder, plan, (rows, decoder.hidden_size))
        self._streams = decoder.streams
        if self._streams > 1:
            count = plan.step_tokens * self._streams
            owners, self._owners = (
                ops.host_array((count,), "int32"),
                ops.allocate((count,), "int32"),
            )
            owners[:] = np.arange(count) // self._streams
            ops.run(lambda: ops.upload(owners, self._owners))
        data = cpu.files.bytes(table)
        self._cpu, self._matrix = cpu, cpu.matrix_from(data, table.format, table.shape)
        self._scale = scale
        if packs:
            self._table = data.view(np.float32).reshape(-1, size // 4)
            self._packed = ops.host_array((plan.step_tokens, size // 4), "float32")
            self._unpack = ops.row_decoder(table, scale)
        if packs and decoder.vision:
            self._images = ops.host_array((plan.step_tokens, decoder.hidden_size), "float32")

    def embed(self, tokens: np.ndarray) -> None:
        cpu, count = self._cpu, len(tokens)
        if count <= len(self.hidden):
            cpu.processor.dequantise_rows(self._matrix, tokens, self._scale, self.hidden[:count])
        else:
            cpu.run(lambda: cpu.take_rows(self._table, tokens, self._packed[:count]))

    def embed_image(self, shape: StepShape, rows: slice, features: np.ndarray) -> None:
        (self.hidden if shape.tokens <= len(self.hidden) else self._images)[rows] = features

    def _upload_hidden(self, shape: StepShape, out: Buffer) -> None:
        if self._streams == 1:
            self._upload_embeddings(shape, out)
            return
        embedded = self._ops.buffer("embedded", len(out), self.hidden.shape[1])
        self._upload_embeddings(shape, embedded)
        streams = out.reshape(-1, embedded.shape[1])
        self._ops.take_rows(embedded, self._owners[: len(streams)], streams)

    def _upload_embeddings(self, shape: StepShape, out: Buffer) -> None:
        if len(out) <= len(self.hidden):
            super()._upload_hidden(shape, out)
            return
        self._unpack(self._packed[: len(out)], out)
        for rows in shape.images:
            self._ops.upload(self._images[rows], out[rows])

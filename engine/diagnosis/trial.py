"""Ops on random data, each with the result that the plain reference gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from engine.formats import FORMATS, Format
from engine.kernels import reference
from engine.kernels.ops import (
    PAGE_TOKENS,
    Batch,
    Buffer,
    ExpertShare,
    ExpertWeights,
    Gating,
    Heads,
    LatentHeads,
    Operand,
    Ops,
    Routing,
    pages_for,
)
from engine.weights import StoredTensor

HIDDEN, INNER, EXPERTS, TOP_K = 512, 256, 4, 2
EPS = 1e-5
STEP_TOKENS = 2 * PAGE_TOKENS


@dataclass(frozen=True)
class Experts:
    stored: ExpertWeights
    floats: tuple[np.ndarray, np.ndarray, np.ndarray]  # gate, up and down


class Trial:
    """One step. Its methods add ops to it; `error` runs it on new inputs."""

    def __init__(self, ops: Ops, folder: Path) -> None:
        self.ops = ops
        self._folder = folder
        self._rng = np.random.default_rng(0)
        self._calls: list[Callable[[], None]] = []
        self._random_inputs: list[np.ndarray] = []
        # Each reference is told whether to round activations, which a back end may do or not.
        self._outputs: list[tuple[np.ndarray, Callable[[bool], np.ndarray]]] = []

    def step(self) -> None:
        for call in self._calls:
            call()

    def error(self, run: Callable[[], None]) -> float:
        """The relative error of the worst row, or NaN."""
        for values in self._random_inputs:
            values[...] = self._rng.standard_normal(values.shape)
        for result, _ in self._outputs:
            result[...] = np.nan
        run()
        errors = [
            [reference.relative_error(result, expected(rounded)) for rounded in (False, True)]
            for result, expected in self._outputs
        ]
        return float(np.min(errors, axis=1).max())

    def random_experts(self, format: Format) -> Experts:
        gate, up, down = (
            self._stack(format, *shape)
            for shape in ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER))
        )
        return Experts(ExpertWeights(gate[0], up[0], down[0]), (gate[1], up[1], down[1]))

    def add_mlp(self, experts: Experts, tokens: int) -> None:
        """The first expert, as a dense layer."""
        ops, stored = self.ops, experts.stored
        gate, up, down = (ops.matrix(each[0]) for each in (stored.gate, stored.up, stored.down))
        gate_floats, up_floats, down_floats = (each[0] for each in experts.floats)
        x, normed = self._normed(tokens)
        inner, out = ops.operand("inner", tokens, INNER), ops.allocate((tokens, HIDDEN), "float32")
        self._calls.append(lambda: ops.gated(normed, gate, up, inner))
        self._calls.append(lambda: ops.linear(inner, [down], out))

        def expected(rounded: bool) -> np.ndarray:
            activations = reference.gated(x(), gate_floats, up_floats, rounded)
            return reference.product(activations, down_floats, rounded)

        self._expect(out, expected)

    def add_mixture(self, experts: Experts, tokens: int, resident: int = EXPERTS) -> None:
        ops = self.ops
        bank = ops.expert_bank(
            experts.stored, TOP_K, ExpertShare.first(resident, experts.stored.count)
        )
        x, normed = self._normed(tokens)
        logits, logits_buffer = self._random(tokens, EXPERTS)
        routing = Routing(*(ops.allocate((tokens, TOP_K), kind) for kind in ("int32", "float32")))
        _, out = self._input(np.zeros((tokens, HIDDEN), np.float32))
        self._calls.append(lambda: ops.route(logits_buffer, Gating(True), routing))
        self._calls.append(lambda: ops.mix_experts(normed, bank, routing, 1.0, out))

        def expected(rounded: bool) -> np.ndarray:
            chosen, weights = reference.route(logits, TOP_K, Gating(True))
            return reference.mix_experts(x(), experts.floats, chosen, weights, rounded)

        self._expect(out, expected)

    def add_attention(self, *chunks: int) -> None:
        """One sequence, fed in chunks of these many tokens."""
        ops, heads = self.ops, Heads(queries=4, kv=1, size=64, scale=0.25, interleaved=False)
        kv = ops.kv_pages(pages_for(sum(chunks)), heads)

        def attend(inputs: list[Buffer], batch: Batch, out: Operand) -> None:
            ops.attention(inputs[0], heads, kv, batch, out)

        def expected(qkv: np.ndarray) -> np.ndarray:
            queries, keys, values = np.split(qkv.reshape(len(qkv), -1, heads.size), [-2, -1], 1)
            return reference.attend(queries, keys, values, heads.scale)

        inputs, outputs = [(heads.queries + 2) * heads.size], heads.queries * heads.size
        self._add_sequence(chunks, inputs, heads.size, outputs, attend, expected)

    def add_latent_attention(self, *chunks: int) -> None:
        """The same, with a few heads of DeepSeek's sizes."""
        count, plain, rotated, value, latent = 2, 128, 64, 128, 512
        keys = self._weights(FORMATS["F16"], count * latent, plain)
        values = self._weights(FORMATS["F16"], count * value, latent)
        norm, norm_buffer = self._input(np.ones(latent, np.float32))
        sized = partial(LatentHeads, count, plain, rotated, value, latent, 0.07, True)
        heads = sized(norm_buffer, EPS, self.ops.matrix(keys[0]), self.ops.matrix(values[0]))
        kv = self.ops.kv_pages(pages_for(sum(chunks)), heads)

        def attend(inputs: list[Buffer], batch: Batch, out: Operand) -> None:
            self.ops.latent_attention(inputs[0], inputs[1], heads, kv, batch, out)

        def expected(queries: np.ndarray, latents: np.ndarray) -> np.ndarray:
            in_floats = sized(norm, EPS, keys[1], values[1])
            return reference.latent_attention(queries, latents, in_floats, [0.0] * (rotated // 2))

        inputs = [count * (plain + rotated), latent + rotated]
        self._add_sequence(chunks, inputs, rotated, count * value, attend, expected)

    def _add_sequence(
        self,
        chunks: Sequence[int],
        input_widths: list[int],
        rotated: int,
        width: int,
        attend: Callable[[list[Buffer], Batch, Operand], None],
        expected: Callable[..., np.ndarray],
    ) -> None:
        """With no rotation. `expected` gets each input for the sequence so far."""
        ops = self.ops
        _, page_table = self._input(np.arange(pages_for(sum(chunks)), dtype=np.int32)[None, ::-1])
        # A product is the only way to read an operand.
        stored, readout = self._weights(FORMATS["F32"], 32, width)
        matrix = ops.matrix(stored)
        history: list[tuple[np.ndarray, ...]] = []

        def add_chunk(start: int, end: int) -> None:
            tokens = end - start
            rows, buffers = zip(*(self._random(tokens, each) for each in input_widths), strict=True)
            history.append(rows)
            cosines_and_sines = np.array([[1, 0]] * tokens, np.float32).repeat(rotated // 2, 1)
            batch = Batch(
                index=self._input(np.arange(start, end, dtype=np.int32))[1],
                sequence=self._input(np.zeros(tokens, np.int32))[1],
                page_table=page_table,
                rotation=self._input(cosines_and_sines)[1],
                spans=[range(tokens)],
                lengths=[end],
            )
            attended = ops.operand("attended", tokens, width)
            out = ops.allocate((tokens, len(readout)), "float32")
            self._calls.append(lambda: attend(list(buffers), batch, attended))
            self._calls.append(lambda: ops.linear(attended, [matrix], out))

            def read_out(rounded: bool) -> np.ndarray:
                inputs = (np.concatenate(each)[:end] for each in zip(*history, strict=True))
                result: np.ndarray = expected(*inputs)[start:] @ readout.T
                return result

            self._expect(out, read_out)

        for start, end in pairwise(accumulate(chunks, initial=0)):
            add_chunk(start, end)

    def _stack(
        self, format: Format, rows: int, columns: int
    ) -> tuple[tuple[StoredTensor, ...], np.ndarray]:
        """A matrix for each expert."""
        whole, floats = self._weights(format, EXPERTS * rows, columns)
        matrices = tuple(whole.rows(top, top + rows) for top in range(0, EXPERTS * rows, rows))
        return matrices, floats.reshape(EXPERTS, rows, columns)

    def _weights(self, format: Format, *shape: int) -> tuple[StoredTensor, np.ndarray]:
        return reference.random_tensor(self._folder, format, shape, self._rng)

    def _input(self, values: np.ndarray) -> tuple[np.ndarray, Buffer]:
        host = self.ops.host_array(values.shape, values.dtype.name)
        host[...] = values
        buffer = self.ops.allocate(values.shape, values.dtype.name)
        self._calls.append(lambda: self.ops.upload(host, buffer))
        return host, buffer

    def _random(self, *shape: int) -> tuple[np.ndarray, Buffer]:
        host, buffer = self._input(np.zeros(shape, np.float32))
        self._random_inputs.append(host)
        return host, buffer

    def _normed(self, tokens: int) -> tuple[Callable[[], np.ndarray], Operand]:
        x, x_buffer = self._random(tokens, HIDDEN)
        weight, weight_buffer = self._input(np.linspace(0.5, 1.5, HIDDEN, dtype=np.float32))
        normed = self.ops.operand("normed", tokens, HIDDEN)
        self._calls.append(lambda: self.ops.rms_norm(x_buffer, weight_buffer, EPS, normed))
        return lambda: reference.rms_norm(x, weight, EPS), normed

    def _expect(self, buffer: Buffer, expected: Callable[[bool], np.ndarray]) -> None:
        result = self.ops.host_array(tuple(buffer.shape), "float32")
        self._calls.append(lambda: self.ops.download(buffer, result))
        self._outputs.append((result, expected))

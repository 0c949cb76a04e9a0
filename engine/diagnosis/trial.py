"""Ops on random data, each with the result that the plain reference gives."""

from collections.abc import Callable
from dataclasses import dataclass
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
            self._weights(format, EXPERTS, *shape)
            for shape in ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER))
        )
        stored = ExpertWeights(gate[0].unstack(), up[0].unstack(), down[0].unstack())
        return Experts(stored, (gate[1], up[1], down[1]))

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
        """One sequence, fed in chunks of these many tokens, with no rotation."""
        ops, heads = self.ops, Heads(queries=4, kv=1, size=64, scale=0.25, interleaved=False)
        pages = pages_for(sum(chunks))
        kv = ops.kv_pages(pages, heads)
        _, page_table = self._input(np.arange(pages, dtype=np.int32)[None, ::-1])
        # A product is the only way to read an operand.
        stored, readout = self._weights(FORMATS["F32"], 32, heads.queries * heads.size)
        matrix = ops.matrix(stored)
        history: list[np.ndarray] = []

        def add_chunk(tokens: int) -> None:
            start = sum(map(len, history))
            rows, qkv = self._random(tokens, (heads.queries + 2) * heads.size)
            history.append(rows)
            cosines_and_sines = np.repeat(
                np.array([[1, 0]] * tokens, np.float32), heads.size // 2, 1
            )
            batch = Batch(
                index=self._input(np.arange(start, start + tokens, dtype=np.int32))[1],
                sequence=self._input(np.zeros(tokens, np.int32))[1],
                page_table=page_table,
                rotation=self._input(cosines_and_sines)[1],
                spans=[range(tokens)],
            )
            attended = ops.operand("attended", tokens, heads.queries * heads.size)
            out = ops.allocate((tokens, len(readout)), "float32")
            self._calls.append(lambda: ops.attention(qkv, heads, kv, batch, attended))
            self._calls.append(lambda: ops.linear(attended, [matrix], out))
            mine = slice(start, start + tokens)
            self._expect(out, lambda _: _attend(np.concatenate(history), heads)[mine] @ readout.T)

        for tokens in chunks:
            add_chunk(tokens)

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


def _attend(qkv: np.ndarray, heads: Heads) -> np.ndarray:
    """Causal attention with one head of keys and values."""
    *queries, keys, values = np.split(qkv, heads.queries + 2, axis=1)
    future = np.triu(np.full((len(qkv), len(qkv)), -np.inf), 1)
    scores = (query @ keys.T * heads.scale + future for query in queries)
    return np.concatenate([reference.softmax(each) @ values for each in scores], axis=1)

"""One mixture-of-experts layer with random weights, to time on either back end."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from engine.formats import Format, TrellisFormat
from engine.kernels import reference
from engine.kernels.ops import SMALL_STEP, ExpertShare, ExpertWeights, Ops, Routing
from engine.weights import StoredTensor


def median_seconds(run: Callable[[], object], budget: float = 0.06, least: int = 3) -> float:
    run()
    times: list[float] = []
    while len(times) < least or sum(times) < budget:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def routings(experts: int, top_k: int, tokens: int) -> np.ndarray:
    """int32 [calls, tokens, top_k]. One token takes each expert in turn, so that none is cached."""
    rng = np.random.default_rng(0)
    if tokens == 1:
        chosen = rng.permutation(experts)[: experts // top_k * top_k].reshape(-1, 1, top_k)
    else:
        chosen = rng.random((1, tokens, experts)).argsort()[..., :top_k]
    return chosen.astype(np.int32)


def activations(tokens: int, width: int) -> np.ndarray:
    x = np.random.default_rng(0).standard_normal((tokens, width), np.float32)
    return np.asarray(reference.rms_norm(x, np.ones(width), 0), np.float32)


@dataclass(frozen=True)
class Layer:
    """Every expert is a copy of the same bytes."""

    format: Format
    hidden: int
    inner: int
    experts: int

    @property
    def weights_each(self) -> int:
        return 3 * self.hidden * self.inner

    @property
    def bytes_each(self) -> int:
        return self.format.size(self.weights_each)

    def matrix_bytes(self) -> np.ndarray:
        """The blocks of a gate, and of an up and a down matrix too."""
        rng = np.random.default_rng(0)
        rows = reference.random_blocks(self.format, (64, self.hidden), rng)
        if self.format.shares_scales:
            rows.reshape(-1, self.format.block_bytes)[:, :2] = rows[0, :2]
        return np.tile(rows, (self.inner // 64, 1)).ravel()


class LoadedLayer:
    def __init__(self, ops: Ops, layer: Layer, folder: Path, top_k: int) -> None:
        """A CPU back end must copy its weights, or all experts would share their memory."""
        self._ops, self.layer = ops, layer
        shapes = (layer.inner, layer.hidden), (layer.hidden, layer.inner)
        if isinstance(layer.format, TrellisFormat):
            rng = np.random.default_rng(0)
            stored = [
                reference.random_tensor(folder, layer.format, each, rng)[0] for each in shapes
            ]
        else:
            path = folder / f"{layer.format.name}-{layer.hidden}"
            path.write_bytes(layer.matrix_bytes().tobytes())
            stored = [StoredTensor(path.name, path, 0, each, layer.format) for each in shapes]
        up, down = ((each,) * layer.experts for each in stored)
        share = ExpertShare(range(layer.experts))
        self._bank = ops.expert_bank(ExpertWeights(up, up, down), top_k, share)

    def runner(self, chosen: np.ndarray) -> tuple[Callable[[], None], np.ndarray]:
        """What makes a call for each routing, and the first token's result for one expert."""
        ops, (calls, tokens, top_k), hidden = self._ops, chosen.shape, self.layer.hidden
        x, ones = self._put(activations(tokens, hidden)), self._put(np.ones(hidden, np.float32))
        weights = self._put(np.full((tokens, top_k), 1 / top_k / calls, np.float32))
        choices = [Routing(self._put(each), weights) for each in chosen]
        normed, out = ops.operand("normed", tokens, hidden), ops.buffer("out", tokens, hidden)
        result = ops.host_array((1, hidden), "float32")

        def step() -> None:
            for routing in choices:
                ops.mix_experts(normed, self._bank, routing, 1.0, out)

        def first_step() -> None:
            ops.rms_norm(x, ones, 0, normed)
            ops.clear(out)
            step()
            ops.download(out[:1], result)

        ops.run(first_step)
        return ops.record(step) if tokens <= SMALL_STEP else lambda: ops.run(step), result[0]

    def _put(self, values: np.ndarray) -> object:
        ops = self._ops
        host = ops.host_array(values.shape, values.dtype.name)
        host[...] = values
        buffer = ops.allocate(values.shape, values.dtype.name)
        ops.run(lambda: ops.upload(host, buffer))
        return buffer

"""Turns a row of logits into a token.

Every filter is a threshold, so tokens that tie are kept or dropped together, and only the few
tokens above the threshold are exponentiated or sorted.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from engine.errors import EngineError
from engine.kernels.ops import Draw
from engine.runtime.requests import Logprob, Sampling

_CHUNKS = 2048
# Tokens that weigh less are left out: a whole vocabulary of them stays below float32's precision.
_NEGLIGIBLE = 1e-7 / 2**18
# Below this, temperature is zero as far as float32 can tell.
_COLDEST = 1e-5


class NonFiniteLogitsError(EngineError):
    def __init__(self) -> None:
        super().__init__(
            "The model's output is not finite (NaN or infinity). Its file may be damaged: "
            "download it again, and check this machine with `python -m engine.doctor --self-test`."
        )


class Sampler:
    """One sequence's sampler: it remembers the tokens that it gave."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._filters = _filters(sampling)
        self._random = np.random.default_rng(sampling.seed)
        self._foreseen: deque[float] = deque()
        penalties = (sampling.repetition_penalty, sampling.presence_penalty)
        neutral = penalties == (1, 0) and sampling.frequency_penalty == 0
        self._penalties = None if neutral else _Penalties(sampling, prompt)
        self._biased = np.array([token for token, _ in sampling.logit_bias], np.intp)
        self._biases = np.array([amount for _, amount in sampling.logit_bias], np.float32)

    @property
    def is_plain(self) -> bool:
        """Whether a Draw says all that it does."""
        return self._penalties is None and not len(self._biased)

    def draw(self) -> Draw:
        """For the next token. A seed gives the same ones, whichever processor then applies them."""
        fraction = self._foreseen.popleft() if self._foreseen else self._random.random()
        return Draw(*self._filters, fraction)

    def foresee(self, count: int) -> list[Draw]:
        """What the next calls of `draw` will give."""
        while len(self._foreseen) < count:
            self._foreseen.append(self._random.random())
        return [Draw(*self._filters, self._foreseen[ahead]) for ahead in range(count)]

    def sample(self, logits: np.ndarray) -> int:
        """`logits` is changed meanwhile, and put back."""
        if not len(self._biased):
            return self._penalise_and_choose(logits)
        original = logits[self._biased]
        logits[self._biased] = original + self._biases
        token = self._penalise_and_choose(logits)
        logits[self._biased] = original
        return token

    def _penalise_and_choose(self, logits: np.ndarray) -> int:
        if self._penalties is None:
            return choose(logits, self.draw())
        seen = self._penalties.tokens
        original = logits[seen]
        logits[seen] = self._penalties.apply(original)
        token = choose(logits, self.draw())
        logits[seen] = original
        self._penalties.count(token)
        return token


def _filters(sampling: Sampling) -> tuple[float, float, int, float, float]:
    """A Draw, but for its fraction."""
    if sampling.temperature < _COLDEST or sampling.top_k == 1:
        return math.inf, 0.0, 0, 1.0, 0.0
    # Top-p needs the mass of what min-p drops.
    least = max(_NEGLIGIBLE, sampling.min_p) if sampling.top_p == 1 else _NEGLIGIBLE
    depth, top_k = -sampling.temperature * math.log(least), min(sampling.top_k, 2**24)
    return 1 / sampling.temperature, depth, top_k, sampling.top_p, sampling.min_p


def choose(logits: np.ndarray, draw: Draw) -> int:
    if draw.coldness == math.inf:
        token = int(logits.argmax())
        _require_finite(logits[token])
        return token

    best, floor = _best_and_floor(logits, draw.top_k)
    tokens, values = _at_least(logits, max(floor, best - draw.depth))
    weights = _weights(values, best, draw.coldness)
    if 0 < draw.top_k < len(values):
        weights *= values >= _kth_largest(values, draw.top_k)
    if draw.top_p < 1:
        nucleus = _nucleus(weights, draw.top_p)
        tokens, weights = nucleus if tokens is None else tokens[nucleus], weights[nucleus]
    if draw.min_p:
        weights *= weights >= draw.min_p
    chosen = _pick(weights, draw.fraction)
    return chosen if tokens is None else int(tokens[chosen])


def score(logits: np.ndarray, token: int, alternatives: int) -> Logprob:
    best, floor = _best_and_floor(logits, alternatives)
    log_total = best + math.log(_weights(logits, best, 1.0).sum())
    top = {}
    if alternatives:
        tokens = np.flatnonzero(logits >= floor)
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")[:alternatives]]
        top = {int(other): float(logits[other]) - log_total for other in tokens}
    return Logprob(token, float(logits[token]) - log_total, top)


class _Penalties:
    """Holds each distinct token once, so a step costs a few vector operations."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        # In order, so that the logits are read from start to end.
        seen = sorted(set(prompt)) if sampling.repetition_penalty != 1 else []
        self._slots = {token: slot for slot, token in enumerate(seen)}
        self.tokens = np.fromiter(self._slots, np.intp, len(seen))
        self._deductions = np.zeros(len(seen), np.float32)
        self._generated: set[int] = set()

    def apply(self, logits: np.ndarray) -> np.ndarray:
        factor = self._sampling.repetition_penalty
        # A positive logit is divided and a negative one multiplied, with no branch to mispredict.
        pick = np.minimum if factor > 1 else np.maximum
        scaled: np.ndarray = pick(logits / factor, logits * factor)
        scaled -= self._deductions
        return scaled

    def count(self, token: int) -> None:
        slot = self._slots.setdefault(token, len(self._slots))
        if slot == len(self.tokens):
            self.tokens = np.append(self.tokens, token)
            self._deductions = np.append(self._deductions, np.float32(0))
        if token not in self._generated:
            self._generated.add(token)
            self._deductions[slot] += self._sampling.presence_penalty
        self._deductions[slot] += self._sampling.frequency_penalty


def _require_finite(best: float) -> None:
    # A maximum is NaN if any logit is. Minus infinity elsewhere only rules a token out.
    if not math.isfinite(best):
        raise NonFiniteLogitsError


def _best_and_floor(logits: np.ndarray, k: int) -> tuple[float, float]:
    """The largest logit, and a value that the `k` largest reach (minus infinity for none).

    The k-th largest of the chunks' maxima is such a value, and one pass finds it.
    """
    if 0 < k <= _CHUNKS <= len(logits):
        whole = len(logits) // _CHUNKS * _CHUNKS
        maxima = np.concatenate((logits[:whole].reshape(-1, _CHUNKS).max(axis=0), logits[whole:]))
    else:
        maxima = logits
    best = float(maxima.max())
    _require_finite(best)
    return best, _kth_largest(maxima, k) if 0 < k <= len(maxima) else -math.inf


def _kth_largest(values: np.ndarray, k: int) -> float:
    return float(np.partition(values, -k)[-k])


def _at_least(values: np.ndarray, floor: float) -> tuple[np.ndarray | None, np.ndarray]:
    """Indices and values; or None and every value, where picking out would cost more."""
    kept = values >= floor
    if np.count_nonzero(kept) > len(values) // 8:
        return None, values
    indices = np.flatnonzero(kept)
    return indices, values[indices]


def _weights(logits: np.ndarray, best: float, coldness: float) -> np.ndarray:
    """Probabilities, scaled so that the largest is 1."""
    weights: np.ndarray = logits - best
    weights *= coldness
    np.exp(weights, out=weights)
    return weights


def _nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """The indices of the likeliest tokens that add up to `top_p`."""
    needed = top_p * float(weights.sum())
    # Most of the mass is in few tokens, so look among those first.
    for floor in (1e-3, 1e-4, 1e-5, 1e-6, 0.0):
        indices = np.flatnonzero(weights > floor)
        head = weights[indices]
        if head.sum(dtype=np.float64) >= needed:
            break
    ranked = np.sort(head)[::-1]
    last = min(int(ranked.cumsum(dtype=np.float64).searchsorted(needed)), len(ranked) - 1)
    return indices.compress(head >= ranked[last])


def _pick(weights: np.ndarray, fraction: float) -> int:
    """The index at which the running sum passes `fraction` of the total."""
    if len(weights) <= _CHUNKS:
        return _locate(weights, fraction)[0]
    # Sums are vectorised and running sums are not, so find the chunk first.
    size = -(-len(weights) // 128)
    chunk, fraction = _locate(np.add.reduceat(weights, range(0, len(weights), size)), fraction)
    return chunk * size + _locate(weights[chunk * size : (chunk + 1) * size], fraction)[0]


def _locate(weights: np.ndarray, fraction: float) -> tuple[int, float]:
    """Also return how far into that weight the point lies."""
    running = weights.cumsum(dtype=np.float64)
    point = min(fraction, 1 - 1e-12) * running[-1]
    index = int(running.searchsorted(point, side="right"))
    before = running[index - 1] if index else 0.0
    return index, float((point - before) / weights[index])

"""In a large step, which missing experts the CPU takes, so that it finishes with the link."""

from dataclasses import dataclass

import numpy as np

# First guesses, which timings soon replace.
_RAM_SPEED, _STAGING_SPEED, _MULTIPLY_ADDS = 50e9, 20e9, 600e9
# Of gathering the CPU's rows and starting it.
_START_SECONDS = 400e-6
# What remains of a timing after the next one, and how many timings a guess is worth.
_FADE, _GUESS_WEIGHT = 0.9, 0.01


class CpuCosts:
    """Seconds for an expert, for a pair, and for staging an expert, fitted to what they took."""

    def __init__(self, expert_bytes: int, expert_weights: int) -> None:
        self._guess = expert_bytes / _RAM_SPEED, expert_weights / _MULTIPLY_ADDS
        self.expert, self.pair = self._guess
        self.staging = expert_bytes / _STAGING_SPEED
        self._sums = [0.0] * 5

    def observe(self, experts: int, pairs: int, seconds: float) -> None:
        """Least squares on relative errors, with the guess's proportions as a tie-break."""
        # A page fault or a busy core says little about the next layer.
        seconds = min(seconds, 2 * (experts * self.expert + pairs * self.pair))
        x, y = self._guess[0] * experts / seconds, self._guess[1] * pairs / seconds
        terms = x * x, x * y, y * y, x, y
        self._sums = [_FADE * old + new for old, new in zip(self._sums, terms, strict=True)]
        xx, xy, yy, x, y = self._sums
        total = xx + 2 * xy + yy
        overall, pull = (x + y) / total, _GUESS_WEIGHT * total
        xx, yy, x, y = xx + pull, yy + pull, x + pull * overall, y + pull * overall
        determinant = xx * yy - xy * xy
        self.expert = self._guess[0] * max((yy * x - xy * y) / determinant, overall / 8)
        self.pair = self._guess[1] * max((xx * y - xy * x) / determinant, overall / 8)

    def observe_staging(self, experts: int, seconds: float) -> None:
        self.staging += (1 - _FADE) * (min(seconds / experts, 2 * self.staging) - self.staging)


@dataclass(frozen=True)
class LinkCosts:
    expert: float
    row: float  # for the result of a pair that the CPU ran
    most_rows: int


def divide(
    experts: np.ndarray,
    counts: np.ndarray,
    pinned: np.ndarray,
    cpu: CpuCosts,
    link: LinkCosts,
    backlog: float = 0.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Those of `experts` for the CPU, and the others with the most used first.

    `counts` and `pinned` are for all experts. The link is busy for `backlog` seconds yet.
    """
    staging = np.where(pinned[experts], 0.0, cpu.staging)
    extra = cpu.expert + cpu.pair * counts[experts] - staging
    order = np.argsort(extra, kind="stable")
    rows = np.cumsum(counts[experts][order])
    cpu_time = _START_SECONDS + staging.sum() + np.cumsum(extra[order])
    link_time = backlog + link.expert * np.arange(len(experts))[::-1] + link.row * rows
    times = np.where(rows <= link.most_rows, np.maximum(cpu_time, link_time), np.inf)
    without_cpu = max(staging.sum(), backlog + link.expert * len(experts))
    taken = int(np.argmin(np.concatenate([[without_cpu], times])))
    streamed = experts[order[taken:]]
    return np.sort(experts[order[:taken]]), streamed[np.argsort(-counts[streamed], kind="stable")]

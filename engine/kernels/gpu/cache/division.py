"""In a large step, which missing experts the CPU takes, so that it finishes with the link."""

from dataclasses import dataclass

import numpy as np

# First guesses, which timings soon replace.
_RAM_SPEED, _STAGING_SPEED, _MULTIPLY_ADDS = 50e9, 20e9, 600e9
# Of gathering the CPU's rows and starting it.
_START_SECONDS = 200e-6
# What remains of a timing after the next one, and how many timings a guess is worth.
_FADE, _GUESS_WEIGHT = 0.9, 0.01


class CpuCosts:
    """Seconds for an expert, for a pair, and for staging an expert, fitted to what they took."""

    def __init__(self, expert_bytes: int, expert_weights: int) -> None:
        self._guess = np.array([expert_bytes / _RAM_SPEED, expert_weights / _MULTIPLY_ADDS])
        self.expert, self.pair = self._guess
        self.staging = expert_bytes / _STAGING_SPEED
        self._normal, self._moments = np.zeros((2, 2)), np.zeros(2)

    def observe(self, experts: int, pairs: int, seconds: float) -> None:
        """Least squares on relative errors, with the guess as a tie-break."""
        # A page fault or a busy core says little about the next layer.
        seconds = min(seconds, 2 * (experts * self.expert + pairs * self.pair))
        shares = self._guess * (experts, pairs) / seconds
        self._normal = _FADE * self._normal + np.outer(shares, shares)
        self._moments = _FADE * self._moments + shares
        overall = self._moments.sum() / self._normal.sum()
        pull = _GUESS_WEIGHT * self._normal.sum()
        factors = np.linalg.solve(self._normal + pull * np.eye(2), self._moments + pull * overall)
        self.expert, self.pair = self._guess * np.maximum(factors, overall / 8)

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

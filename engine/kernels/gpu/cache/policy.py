"""Which experts are worth a slot. benchmarks/cache_policy.py replays real routing to check this.

An expert's value blends two fading averages of its demand. Demand is not just whether a token chose
it: an expert that was nearly chosen is likely to be chosen soon.
"""

import numpy as np

# What remains of each average after a token.
FAST_FADE, SLOW_FADE = 0.7, 0.985
FAST_SHARE = 0.35


def value(fast: np.ndarray, slow: np.ndarray) -> np.ndarray:
    return FAST_SHARE * fast + (1 - FAST_SHARE) * slow  # type: ignore[no-any-return]


def after_prompt(
    slow: np.ndarray, counts: np.ndarray, recency: np.ndarray, tokens: int
) -> np.ndarray:
    """The slow average after a large step. `recency` is the counts, faded by SLOW_FADE a token."""
    kept = SLOW_FADE**tokens
    # The whole prompt orders the experts that its end did not use.
    demand = 0.8 * (1 - SLOW_FADE) * recency + 0.2 * (1 - kept) * counts / tokens
    return kept * slow + demand  # type: ignore[no-any-return]

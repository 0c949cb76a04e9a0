"""How long each reply's draft should be, for the most tokens in a given time."""

from collections.abc import Sequence
from typing import NamedTuple

# Drafts must promise this much more speed, as estimates are rough and planning takes time too.
LEAST_GAIN = 1.04


class Choice(NamedTuple):
    speedup: float
    lengths: list[int]


def choose_lengths(
    chances: Sequence[Sequence[float]],
    costs: Sequence[float],
    *,
    round_cost: float = 0.0,
    rereads: bool = False,
) -> Choice:
    """`chances` has for each reply the falling chances that its 1, 2, 3... next guesses hold.

    `costs` are those of the step with 0, 1, 2... drafted tokens. Each token of the longest draft
    adds `round_cost`. With `rereads`, the good part of a draft that fails is read again.
    """
    lengths = [0] * len(chances)
    best, expected, reread = Choice(1.0, lengths.copy()), float(len(chances)), 0.0
    token_cost = (costs[-1] - costs[0]) / max(len(costs) - 1, 1)
    likeliest = sorted((-chance, reply) for reply, own in enumerate(chances) for chance in own)
    for cost, (_, reply) in zip(costs[1:], likeliest, strict=False):
        own, length = chances[reply], lengths[reply]
        expected += own[length]
        if rereads and length:
            reread += length * (own[length - 1] - own[length])
        lengths[reply] += 1
        cost += round_cost * max(lengths) + token_cost * reread
        speedup = expected / len(chances) * costs[0] / cost
        if speedup > max(best.speedup, LEAST_GAIN):
            best = Choice(speedup, lengths.copy())
    return best

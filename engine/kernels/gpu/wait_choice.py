"""Which wait method to use. Needs neither torch nor Triton."""

from collections.abc import Mapping

# In a real step the host's launches cost more than in a round trip alone, and timings are noisy.
_HANDICAPS = {"spin": 1, "host": 2}


def preferred_wait(hand_offs: Mapping[str, float]) -> str:
    """From the seconds of a round trip by each method that works."""
    return min(hand_offs, key=lambda name: _HANDICAPS[name] * hand_offs[name])

"""How often a kind of guess comes true."""

from dataclasses import dataclass

# About this many of the latest guesses count.
_MEMORY = 32


@dataclass
class HitRate:
    value: float
    weight: int = 4  # how many guesses the value stands for

    def note(self, hit: bool) -> None:
        self.weight = min(self.weight + 1, _MEMORY)
        self.value += (hit - self.value) / self.weight

"""How many bits KV keeps of each value, and how a row is rounded to them.

A row is one head's key or value for one token. A Hadamard transform, on blocks of the largest power
of two that divides its size, spreads its outliers over all columns. It is then rounded to levels
from 0 to `top`, one step apart and centred on zero. They cover its largest magnitude, unless that
makes a step wider than `widest_step` allows. A level is worth (2 * level - top) / 2**bits times the
row's float16 scale, which is fitted so that the row's product with its original stays the same:
rounding then adds noise to a score, and does not shrink it.

A head's keys mostly point one way. So a page may keep its first key in float16, as an anchor. Each
key is then a float16 share of that, by projection, and only the rest is rounded.

Kernels transform queries and results instead of undoing the transform of every cached row.
"""

from dataclasses import dataclass

FLOAT16 = 16
QUANTISED_BITS = range(2, 9)


def widest_step(bits: int) -> float:
    """As a multiple of a row's root mean square, or 0 for any. With few levels, clipping pays."""
    return {2: 1.0, 3: 0.6, 4: 0.37}.get(bits, 0.0)


def top_level(bits: int) -> int:
    """Eight bits leave one level out, and so are the int8 from -127 to 127."""
    return min(2**bits - 1, 254)


def row_bytes(size: int, bits: int, anchored: bool = False) -> int:
    if bits == FLOAT16 or size == 0:
        return 2 * size
    units = -(-size // 32)
    return 2 + units * 4 * bits + (2 + units if anchored else 0)


@dataclass(frozen=True)
class CacheMode:
    """Each is FLOAT16 or among QUANTISED_BITS. A latent is both, and takes the keys' bits."""

    keys: int = FLOAT16
    values: int = FLOAT16

    def __str__(self) -> str:
        return f"{self.keys},{self.values}"

    @property
    def rotated_bits(self) -> int:
        """For the small rotated key beside a latent, which alone tells positions apart."""
        return max(self.keys, 8)

    def anchors(self, selected_group: int) -> bool:
        """Whether a KV head's pages have one. Selected rows would each need another page's."""
        return self.keys < 8 and not selected_group

    def head_bytes(self, size: int, selected_group: int) -> int:
        """Of one token in one KV head."""
        keys = row_bytes(size, self.keys, self.anchors(selected_group))
        return keys + row_bytes(size, self.values)

    def latent_bytes(self, latent: int, rotated: int) -> int:
        return row_bytes(latent, self.keys) + row_bytes(rotated, self.rotated_bits)


UNQUANTISED = CacheMode()

"""How much the prefix cache may keep outside the KV pages, and where."""

from dataclasses import dataclass
from pathlib import Path

from engine.runtime.requests import require


@dataclass(frozen=True)
class CacheLimits:
    """Sizes are for all ranks together. None leaves one to be chosen from what is free."""

    ram_gib: float | None = None
    folder: Path | None = None
    disk_gib: float | None = None

    def __post_init__(self) -> None:
        for name, size in (("cache_ram_gib", self.ram_gib), ("cache_disk_gib", self.disk_gib)):
            require(name, size, size is None or 0 <= size <= 1 << 20, "from 0 to 1048576")

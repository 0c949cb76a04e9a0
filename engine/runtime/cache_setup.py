"""Makes the prefix cache that the user's limits and this machine allow."""

from collections.abc import Callable

from engine.layers.decoder import Decoder
from engine.placement.footprint import all_expert_bytes, kv_bytes, loaded_bytes
from engine.placement.probe import probe_machine
from engine.placement.sizes import GIB
from engine.placement.team import Team
from engine.placement.windows import parked_bytes
from engine.runtime.cache_limits import CacheLimits
from engine.runtime.disk_cache import DiskCache, open_folder
from engine.runtime.fingerprint import fingerprint, joined
from engine.runtime.prefix_cache import PrefixCache
from engine.runtime.recurrent_cache import RecurrentCache
from engine.runtime.step import RecurrentRunner

# By default it takes this share of the RAM that the model leaves, up to this size. Where the
# weights seem to leave none, they may be in VRAM or paged from disk, so it still takes a little.
RAM_SHARE, MOST_RAM_GIB = 1 / 4, 32
DISK_GIB = 32


def prepare_cache(
    decoder: Decoder, team: Team, limits: CacheLimits, elsewhere: Callable[[], bytes] = bytes
) -> Callable[[RecurrentRunner], PrefixCache]:
    """Call it before the weights load: a bad folder is then refused at once.

    Once they have loaded, `elsewhere` gives the fingerprints of other machines' parts of a page.
    """
    ram = _default_ram(decoder, team) if limits.ram_gib is None else int(limits.ram_gib * GIB)
    size = int((DISK_GIB if limits.disk_gib is None else limits.disk_gib) * GIB)
    folder = open_folder(limits.folder) if limits.folder else None
    own = fingerprint(decoder, team) if folder else b""

    def make(runner: RecurrentRunner) -> PrefixCache:
        disk = (
            DiskCache(folder, joined(own, elsewhere()), runner.page_bytes, size) if folder else None
        )
        if runner.state_bytes:
            return RecurrentCache(runner, team.plans[0], ram, disk)
        return PrefixCache(runner, team.plans[0].kv_pages, ram, disk)

    return make


def _default_ram(decoder: Decoder, team: Team) -> int:
    """All weights are counted, since the system takes mapped ones for free memory."""
    memory, plan, blocks = probe_machine(with_gpus=False).memory, team.plans[0], decoder.blocks
    dense = [decoder.embedding, *decoder.head.dense_tensors()]
    dense += (tensor for block in blocks for tensor in block.dense_tensors())
    needed = loaded_bytes(dense) + all_expert_bytes(blocks)
    needed += kv_bytes(blocks[: plan.gpu.first_block] if plan.gpu else blocks, plan)
    needed += parked_bytes(blocks[plan.gpu.first_block :] if plan.gpu else (), plan)
    available = min(memory.available, memory.commit_available or memory.available)
    least = min(GIB, available / 16)
    return int(min(max(least, (available - needed) * RAM_SHARE), MOST_RAM_GIB * GIB))

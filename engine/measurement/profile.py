"""Where a decoded token's time goes, and how fast this machine's bandwidths allow it to be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from engine.kernels.ops import ExpertCounts
from engine.layers.decoder import Block
from engine.layers.feed_forward import MixtureOfExperts
from engine.measurement.speeds import Figures
from engine.placement.footprint import loaded_bytes
from engine.placement.layout import Layout
from engine.placement.windows import widest_window

_MEANINGS = {
    "all": "",
    "dense": "all but the mixtures of experts, and the gap between steps",
    "hits": "experts on the GPU",
    "pcie": "fetching missed experts",
    "waiting": "for the CPU's experts, after that",
    "cpu": "its experts, mostly beside the above",
}
_SOURCES = {
    "ram": "read from RAM",
    "vram": "read from VRAM",
    "fetched": "missed and fetched",
    "computed": "missed and run by the CPU",
    "foreseen": "fetched ahead",
}
_LINKS = {"ram": "RAM", "to_gpu": "PCIe", "vram": "VRAM"}


@dataclass(frozen=True)
class Decoding:
    """What was measured of one reply."""

    steps: int
    rate: float
    context: int  # on average
    before: ExpertCounts | None
    after: ExpertCounts | None


@dataclass(frozen=True)
class Profile:
    """Times and sizes are for one token. Rates are bytes or tokens a second."""

    seconds: dict[str, float]
    bytes: dict[str, float]
    bandwidths: Figures
    hit_rate: float | None
    ceiling: float | None

    def lines(self) -> Iterator[str]:
        for name, seconds in self.seconds.items():
            yield f"{name:<10}{1e3 * seconds:>10.2f} ms a token   {_MEANINGS[name]}".rstrip()
        if self.hit_rate is not None:
            yield f"{'hit rate':<10}{100 * self.hit_rate:>10.1f} %"
        for name, size in self.bytes.items():
            yield f"{'':<10}{size / 1e6:>10.1f} MB a token   {_SOURCES[name]}"
        if self.ceiling is None:
            yield "No ceiling: it takes one rank, and bandwidths that could be measured."
            return
        speeds = (f"{_LINKS[name]} {rate / 1e9:.1f} GB/s" for name, rate in self.bandwidths.items())
        share = 1 / self.seconds["all"] / self.ceiling
        yield f"{'ceiling':<10}{self.ceiling:>10.1f} tokens/s     {share:.0%} reached"
        yield f"{'':<10}from {', '.join(speeds)}"


def profile_of(decoding: Decoding, layout: Layout, speeds: Figures) -> Profile:
    speeds = speeds if layout.team.ranks == 1 else {}
    if decoding.after:
        pairs = zip(decoding.after, decoding.before or ExpertCounts(), strict=True)
        each = ExpertCounts._make((after - before) / decoding.steps for after, before in pairs)
        return _with_a_cache(1 / decoding.rate, each, speeds)
    decoder, on_cpu = layout.decoder, len(layout.on_cpu(0))
    sizes = {"ram": _bytes_read(decoder.blocks[:on_cpu], decoding.context)}
    if layout.cards:
        sizes["vram"] = _bytes_read(decoder.blocks[on_cpu:], decoding.context)
    sizes["vram" if layout.cards else "ram"] += loaded_bytes(decoder.head.dense_tensors())
    sizes = {name: size for name, size in sizes.items() if size and layout.team.ranks == 1}
    speeds = {name: speeds[name] for name in sizes if name in speeds}
    known = sizes and len(speeds) == len(sizes)
    ceiling = 1 / sum(size / speeds[name] for name, size in sizes.items()) if known else None
    return Profile({"all": 1 / decoding.rate}, sizes, speeds, None, ceiling)


def _with_a_cache(total: float, each: ExpertCounts, speeds: Figures) -> Profile:
    """At the ceiling, misses use both links in full, and all else takes as long as it did."""
    missing = each.link_seconds + each.wait_seconds
    seconds = {
        "all": total,
        "dense": total - each.seconds,
        "hits": each.seconds - missing,
        "pcie": each.link_seconds,
        "waiting": each.wait_seconds,
        "cpu": each.cpu_seconds,
    }
    sizes = {name: float(getattr(each, name)) for name in ("fetched", "computed", "foreseen")}
    speeds = {name: speeds[name] for name in ("to_gpu", "ram") if name in speeds}
    ceiling = None
    if len(speeds) == 2:
        ceiling = 1 / ((each.fetched + each.computed) / sum(speeds.values()) + total - missing)
    return Profile(seconds, sizes, speeds, each.hits / each.uses if each.uses else None, ceiling)


def _bytes_read(blocks: Sequence[Block], context: int) -> float:
    size = 0
    for block in blocks:
        seen = min(context, widest_window([block]) or context)
        size += loaded_bytes(block.dense_tensors()) + seen * block.attention.kv_bytes_per_token
        if isinstance(layer := block.feed_forward, MixtureOfExperts):
            size += layer.top_k * layer.experts.bytes_each
    return size

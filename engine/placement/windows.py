"""How much of its sliding layers' KV a card holds. The rest waits in RAM."""

from collections.abc import Iterable, Sequence

from engine.kernels.ops import PAGE_TOKENS, pages_for
from engine.layers.attention import Attention
from engine.layers.decoder import Block
from engine.placement.plan import Plan


def widest_window(blocks: Iterable[Block]) -> int:
    """0 if none slides."""
    layers = (block.attention for block in blocks)
    return max((each.window for each in layers if isinstance(each, Attention)), default=0)


def window_page_bytes(blocks: Iterable[Block]) -> int:
    return PAGE_TOKENS * sum(b.attention.kv_bytes_per_token for b in blocks if widest_window([b]))


def sequence_pages(blocks: Iterable[Block]) -> int:
    """What one sequence's window can touch, beyond its share of the step's own pages."""
    return pages_for(widest_window(blocks)) + 2


def window_pages(blocks: Sequence[Block], plan: Plan) -> int:
    """Those that the card has room for, which are enough for any step."""
    if not (plan.parks_windows and widest_window(blocks)):
        return plan.kv_pages
    most = pages_for(plan.step_tokens) + plan.step_sequences * sequence_pages(blocks)
    return min(most, plan.kv_pages)


def spared_vram(blocks: Sequence[Block], plan: Plan) -> int:
    return (plan.kv_pages - window_pages(blocks, plan)) * window_page_bytes(blocks)


def parked_bytes(blocks: Sequence[Block], plan: Plan) -> int:
    """The most RAM that it takes, since every page may have a copy there."""
    return plan.kv_pages * window_page_bytes(blocks) if spared_vram(blocks, plan) else 0

"""Owns the KV pages: it leases them to sequences, and keeps what those leave for later ones."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from engine.kernels.ops import PAGE_TOKENS, pages_for
from engine.runtime.disk_cache import DiskCache
from engine.runtime.pages import PageAllocator
from engine.runtime.prefix_tree import FULL_PAGE, TOKEN_BYTES, Node, pack
from engine.runtime.step import StateSlots, StepRunner

# A node counts as older than its parent, so that the disk loses conversations from their ends.
_OLDER_NS = 1000
# Lending fewer bytes than this would not repay the copying.
SLACK_BYTES = 256 << 20


@dataclass(eq=False)
class Lease:
    """A sequence's pages. Its full ones are nodes of the tree, which others may share."""

    size: int  # the pages that it has been promised
    nodes: list[Node]
    # The tokens to look for in the cache. None once `restore` has found all that it can.
    wanted: bytes | None
    pages: list[int] = field(default_factory=list)
    length: int = 0  # tokens whose KV is in the pages
    # Its KV fell short of the recurrent state that it was to resume at. It can only be released.
    is_stranded: bool = False

    @property
    def owed(self) -> int:
        ready = sum(node.page is not None for node in self.nodes[len(self.pages) :])
        return self.size - len(self.pages) - ready


class PrefixCache:
    """Idle nodes go from the pages to RAM, and from there to nowhere, the least recent first.

    A lease holds a whole path from the root and lets go of its end first, so no node leaves
    before those below it. The disk gets a copy of every node, whatever else has one.
    """

    def __init__(
        self, runner: StepRunner, pages: int, ram_bytes: int = 0, disk: DiskCache | None = None
    ) -> None:
        self._runner = runner
        self._allocator = PageAllocator(pages)
        self._ram_pages = ram_bytes // runner.page_bytes
        self._slack_pages = SLACK_BYTES // runner.page_bytes
        self._disk = disk
        self._root = Node(None, b"", disk.identity if disk else b"")
        self._leases: list[Lease] = []
        self._in_page: dict[int, Node] = {}
        self._in_ram = 0
        # Ordered sets, the oldest first.
        self._idle_in_pages: OrderedDict[Node, None] = OrderedDict()
        self._idle_in_ram: OrderedDict[Node, None] = OrderedDict()
        self._unsaved: OrderedDict[Node, None] = OrderedDict()
        runner.kv_extent = 0

    @property
    def idle_pages(self) -> int:
        return len(self._idle_in_pages)

    @property
    def leased_pages(self) -> int:
        return self._allocator.count - self._allocator.free - self.idle_pages

    @property
    def ram_bytes(self) -> int:
        return self._in_ram * self._runner.page_bytes

    @property
    def disk_bytes(self) -> int:
        return self._disk.used_bytes if self._disk else 0

    # Leases

    def lease(self, tokens: int, wanted: bytes) -> Lease | None:
        """Promise room for `tokens`, if there is any. Call `restore` next, while it has a want."""
        nodes, size = self._root.path_of(wanted), pages_for(tokens)
        shared = sum(node.holders > 0 and node.page is not None for node in nodes)
        if size - shared > self._spare():
            return None
        for node in nodes:
            self._hold(node)
        self._leases.append(lease := Lease(size, nodes, wanted))
        self._note_use(nodes)
        return lease

    def restore(self, lease: Lease) -> None:
        """Give the lease one more page of the tokens that it wants, or what there is of one."""
        assert lease.wanted is not None
        index = len(lease.pages)
        if index < len(lease.nodes):
            node = lease.nodes[index]
            lease.pages.append(self._bring_back(node) if node.page is None else node.page)
            lease.length += PAGE_TOKENS
            return
        tokens = lease.wanted[index * FULL_PAGE : (index + 1) * FULL_PAGE]
        parent = self._last_node(lease)
        closest, length = parent.closest_child(tokens)
        found = self._disk.find(parent, tokens, length) if self._disk else None
        # Part of a page is always copied, as the sequence will write to the rest.
        length, contents = found or (length, self._contents(closest) if closest else None)
        if contents is not None:
            lease.pages.append(self._page_with(contents))
            lease.length += length
        if length < PAGE_TOKENS:
            lease.wanted = None
        else:
            self._publish(lease, tokens, saved=found is not None)

    def grow(self, lease: Lease, tokens: int) -> bool:
        """Whether the lease now has a promise of room for `tokens`."""
        more = pages_for(tokens) - lease.size
        if more > 0 and more > self._spare():
            return False
        lease.size += more
        return True

    def provide(self, lease: Lease, tokens: int) -> None:
        """Hand over promised pages, enough for `tokens`."""
        while len(lease.pages) < pages_for(tokens):
            lease.pages.append(self._take_page())

    def next_span(self, lease: Lease, stop: int, prompt: int) -> tuple[int, StateSlots | None]:
        """Where the next span ends, at `stop` or earlier, and its slots. `advance` follows."""
        return stop, None

    @property
    def spare_slots(self) -> int | None:
        """How many spans could have a draft. None where a draft needs no slot."""
        return None

    def draft_slots(self, lease: Lease, known: int, stop: int) -> StateSlots | None:
        """In place of the next span's, if a draft carries it on from `known` tokens to `stop`."""
        return None

    def advance(self, lease: Lease, tokens: list[int], length: int) -> None:
        """Its pages now hold the first `length` of `tokens`. After a draft, it may keep fewer."""
        lease.length = length
        for start in range(len(lease.nodes) * PAGE_TOKENS, length - PAGE_TOKENS + 1, PAGE_TOKENS):
            self._publish(lease, pack(tokens[start : start + PAGE_TOKENS]))

    def release(self, lease: Lease, tokens: list[int]) -> None:
        if rest := tokens[len(lease.nodes) * PAGE_TOKENS : lease.length]:
            self._publish(lease, pack(rest))
        self._note_use(lease.nodes)
        self._end(lease)

    def condemn(self, lease: Lease) -> None:
        """End a lease whose KV may be unsound, and forget all of it that no other is using."""
        self._end(lease)
        if self._disk:
            self._disk.remove(lease.nodes)
        if first := next((node for node in lease.nodes if not node.holders), None):
            self._drop(first)

    # Upkeep, a page at a time. Each returns whether it did anything.

    @property
    def is_saving(self) -> bool:
        return bool(self._disk and (self._unsaved or self._disk.is_working))

    def save_one(self) -> bool:
        if not (self._disk and self._unsaved and self._disk.has_room):
            return False
        node, _ = self._unsaved.popitem(last=False)
        self._disk.write(node, self._contents(node))
        return True

    def save_all(self) -> None:
        while self._disk and self.is_saving:
            while self.save_one():
                pass
            self._disk.drain()

    def lower_extent(self) -> bool:
        """Between steps: spill an idle page, or move the highest page down into a gap."""
        if not self._is_wasteful:
            return False
        if self._allocator.has_gap:
            self._move_down(self._allocator.extent - 1)
        elif self._spills_early:
            self._spill_oldest()
        else:
            return False
        return True

    # The tree

    def _last_node(self, lease: Lease) -> Node:
        return lease.nodes[-1] if lease.nodes else self._root

    def _publish(self, lease: Lease, tokens: bytes, saved: bool = False) -> None:
        """Make the first page that the lease has to itself a node."""
        index, parent = len(lease.nodes), self._last_node(lease)
        node, length = parent.closest_child(tokens)
        if node and length * TOKEN_BYTES == len(tokens):
            if len(node.tokens) == len(tokens) and not (node.holders and node.page is not None):
                self._vacate(node)
                self._settle(node, lease.pages[index])
            elif len(node.tokens) == len(tokens):
                assert node.page is not None
                self._free_page(lease.pages[index])
                lease.pages[index] = node.page
            else:  # a longer node has it all
                return
        else:
            if node and length * TOKEN_BYTES == len(node.tokens):  # this goes on where that ends
                if self._disk:
                    self._disk.remove([node])
                self._drop(node)
            node = parent.add_child(tokens)
            node.saved = saved
            self._settle(node, lease.pages[index])
        self._hold(node)
        lease.nodes.append(node)
        node.used = (parent.used if index else time.time_ns()) - _OLDER_NS
        if self._disk and not node.saved:
            self._unsaved[node] = None

    def _hold(self, node: Node) -> None:
        node.holders += 1
        self._idle_in_pages.pop(node, None)
        self._idle_in_ram.pop(node, None)

    def _end(self, lease: Lease) -> None:
        self._leases.remove(lease)
        for page in lease.pages[len(lease.nodes) :]:
            self._free_page(page)
        for node in reversed(lease.nodes):
            node.holders -= 1
            if not node.holders:
                (self._idle_in_ram if node.page is None else self._idle_in_pages)[node] = None

    def _note_use(self, nodes: list[Node]) -> None:
        if self._disk and nodes:
            now = time.time_ns()
            for depth, node in enumerate(nodes, 1):
                node.used = now - depth * _OLDER_NS
                if not node.saved:
                    self._unsaved[node] = None
            self._disk.touch([node for node in nodes if node.saved])

    def _drop(self, top: Node) -> None:
        for node in top.cut():
            self._vacate(node)
            self._unsaved.pop(node, None)

    # Where a node's KV lies

    def _contents(self, node: Node) -> np.ndarray:
        if node.spilled is not None:
            return node.spilled
        assert node.page is not None
        return self._runner.read_page(node.page)

    def _settle(self, node: Node, page: int) -> None:
        node.page = page
        self._in_page[page] = node

    def _vacate(self, node: Node) -> None:
        self._idle_in_pages.pop(node, None)
        self._idle_in_ram.pop(node, None)
        if node.page is not None:
            del self._in_page[node.page]
            self._free_page(node.page)
        self._in_ram -= node.spilled is not None
        node.page = node.spilled = None

    def _bring_back(self, node: Node) -> int:
        contents = self._contents(node)
        self._vacate(node)  # first, so that the page's last owner can take its place in RAM
        self._settle(node, page := self._page_with(contents))
        return page

    def _spill_oldest(self) -> None:
        node = next(iter(self._idle_in_pages))
        if self._in_ram >= self._ram_pages and self._idle_in_ram:
            self._drop(next(iter(self._idle_in_ram)))
        if self._in_ram >= self._ram_pages:
            self._drop(node)
            return
        contents = self._contents(node)
        self._vacate(node)
        node.spilled = contents
        self._in_ram += 1
        self._idle_in_ram[node] = None

    @property
    def _is_wasteful(self) -> bool:
        """Whether many pages that could be lent are held back for no sequence."""
        unleased = self._allocator.extent - self.leased_pages
        return self._runner.lends_pages and unleased > self._slack_pages

    @property
    def _spills_early(self) -> bool:
        """Whether to spill before pages run out. Not if RAM would lose some of what is in them."""
        return self._is_wasteful and 0 < self.idle_pages <= self._ram_pages

    # Pages

    def _spare(self) -> int:
        return self._allocator.free + self.idle_pages - sum(lease.owed for lease in self._leases)

    def _take_page(self) -> int:
        if not self._allocator.free or (self._spills_early and not self._allocator.has_gap):
            self._spill_oldest()
        page = self._allocator.take()
        self._runner.kv_extent = self._allocator.extent
        return page

    def _free_page(self, page: int) -> None:
        self._allocator.release(page)
        self._runner.kv_extent = self._allocator.extent

    def _page_with(self, contents: np.ndarray) -> int:
        page = self._take_page()
        self._runner.write_page(page, contents)
        return page

    def _move_down(self, page: int) -> None:
        lower = self._page_with(self._runner.read_page(page))
        if node := self._in_page.pop(page, None):
            self._settle(node, lower)
        for lease in self._leases:
            if page in lease.pages:
                lease.pages[lease.pages.index(page)] = lower
        self._free_page(page)

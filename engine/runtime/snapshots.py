"""Copies of recurrent state, each found by all the tokens that led to it."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from engine.runtime.disk_cache import DiskCache
from engine.runtime.prefix_tree import FULL_PAGE, TOKEN_BYTES, Node, digest_after


@dataclass(frozen=True, eq=False)
class Snapshot:
    length: int
    # It has the tokens after the last whole page, and its parent stands for those before.
    node: Node
    contents: np.ndarray


class Snapshots:
    """RAM keeps the most recently used. The disk gets a copy of each, beside the KV pages."""

    def __init__(self, size: int, ram_bytes: int, disk: DiskCache | None) -> None:
        self._size, self._most, self._disk = size, ram_bytes // size, disk
        self._in_ram: OrderedDict[bytes, Snapshot] = OrderedDict()  # the oldest first
        self._unsaved: dict[Snapshot, None] = {}

    @property
    def has_place(self) -> bool:
        return bool(self._most or self._disk)

    @property
    def ram_bytes(self) -> int:
        return len(self._in_ram) * self._size

    @property
    def is_saving(self) -> bool:
        return bool(self._unsaved)

    def add(self, tokens: bytes, contents: np.ndarray) -> Node:
        *_, (start, parent) = self._parents(tokens)
        snapshot = _snapshot(start, parent, tokens[start:], contents)
        self.use(snapshot)
        return snapshot.node

    def find(self, tokens: bytes) -> Snapshot | None:
        """The longest that `tokens` begin with."""
        by_parent: dict[bytes, list[Snapshot]] = {}
        for each in self._in_ram.values():
            assert each.node.parent
            by_parent.setdefault(each.node.parent.digest, []).append(each)
        for start, parent in reversed(list(self._parents(tokens))):
            rest = tokens[start : start + FULL_PAGE]
            fit = [s for s in by_parent.get(parent.digest, ()) if rest.startswith(s.node.tokens)]
            best = max(fit, key=lambda each: each.length, default=None)
            beyond = len(best.node.tokens) if best else 0
            if self._disk and (found := self._disk.find_whole(parent, rest, beyond, self._size)):
                best = _snapshot(start, parent, *found)
                best.node.saved = True
            if best:
                return best
        return None

    def use(self, snapshot: Snapshot) -> None:
        node = snapshot.node
        node.used = time.time_ns()
        self._leave_ram(node.digest)
        self._in_ram[node.digest] = snapshot
        if self._disk and node.saved:
            self._disk.touch([node])
        elif self._disk:
            self._unsaved[snapshot] = None
        while len(self._in_ram) > self._most:
            self.save_one()
            self._leave_ram(next(iter(self._in_ram)))

    def forget(self, node: Node) -> None:
        self._leave_ram(node.digest)
        if self._disk:
            self._disk.remove([node])

    def save_one(self) -> bool:
        if not (self._disk and self._unsaved and self._disk.has_room):
            return False
        snapshot = next(iter(self._unsaved))
        del self._unsaved[snapshot]
        self._disk.write(snapshot.node, snapshot.contents)
        return True

    def _leave_ram(self, digest: bytes) -> None:
        if snapshot := self._in_ram.pop(digest, None):
            self._unsaved.pop(snapshot, None)

    def _parents(self, tokens: bytes) -> Iterator[tuple[int, Node]]:
        """Where each page starts, with a node for all before it that no KV page's node equals."""
        digest = digest_after(self._disk.identity if self._disk else b"", b"state")
        for start in range(0, len(tokens), FULL_PAGE):
            yield start, Node(None, b"", digest)
            digest = digest_after(digest, tokens[start : start + FULL_PAGE])


def _snapshot(start: int, parent: Node, rest: bytes, contents: np.ndarray) -> Snapshot:
    node = Node(parent, rest, digest_after(parent.digest, rest))
    return Snapshot((start + len(rest)) // TOKEN_BYTES, node, contents)

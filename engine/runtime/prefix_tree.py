"""The tokens of many conversations as one tree, with a node for each page."""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from engine.kernels.ops import PAGE_TOKENS

# Tokens are packed into bytes, which are quick to compare and to hash.
TOKEN_BYTES = 4
FULL_PAGE = PAGE_TOKENS * TOKEN_BYTES
_BY_TOKENS = attrgetter("tokens")


def pack(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()


def digest_after(earlier: bytes, tokens: bytes) -> bytes:
    return hashlib.blake2b(earlier + tokens, digest_size=16).digest()


def common_tokens(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length // TOKEN_BYTES
    differs = np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)
    return int(differs.argmax()) // TOKEN_BYTES


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """Only a full node has children, and no child's tokens begin with all of another's."""

    parent: "Node | None"
    tokens: bytes
    digest: bytes  # of the model, and of all tokens from the root to here
    children: list["Node"] = field(default_factory=list)  # sorted by their tokens
    # Its KV is in a page, or else in an array.
    page: int | None = None
    spilled: np.ndarray | None = None
    holders: int = 0
    # For the disk: whether it is there, and when it was last used, in nanoseconds.
    saved: bool = False
    used: int = 0

    def closest_child(self, tokens: bytes) -> tuple["Node | None", int]:
        """The child that has the most leading tokens in common with these, and how many."""
        at = bisect_left(self.children, tokens, key=_BY_TOKENS)
        best, most = None, 0
        for child in self.children[max(0, at - 1) : at + 1]:
            if (length := common_tokens(child.tokens, tokens)) > most:
                best, most = child, length
        return best, most

    def path_of(self, tokens: bytes) -> list["Node"]:
        """The full nodes below this one that `tokens` begin with."""
        path, node = [], self
        for start in range(0, len(tokens), FULL_PAGE):
            child, length = node.closest_child(tokens[start : start + FULL_PAGE])
            if child is None or length < PAGE_TOKENS:
                break
            path.append(node := child)
        return path

    def add_child(self, tokens: bytes) -> "Node":
        child = Node(self, tokens, digest_after(self.digest, tokens))
        insort(self.children, child, key=_BY_TOKENS)
        return child

    def cut(self) -> Iterator["Node"]:
        """Take it out of the tree, and yield it and all below it."""
        assert self.parent
        siblings = self.parent.children
        del siblings[bisect_left(siblings, self.tokens, key=_BY_TOKENS)]
        left = [self]
        while left:
            node = left.pop()
            left += node.children
            node.children = []
            yield node

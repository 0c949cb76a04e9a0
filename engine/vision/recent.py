"""The arrays that were made from the latest images."""

import threading
from collections import OrderedDict
from collections.abc import Callable

import numpy as np


class RecentArrays:
    """The least recently used go first. Any thread may use it."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._arrays: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, digest: bytes, make: Callable[[], np.ndarray]) -> np.ndarray:
        with self._lock:
            if digest in self._arrays:
                self._arrays.move_to_end(digest)
                return self._arrays[digest]
        array = make()
        with self._lock:
            if self._arrays.setdefault(digest, array) is array:
                self._room -= array.nbytes
            while self._room < 0:
                self._room += self._arrays.popitem(last=False)[1].nbytes
        return array

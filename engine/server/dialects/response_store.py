"""Recent answers of /v1/responses, which later requests may refer to. They stay in memory only."""

import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from engine.server.body import Json
from engine.server.limits import MAX_STORED_BYTES

_POINTER_BYTES = 8


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that items need no index of their own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class _Entry(NamedTuple):
    """As JSON, whose size is plain to see."""

    items: tuple[str, ...]  # of the input
    response: str

    @property
    def own_bytes(self) -> int:
        return _POINTER_BYTES * len(self.items) + len(self.response)


class ResponseStore:
    """The least recently used go first. Any thread may use it."""

    def __init__(self, most_bytes: int = MAX_STORED_BYTES) -> None:
        self._room = most_bytes
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        # Each turn repeats the items of those before it, so entries share one copy of each.
        self._copies: dict[str, str] = {}
        self._uses: Counter[str] = Counter()

    def keep(self, items: Iterable[str], response: Json) -> None:
        written = json.dumps(response)
        with self._lock:
            self._entries[response["id"]] = entry = _Entry(tuple(map(self._share, items)), written)
            self._room -= entry.own_bytes
            while self._room < 0:
                self._release(self._entries.popitem(last=False)[1])

    def forget(self, id: str) -> bool:
        with self._lock:
            if entry := self._entries.pop(id, None):
                self._release(entry)
        return entry is not None

    def response(self, id: str) -> Json | None:
        entry = self._find(id)
        return json.loads(entry.response) if entry else None

    def conversation(self, id: str) -> list[Json] | None:
        """The items of a response's input, then those of its output."""
        if (entry := self._find(id)) is None:
            return None
        return [*map(json.loads, entry.items), *json.loads(entry.response)["output"]]

    def item(self, id: str) -> Json | None:
        response = self.response("resp_" + id.partition("_")[2].partition("_")[0])
        items = response["output"] if response else ()
        return next((item for item in items if item["id"] == id), None)

    def _share(self, item: str) -> str:
        self._room -= 0 if item in self._copies else len(item)
        self._uses[item] += 1
        return self._copies.setdefault(item, item)

    def _release(self, entry: _Entry) -> None:
        self._room += entry.own_bytes
        for item in entry.items:
            self._uses[item] -= 1
            if not self._uses[item]:
                del self._uses[item], self._copies[item]
                self._room += len(item)

    def _find(self, id: str) -> _Entry | None:
        with self._lock:
            if id in self._entries:
                self._entries.move_to_end(id)
            return self._entries.get(id)

"""Recent answers of /v1/responses, which later requests may refer to. They stay in memory only."""

import json
import threading
from collections import OrderedDict

from engine.server.body import Json
from engine.server.limits import MAX_STORED_BYTES


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that items need no index of their own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """The least recently used go first. Any thread may use it."""

    def __init__(self, most_bytes: int = MAX_STORED_BYTES) -> None:
        self._room = most_bytes
        self._lock = threading.Lock()
        # The input and the response, as JSON, whose size is plain to see.
        self._entries: OrderedDict[str, tuple[str, str]] = OrderedDict()

    def keep(self, input_json: str, response: Json) -> None:
        entry = input_json, json.dumps(response)
        with self._lock:
            self._entries[response["id"]] = entry
            self._room -= sum(map(len, entry))
            while self._room < 0:
                self._room += sum(map(len, self._entries.popitem(last=False)[1]))

    def forget(self, id: str) -> bool:
        with self._lock:
            entry = self._entries.pop(id, ())
            self._room += sum(map(len, entry))
        return bool(entry)

    def response(self, id: str) -> Json | None:
        entry = self._find(id)
        return json.loads(entry[1]) if entry else None

    def conversation(self, id: str) -> list[Json] | None:
        """The items of a response's input, then those of its output."""
        entry = self._find(id)
        return json.loads(entry[0]) + json.loads(entry[1])["output"] if entry else None

    def item(self, id: str) -> Json | None:
        response = self.response("resp_" + id.partition("_")[2].partition("_")[0])
        items = response["output"] if response else ()
        return next((item for item in items if item["id"] == id), None)

    def _find(self, id: str) -> tuple[str, str] | None:
        with self._lock:
            if id in self._entries:
                self._entries.move_to_end(id)
            return self._entries.get(id)

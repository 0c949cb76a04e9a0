"""Server-sent events, with keep-alives."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable

from starlette.types import Send

from engine.server.generation import Frame

# In ASCII, since some clients split lines at characters such as U+2028.
encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
)


class EventStream:
    """The status line waits for the first frame, so that an early failure can have its own."""

    def __init__(self, send: Send) -> None:
        self.begun = False
        self._send = send
        self._in_order = asyncio.Lock()
        self._last_write = time.monotonic()

    async def write(self, frames: Iterable[Frame]) -> None:
        if not (text := "".join(map(_encode, frames))):
            return
        self._last_write = time.monotonic()
        async with self._in_order:
            if not self.begun:
                start = {"type": "http.response.start", "status": 200, "headers": list(_HEADERS)}
                await self._send(start)
                self.begun = True
            body = {"type": "http.response.body", "body": text.encode(), "more_body": True}
            await self._send(body)

    async def keep_alive(self, seconds: float, frames: Callable[[], Iterable[Frame]]) -> None:
        """Until it is cancelled, write `frames` whenever nothing else has been for `seconds`."""
        while True:
            if (wait := self._last_write + seconds - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await self.write(frames())

    async def end(self) -> None:
        await self._send({"type": "http.response.body", "body": b""})


def _encode(frame: Frame) -> str:
    if isinstance(frame, str):
        return frame
    name = f"event: {frame['type']}\n" if "type" in frame else ""
    return f"{name}data: {encode_json(frame)}\n\n"

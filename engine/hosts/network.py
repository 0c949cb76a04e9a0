"""All that passes between machines, as tensors of bytes over gloo."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch

from engine.hosts.rendezvous import Group, meet
from engine.hosts.roster import Roster

NOTE_BYTES = 4096
# A load may hold Python's lock for long, so machines then get this many time-outs.
LOADING_TIMEOUTS = 4
BEATS_PER_TIMEOUT = 10
WAITING_SECONDS = 0.5
# Only the heartbeat judges who is lost. Everything else waits for as long as it takes.
_FOREVER = timedelta(days=3650)
# Gloo sends only once the receiver has asked, naming the size. So frames of one size are asked for
# in advance, and a short message then takes half a round trip.
_MOST_FRAMES, _AWAITED_FRAMES = 8, 32
# Frames are asked for and released this many at a time, so that few tokens wake a thread for it.
_BATCH = 32
_NOTE, _FRAME, _REST = range(3)  # tags
_LENGTH = 8  # bytes at the start of a message
_ECHO_SECONDS = 2.0
_CLOSED = "its connection closed"


class Network:
    """The machines form a ring. After `on_loss`, calls never return: the front ends the worker."""

    def __init__(
        self,
        roster: Roster,
        patience: float,
        on_loss: Callable[[str], None],
        on_waiting: Callable[[], None],
    ) -> None:
        self.roster = roster
        self.loading = True
        self._on_loss, self._on_waiting = on_loss, on_waiting
        self._next = (roster.rank + 1) % roster.count
        self._previous = (roster.rank - 1) % roster.count
        # Each follower's heartbeat has a group of its own: it then waits behind no long message,
        # and its time-out, which closes the whole group, casts no blame on another machine.
        followers = [roster.rank] if roster.rank else range(1, roster.count)
        pairs = {f"beat/{each}": (0, each) for each in followers}
        self._data, *beats = meet(roster, patience, {"data": range(roster.count), **pairs})
        self._frame = 0
        # Transfers hold their memory until they have been awaited.
        self._sending: list[Any] = []
        self._sent: SimpleQueue[list[Any]] = SimpleQueue()
        self._arrived: SimpleQueue[np.ndarray] = SimpleQueue()
        for group, follower in zip(beats, followers, strict=True):
            peer = 0 if roster.rank else follower
            threading.Thread(target=self._beat, args=(group, peer), daemon=True).start()

    def gather(self, note: bytes) -> list[bytes]:
        """Every machine's note, which must be text."""
        own = torch.frombuffer(bytearray(note.ljust(NOTE_BYTES)), dtype=torch.uint8)
        notes = [torch.empty_like(own) for _ in self.roster.addresses]
        others = [rank for rank in range(self.roster.count) if rank != self.roster.rank]
        notes[self.roster.rank] = own
        # A collective could not outwait the group's time-out.
        transfers = []
        for peer in others:
            with self._talking_to(peer):
                transfers += [(peer, self._data.recv([notes[peer]], peer, _NOTE))]
                transfers += [(peer, self._data.send([own], peer, _NOTE))]
        for peer, transfer in transfers:
            with self._talking_to(peer):
                transfer.wait(_FOREVER)
        return [each.numpy().tobytes().rstrip() for each in notes]

    def open_ring(self, one_token_bytes: int) -> None:
        self._frame = _LENGTH + one_token_bytes
        for work in (self._receive_all, self._release_sent):
            threading.Thread(target=work, daemon=True).start()

    def send(self, *parts: np.ndarray) -> None:
        """Send a copy of their bytes to the next machine. It does not wait."""
        length = sum(part.nbytes for part in parts)
        message, frames = self._room_for(length)
        pieces = [part.reshape(-1).view(np.uint8) for part in (np.array([length], "<i8"), *parts)]
        np.concatenate(pieces, out=message[: _LENGTH + length])
        framed, rest = message[: frames * self._frame], message[frames * self._frame :]
        with self._talking_to(self._next):
            for frame in framed.reshape(frames, -1):
                self._sending.append(self._data.send([torch.from_numpy(frame)], self._next, _FRAME))
            if len(rest):
                self._sending.append(self._data.send([torch.from_numpy(rest)], self._next, _REST))
        if len(rest) or len(self._sending) >= _BATCH:
            self._sent.put(self._sending)
            self._sending = []

    def receive(self) -> np.ndarray:
        """The bytes of the previous machine's next message."""
        while True:
            try:
                return self._arrived.get(timeout=WAITING_SECONDS)
            except Empty:
                self._on_waiting()

    def _room_for(self, length: int) -> tuple[np.ndarray, int]:
        """Room for a message, and how many frames start it. A long one's rest comes whole."""
        frames = -(-(_LENGTH + length) // self._frame)
        return np.zeros(frames * self._frame, np.uint8), frames if frames <= _MOST_FRAMES else 1

    def _receive_all(self) -> None:
        awaited: deque[tuple[np.ndarray, Any]] = deque()

        def expect(room: np.ndarray, tag: int) -> Any:
            return self._data.recv([torch.from_numpy(room)], self._previous, tag)

        def next_frame() -> np.ndarray:
            frame, transfer = awaited.popleft()
            transfer.wait(_FOREVER)
            return frame

        with self._talking_to(self._previous):
            while True:
                while len(awaited) < _AWAITED_FRAMES:
                    batch = np.empty((_BATCH, self._frame), np.uint8)
                    awaited += ((frame, expect(frame, _FRAME)) for frame in batch)
                message = first = next_frame()
                length = int(first[:_LENGTH].view("<i8")[0])
                if _LENGTH + length > self._frame:
                    message, frames = self._room_for(length)
                    framed, rest = np.split(message, [frames * self._frame])
                    np.concatenate([first, *(next_frame() for _ in range(frames - 1))], out=framed)
                    if len(rest):
                        expect(rest, _REST).wait(_FOREVER)
                self._arrived.put(message[_LENGTH : _LENGTH + length])

    def _release_sent(self) -> None:
        with self._talking_to(self._next):
            while True:
                transfers = self._sent.get()
                while transfers:
                    transfers.pop(0).wait(_FOREVER)

    def _beat(self, group: Group, peer: int) -> None:
        """Between the leader and each follower. Both sides send, and then await the other's."""
        own, theirs = torch.zeros(2, 1, dtype=torch.uint8)
        other, timeout, heard = 1 - group.rank(), self.roster.timeout, time.monotonic()

        def limit() -> float:
            return timeout * (LOADING_TIMEOUTS if self.loading else 1)

        try:
            while True:
                coming = group.recv([theirs], other, 0)
                for transfer in (group.send([own], other, 0), coming):
                    transfer.wait(timedelta(seconds=max(heard + limit() - time.monotonic(), 0.01)))
                heard = time.monotonic()
                time.sleep(min(timeout / BEATS_PER_TIMEOUT, 1.0))
        except RuntimeError as error:
            silence = f"it has not answered for {time.monotonic() - heard:.0f} s"
            self._report(peer, silence if "Timed out" in str(error) else _CLOSED)

    @contextmanager
    def _talking_to(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            # That machine may only have left because another did, which the heartbeat will name.
            time.sleep(_ECHO_SECONDS)
            self._report(peer, _CLOSED)
            threading.Event().wait()

    def _report(self, peer: int, how: str) -> None:
        self._on_loss(
            f"Lost {self.roster.name(peer)}: {how}. Check that machine and the network; "
            "service resumes when it is back."
        )

"""The pinned ring through which other RAM reaches VRAM. File mappings are never pinned."""

import timeit
from collections import deque
from collections.abc import Iterable
from itertools import accumulate

import numpy as np
import torch

from engine.kernels.cpu import CpuOps
from engine.kernels.gpu.driver import Mark
from engine.kernels.gpu.pinned import PinnedMemory
from engine.kernels.gpu.stream import Stream
from engine.native import native

PIECE_BYTES = 16 << 20
PIECES = 4


class StagingRing:
    """The CPU's pool fills one piece while the others are on their way."""

    def __init__(self, stream: Stream, pinned: PinnedMemory, cpu: CpuOps, piece_bytes: int) -> None:
        self._stream, self._cpu, self._piece_bytes = stream, cpu, piece_bytes
        self._memory = pieces = pinned.zeros((PIECES, piece_bytes), "uint8", "loading weights")
        self._pieces: deque[tuple[np.ndarray, Mark | None]] = deque((each, None) for each in pieces)

    def send(self, parts: Iterable[tuple[int, np.ndarray]], after: Mark | None) -> Mark:
        """Copy each uint8 array to its address in VRAM, beside the stream and not before `after`.

        The arrays are free again on return.
        """
        contents: list[tuple[int, np.ndarray]] = []
        room = self._piece_bytes
        for address, part in parts:
            done = 0
            while done < len(part):
                if not room:
                    self._send_piece(contents, after)
                    contents, room = [], self._piece_bytes
                cut = part[done : done + room]
                contents.append((address + done, cut))
                done, room = done + len(cut), room - len(cut)
        return self._send_piece(contents, after)

    def speed(self, spare: torch.Tensor) -> float:
        """Bytes a second over the link, timed by overwriting `spare`."""
        copy = spare.data_ptr(), self._memory.ctypes.data, min(spare.nbytes, self._memory.nbytes)
        stream = self._stream
        stream.drain()
        times = timeit.repeat(lambda: stream.wait(stream.driver.fetch([copy], None)), number=1)
        return copy[2] / min(times)

    def _send_piece(self, contents: list[tuple[int, np.ndarray]], after: Mark | None) -> Mark:
        piece, sent = self._pieces[0]
        if sent:
            self._stream.wait(sent)
        native.concatenate(self._cpu.processor, [source for _, source in contents], piece)
        sizes = [len(source) for _, source in contents]
        sources = accumulate(sizes, initial=piece.ctypes.data)
        copies = zip((address for address, _ in contents), sources, sizes, strict=False)
        sent = self._stream.driver.fetch(joined(copies), after)
        self._pieces[0] = piece, sent
        self._pieces.rotate(-1)
        return sent


def joined(copies: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Make one of neighbours that continue each other at both ends."""
    runs: list[tuple[int, int, int]] = []
    for target, source, size in copies:
        if runs and target - runs[-1][0] == source - runs[-1][1] == runs[-1][2]:
            runs[-1] = *runs[-1][:2], runs[-1][2] + size
        else:
            runs.append((target, source, size))
    return runs

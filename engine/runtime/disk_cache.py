"""Nodes of the prefix tree as files, which outlive the process.

A node's file is PARENT/OWN.kv, by their digests. So the folder is its own index, and processes can
share it without locks: a file appears whole or not at all, and any may vanish at any time.
"""

import os
import re
import shutil
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Queue
from typing import NamedTuple

import numpy as np

from engine.errors import EngineError
from engine.native import native
from engine.runtime.prefix_tree import FULL_PAGE, TOKEN_BYTES, Node, common_tokens, digest_after

SUBFOLDER = "windlass-kv"
FORMAT = b"WLKV0001"
# The format, the bytes of tokens, the tokens, and a checksum. The page's contents follow.
_HEADER = struct.Struct(f"<8sI{FULL_PAGE}sI")
_FOLDER_NAME = re.compile("[0-9a-f]{32}")
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.(kv|\d+\.tmp)")
# What a file's last block and its folder may take.
_OVERHEAD_BYTES = 8192
_LEFT_FREE_BYTES = 1 << 30
_MOST_QUEUED = 8
# Where conversations part within a page, only the latest are searched for the longest match.
_MOST_CANDIDATES = 64
# The folder is cut back to this share of its limit whenever half the rest has been written.
_KEPT_SHARE = 0.9


class _File(NamedTuple):
    used: int
    size: int
    path: str


def open_folder(cache_dir: Path) -> Path:
    folder = Path(native.without_length_limit(cache_dir / SUBFOLDER))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        native.make_private_folder(folder)
    except OSError as error:
        raise EngineError(
            f"Cannot use {cache_dir} as the cache ({error}). Give --cache-dir a folder of your "
            "own, on a disk that keeps permissions."
        ) from None
    return folder


class DiskCache:
    """One thread makes all changes, in order. What it cannot write is merely not cached."""

    def __init__(self, folder: Path, identity: bytes, page_bytes: int, most_bytes: int) -> None:
        self.identity = digest_after(identity, FORMAT)
        self.used_bytes = 0
        self._folder = folder
        self._page_bytes = page_bytes
        self._most_bytes = most_bytes
        self._allowance = 0.0  # the bytes that may be written before the folder is measured again
        self._jobs: Queue[Callable[[], None]] = Queue()
        self._jobs.put(partial(self._trim, 0))
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def is_working(self) -> bool:
        return self._jobs.unfinished_tasks > 0

    @property
    def has_room(self) -> bool:
        """Whether the writer keeps up."""
        return self._jobs.qsize() < _MOST_QUEUED

    def find(self, parent: Node, tokens: bytes, beyond: int) -> tuple[int, np.ndarray] | None:
        """A page after `parent` that begins with more than `beyond` of `tokens`, and how many."""
        if beyond * TOKEN_BYTES >= len(tokens):
            return None
        exact = self._path(parent.digest, digest_after(parent.digest, tokens))
        if found := self._read(exact, parent, tokens):
            return found
        files = sorted(_files_in(str(exact.parent)), reverse=True)[:_MOST_CANDIDATES]
        lengths = {Path(file.path): _leading_match(file.path, tokens) for file in files}
        best = max(lengths, key=lengths.__getitem__, default=None)
        found = self._read(best, parent, tokens) if best and lengths[best] > beyond else None
        return found if found and found[0] > beyond else None

    def find_whole(
        self, parent: Node, tokens: bytes, beyond: int, size: int
    ) -> tuple[bytes, np.ndarray] | None:
        """The longest start of `tokens`, above `beyond` bytes, with a file of `size` bytes."""
        if names := {Path(f.path).stem for f in _files_in(str(self._folder / parent.digest.hex()))}:
            for stop in range(len(tokens), beyond, -TOKEN_BYTES):
                own = digest_after(parent.digest, start := tokens[:stop])
                path = self._path(parent.digest, own)
                found = self._read(path, parent, start, size) if own.hex() in names else None
                if found and found[0] * TOKEN_BYTES == stop:
                    return start, found[1]
        return None

    def write(self, node: Node, contents: np.ndarray) -> None:
        node.saved = True
        self._jobs.put(partial(self._write, node, contents))

    def touch(self, nodes: list[Node]) -> None:
        if nodes and self._jobs.qsize() < 64 * _MOST_QUEUED:  # a disk may have stopped
            self._jobs.put(partial(self._touch, nodes))

    def remove(self, nodes: list[Node]) -> None:
        if paths := [self._path_of(node) for node in nodes if node.saved]:
            self._jobs.put(partial(_delete, *paths))
        for node in nodes:
            node.saved = False

    def drain(self) -> None:
        self._jobs.join()

    def _path(self, parent: bytes, own: bytes) -> Path:
        return self._folder / parent.hex() / f"{own.hex()}.kv"

    def _path_of(self, node: Node) -> Path:
        assert node.parent
        return self._path(node.parent.digest, node.digest)

    def _read(
        self, path: Path, parent: Node, wanted: bytes, size: int = 0
    ) -> tuple[int, np.ndarray] | None:
        contents = np.empty(size or self._page_bytes, np.uint8)
        try:
            with path.open("rb") as file:
                header, count = file.read(_HEADER.size), file.readinto(contents.data)
        except OSError:
            return None
        tokens = _tokens_in(header)
        if count == len(contents) and header == _header(parent.digest, tokens, contents):
            return common_tokens(tokens, wanted), contents
        self._jobs.put(partial(_delete, path))
        return None

    # The writer's thread

    def _work(self) -> None:
        while True:
            with suppress(OSError):
                self._jobs.get()()
            self._jobs.task_done()

    def _write(self, node: Node, contents: np.ndarray) -> None:
        assert node.parent
        size, path = contents.nbytes + _OVERHEAD_BYTES, self._path_of(node)
        draft = path.with_suffix(f".{os.getpid()}.tmp")
        if size > self._most_bytes:
            return
        try:
            if not self._folder.is_dir():  # the user has cleared the cache
                native.make_private_folder(self._folder)
            if size > self._allowance:
                self._trim(size)
            if shutil.disk_usage(self._folder).free < size + _LEFT_FREE_BYTES:
                raise OSError("the disk is nearly full")
            path.parent.mkdir(exist_ok=True)
            with draft.open("wb") as file:
                file.write(_header(node.parent.digest, node.tokens, contents))
                file.write(contents.data)
            os.utime(draft, ns=(node.used, node.used))
            draft.replace(path)
        except OSError:
            node.saved = False
            _delete(draft)
        else:
            self._allowance -= size
            self.used_bytes += size

    def _touch(self, nodes: list[Node]) -> None:
        for node in nodes:
            try:
                os.utime(self._path_of(node), ns=(node.used, node.used))
            except OSError:
                node.saved = False

    def _trim(self, coming: int) -> None:
        """The least recently used go, whichever model or process they are from."""
        with os.scandir(self._folder) as entries:
            folders = [entry.path for entry in entries if _FOLDER_NAME.fullmatch(entry.name)]
        files = sorted((file for folder in folders for file in _files_in(folder)), reverse=True)
        used = sum(file.size for file in files)
        while files and used + coming > _KEPT_SHARE * self._most_bytes:
            file = files.pop()
            _delete(Path(file.path))
            used -= file.size
        self.used_bytes = used
        self._allowance = coming + (1 - _KEPT_SHARE) / 2 * self._most_bytes


def _header(parent: bytes, tokens: bytes, contents: np.ndarray) -> bytes:
    checksum = zlib.crc32(contents.data, zlib.crc32(parent + tokens))
    return _HEADER.pack(FORMAT, len(tokens), tokens, checksum)


def _tokens_in(header: bytes) -> bytes:
    _, size, tokens, _ = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    return bytes(tokens[:size])


def _leading_match(path: str, tokens: bytes) -> int:
    if path.endswith(".kv"):
        with suppress(OSError), Path(path).open("rb", buffering=0) as file:
            return common_tokens(_tokens_in(file.read(_HEADER.size)), tokens)
    return 0


def _files_in(folder: str) -> Iterator[_File]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if _FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    status = entry.stat()
                    yield _File(status.st_mtime_ns, status.st_size + _OVERHEAD_BYTES, entry.path)


def _delete(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.rmdir()  # if that was its last

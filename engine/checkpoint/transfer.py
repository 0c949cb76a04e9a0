"""Downloading one file into Hugging Face's cache, so that a later run can resume it.

huggingface_hub itself discards a partial file when its process ends.
"""

import hashlib
import os
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import constants

from engine.errors import EngineError
from engine.native import native

# The hub's CDN does not send the largest files in one response.
RANGE_BYTES = 1 << 30
# Seconds to wait after each failure in a row that brought no data.
RETRY_PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)
_REPORT_EVERY = 0.25


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def snapshot_in(storage: Path, commit: str) -> Path:
    return native.without_length_limit(storage / "snapshots" / commit)


class Progress:
    def __init__(self, done: int, total: int, on_status: Callable[[str], None]) -> None:
        self._done, self._total, self._new = done, total, 0
        self._started, self._next_report = time.monotonic(), 0.0
        self.say = on_status

    def advance(self, name: str, count: int) -> None:
        self._new += count
        done, now = self._done + self._new, time.monotonic()
        if now >= self._next_report or done == self._total:
            self._next_report = now + _REPORT_EVERY
            speed = size_text(max(self._new, 0) / max(now - self._started, _REPORT_EVERY))
            self.say(
                f"Downloading {size_text(done)} of {size_text(self._total)}, {speed}/s: {name}"
            )


class _TransferError(Exception):
    """The network's or the hub's fault, as opposed to the disk's."""


@dataclass(frozen=True)
class RemoteFile:
    repo: str
    commit: str
    name: str
    size: int
    sha256: str | None  # known for large files

    def bytes_held(self, storage: Path) -> int:
        if self._target(storage).exists() or self._earlier_copy(storage):
            return self.size
        partial = self._partial(storage)
        return min(partial.stat().st_size, self.size) if partial.exists() else 0

    def peek(self, start: int, count: int) -> bytes:
        """Up to so many bytes. A failure is left for `fetch` to retry or report."""
        data = bytearray()
        with suppress(_TransferError), closing(self._stream(start, count)) as chunks:
            for chunk in chunks:
                data += chunk
                if len(data) >= count:
                    break
        return bytes(data[:count])

    def fetch(self, storage: Path, progress: Progress) -> None:
        """The result is a plain file in the snapshot, as on systems without symbolic links."""
        from filelock import FileLock, Timeout

        target, partial = self._target(storage), self._partial(storage)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.parent.mkdir(exist_ok=True)
        lock = FileLock(storage.parent / ".locks" / storage.name / f"{partial.name}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            progress.say(f"Waiting for another program that is downloading {self.name}")
            lock.acquire()
        try:
            if not target.exists() and (earlier := self._earlier_copy(storage)):
                with suppress(OSError):
                    os.link(earlier, target)
            if not target.exists():
                self._complete(partial, progress)
                self._verify(partial, progress)
                partial.replace(target)
        finally:
            lock.release()

    def _target(self, storage: Path) -> Path:
        return snapshot_in(storage, self.commit) / self.name

    def _partial(self, storage: Path) -> Path:
        # Named by content, so that a new commit of the same weights still resumes.
        key = self.sha256 or hashlib.sha256(f"{self.commit}/{self.name}".encode()).hexdigest()
        return storage / "blobs" / f"{key}.partial"

    def _earlier_copy(self, storage: Path) -> Path | None:
        """What huggingface_hub downloaded for another commit."""
        blob = storage / "blobs" / str(self.sha256)
        return blob.resolve() if blob.is_file() else None

    def _complete(self, partial: Path, progress: Progress) -> None:
        failures = 0
        with partial.open("ab") as out:
            while (before := out.tell()) < self.size:
                try:
                    self._append_range(out, progress)
                except _TransferError as failure:
                    cause = failure.__cause__ or failure
                    failures = 0 if out.tell() > before else failures + 1
                    if failures > len(RETRY_PAUSES) or _status(cause) in (401, 403, 404):
                        raise hub_failure(self.repo, cause) from None
                    if failures:
                        progress.say(f"Connection lost; trying again: {self.name}")
                        time.sleep(RETRY_PAUSES[failures - 1])

    def _append_range(self, out: BinaryIO, progress: Progress) -> None:
        start = out.tell()
        with closing(self._stream(start, RANGE_BYTES)) as chunks:
            for chunk in chunks:
                out.write(chunk)
                progress.advance(self.name, len(chunk))
                if out.tell() > self.size:
                    return
        if out.tell() == start:
            raise _TransferError("the server sent no data")

    def _stream(self, start: int, count: int) -> Generator[bytes, None, None]:
        from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        last = min(start + count, self.size) - 1
        headers = build_hf_headers(library_name="windlass")
        headers |= {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}
        url = hf_hub_url(self.repo, self.name, revision=self.commit)
        patience = max(constants.HF_HUB_DOWNLOAD_TIMEOUT, 30)
        try:
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=patience
            ) as response:
                hf_raise_for_status(response)
                # A server that ignores the range sends the file from its start.
                skip = 0 if response.status_code == 206 else start
                for chunk in response.iter_bytes():
                    yield chunk[skip:]
                    skip = max(skip - len(chunk), 0)
        except Exception as error:
            raise _TransferError from error

    def _verify(self, partial: Path, progress: Progress) -> None:
        intact = partial.stat().st_size == self.size
        if intact and self.sha256:
            progress.say(f"Checking {self.name}")
            with partial.open("rb") as file:
                intact = hashlib.file_digest(file, "sha256").hexdigest() == self.sha256
        if not intact:
            partial.unlink()
            raise EngineError(
                f"{self.name} of {self.repo} arrived damaged, and was deleted. "
                "Run the command again to download it afresh."
            )


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def hub_failure(repo: str, error: BaseException) -> EngineError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError) or _status(error) == 403:
        return EngineError(
            f"Access to {repo} is restricted. Accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.HFValidationError) or _status(error) in (401, 404):
        return EngineError(
            f"{repo} is neither a local path nor a model that Hugging Face shows. Check the "
            "spelling; for a private model, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return EngineError(
            f"{repo} is neither a local path nor complete in the Hugging Face cache, and "
            "HF_HUB_OFFLINE is set. Unset it to download the model."
        )
    cause = f"HTTP {_status(error)}" if _status(error) else str(error) or type(error).__name__
    return EngineError(
        f"{repo} is not a local path, and downloading it from Hugging Face failed ({cause}). "
        "Check the connection and run the command again; it resumes where it stopped."
    )

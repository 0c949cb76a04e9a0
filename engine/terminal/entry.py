"""What every entry point does around its `main`."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from engine.errors import EngineError
from engine.terminal.escapes import harmless

# What a shell reports for a program that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
PIPE_CLOSED = 141


class Parser(argparse.ArgumentParser):
    """It takes no abbreviations, which a new flag could break, and gives errors in one line."""

    def __init__(self, module: str, description: str | None) -> None:
        super().__init__(f"python -m {module}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {harmless(message)}. See `{self.prog} --help`.\n")


def run(main: Callable[[], int | None]) -> NoReturn:
    """Exit with what `main` returns. Expected failures leave one message and no traceback."""
    # Redirected streams default to a legacy code page on Windows.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = main()
        sys.stdout.flush()
    except EngineError as error:
        print(f"error: {harmless(str(error))}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        status = INTERRUPTED
    except OSError as error:
        if _is_closed_pipe(error):
            status = PIPE_CLOSED
        else:
            print(f"error: {harmless(str(error))}", file=sys.stderr)
            status = 1
        # Python flushes stdout as it exits, and would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def stdin_is_terminal() -> bool:
    """Windows's NUL claims to be one, but no terminal can seek."""
    return bool(sys.stdin and sys.stdin.isatty() and not sys.stdin.seekable())


def _is_closed_pipe(error: OSError) -> bool:
    # Windows's C library calls it EINVAL. So does Python most errors of Windows's own.
    from_c_library = error.errno == errno.EINVAL and getattr(error, "winerror", None) is None
    return error.filename is None and (error.errno == errno.EPIPE or from_c_library)

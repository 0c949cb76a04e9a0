"""The flags that only the server has."""

import argparse
import re
from collections.abc import Callable

from engine.flags import Flag, switch
from engine.server.limits import DEFAULT_MAX_QUEUE

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
KEY_VARIABLE = "WINDLASS_API_KEY"


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    return parse


def _origin(text: str) -> str:
    """As a browser writes it: in lower case, with no path and no default port."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().rstrip("/"))
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise argparse.ArgumentTypeError(f"{text!r} is not an origin such as http://localhost:3000")
    return origin


SERVER_FLAGS = (
    Flag("host", str, "ADDRESS", f"where to listen (default: {DEFAULT_HOST}); others need a key"),
    Flag("port", _whole_number(0, 65535), "N", f"default: {DEFAULT_PORT}; 0 takes any free one"),
    Flag("api-key", str, "KEY", f"what clients must send (default: the variable {KEY_VARIABLE})"),
    Flag(
        "allow-origin",
        _origin,
        "ORIGIN",
        "let web pages of this origin use the server; may be given again",
        repeats=True,
    ),
    Flag(
        "allow-image-host",
        str,
        "HOST",
        "fetch images by URL from this host, or with * from any public one; may be given again",
        repeats=True,
    ),
    Flag("served-model-name", str, "NAME", "what clients call the model", ("alias",)),
    Flag("model-dir", str, "FOLDER", "list the models in this folder"),
    Flag("model-name", str, "NAME", "the one among them to start with"),
    Flag("inline-model-loading", switch, "BOOL", "switch among them by a request's model name"),
    Flag(
        "max-queue",
        _whole_number(1, 1 << 20),
        "N",
        f"the most requests that run or wait (default: {DEFAULT_MAX_QUEUE})",
    ),
)

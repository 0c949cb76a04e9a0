"""llguidance follows a schema's references by recursion, and a stack overflow ends the process."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

MAX_REFERENCE_DEPTH = 2000
_STACK_BYTES = 64 << 20  # several times what that depth takes
_resizing = threading.Lock()


def reference_depth(schema: object) -> int:
    """How deep following every distinct `$ref` once could lead, at most."""
    deepest: dict[str, int] = {}
    pending = [(schema, 1)]
    while pending:
        part, depth = pending.pop()
        if isinstance(part, Mapping):
            if isinstance(target := part.get("$ref"), str):
                deepest[target] = max(depth, deepest.get(target, 0))
            part = list(part.values())
        if isinstance(part, list | tuple):
            pending += ((item, depth + 1) for item in part)
    return sum(deepest.values())


def on_large_stack(function: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as thread:
        with _resizing:  # the size is a setting of the process
            usual = threading.stack_size(_STACK_BYTES)
            try:
                outcome = thread.submit(function)
            finally:
                threading.stack_size(usual)
        return outcome.result()

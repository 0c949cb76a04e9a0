"""A request's JSON, read so that every complaint names its field."""

import asyncio
import json
import math
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

from starlette.requests import Request

from engine.server.errors import HttpError, bad_field
from engine.server.limits import IDLE_SECONDS, MAX_BODY_BYTES, MAX_NESTING
from engine.text.surrogates import without_half_pairs

Json: TypeAlias = dict[str, Any]
T = TypeVar("T")
_TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep, which is the limit."


class Field:
    """A value and its path. Null is the same as absent, and what nobody asks for is ignored."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.value = value
        self.path = path

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, name: str) -> "Field":
        value = self.mapping().get(name) if self else None
        return Field(value, f"{self.path}.{name}" if self.path else name)

    def __iter__(self) -> Iterator["Field"]:
        for index, value in enumerate(self._as(list, "a list") if self else ()):
            yield Field(value, f"{self.path}[{index}]")

    def error(self, problem: str) -> HttpError:
        return bad_field(self.path, problem)

    def mapping(self) -> Json:
        return self._as(dict, "an object")

    def text(self, default: str | None = None) -> str:
        return self._as(str, "a string") if self or default is None else default

    def flag(self, default: bool = False) -> bool:
        return self._as(bool, "true or false") if self else default

    def number(self) -> float:
        if type(self.value) is int and abs(self.value) < 1e300:
            return float(self.value)
        return self._as(float, "a number")

    def integer(self, least: int = -(1 << 63), most: int = (1 << 64) - 1) -> int:
        whole = isinstance(self.value, float) and self.value.is_integer()
        value = int(self.value) if whole else self._as(int, "a whole number")
        if not least <= value <= most:
            bound = f"at least {least}" if value < least else f"at most {most}"
            raise self.error(f"must be {bound}.")
        return value

    def one_of(self, *names: str) -> str:
        if self.value not in names:
            raise self.error(f"must be one of {', '.join(map(json.dumps, names))}.")
        return str(self.value)

    def unsupported(self, remedy: str) -> None:
        """For a field that it would be wrong to ignore."""
        if self.value:
            raise self.error(f"is not supported. {remedy}")

    def _as(self, kind: type[T], description: str) -> T:
        if type(self.value) is not kind:
            raise self.error(f"must be {description}." if self else f"is required: {description}.")
        return self.value


async def read_body(request: Request) -> bytearray:
    too_large = HttpError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "Content-Encoding is not supported. Send the body uncompressed.")
    body, pieces = bytearray(), request.stream()
    try:
        while piece := await asyncio.wait_for(anext(pieces, b""), IDLE_SECONDS):
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except TimeoutError:
        raise HttpError(408, f"No more of the body came for {IDLE_SECONDS:.0f} s.") from None
    return body


def parse_body(data: bytes | bytearray) -> Field:
    try:
        body = Field(json.loads(without_half_pairs(data.decode("utf-8-sig"))))
    except RecursionError:
        raise bad_field("", _TOO_DEEP) from None
    except ValueError as error:
        raise bad_field("", f"is not JSON in UTF-8: {error}.") from None
    _check(body.mapping(), [])
    return body


def _check(container: Json | list[Any], path: list[str | int]) -> None:
    """Python's parser takes some things that are not JSON, and that nothing could write back."""
    if len(path) >= MAX_NESTING:
        raise bad_field(_spell(path[:3]), _TOO_DEEP)
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, dict | list):
            _check(value, [*path, key])
        elif isinstance(value, float) and not math.isfinite(value):
            raise bad_field(_spell([*path, key]), "must be a finite number.")


def _spell(path: list[str | int]) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
    return "".join(steps).removeprefix(".")

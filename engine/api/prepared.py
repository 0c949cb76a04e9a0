"""A request that has passed its checks, and has not started."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.runtime.requests import Request

if TYPE_CHECKING:
    from engine.api.reply_reader import ReplyReader


@dataclass(frozen=True)
class Prepared:
    """`Engine.start` runs it, any number of times."""

    request: Request
    new_reader: Callable[[], "ReplyReader"]

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.request.prompt

"""Turning a table of flags into a parser's arguments."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Flag:
    name: str
    parse: Callable[[str], Any]
    metavar: str
    help: str | None  # None keeps it out of --help
    aliases: tuple[str, ...] = ()  # without their two dashes, or with their one
    repeats: bool = False

    @property
    def key(self) -> str:
        """Its name among the parsed flags."""
        return self.name.replace("-", "_")


def switch(text: str) -> bool:
    """As a flag's `parse`, it makes the value optional: the flag alone means true."""
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither True nor False")
    return text.lower() == "true"


def present(text: str) -> bool:
    """As a flag's `parse`, it marks one that takes no value."""
    return True


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")

    return parse


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Iterable[Flag]) -> None:
    """Every spelling works with `-` or `_`; the help shows only the first."""
    group = parser.add_argument_group(title)
    for flag in flags:
        how: dict[str, Any] = {"dest": flag.key, "action": "store_const", "const": True}
        if flag.parse is not present:
            how = {
                "dest": flag.key,
                "action": "append" if flag.repeats else "store",
                "type": flag.parse,
                "metavar": flag.metavar,
                **({"nargs": "?", "const": True} if flag.parse is switch else {}),
            }
        group.add_argument(f"--{flag.name}", help=flag.help or argparse.SUPPRESS, **how)
        short = [name for name in flag.aliases if name.startswith("-")]
        names = {flag.name, *flag.aliases} - {*short}
        others = {*names, *(name.replace("-", "_") for name in names)} - {flag.name}
        for spelling in *(f"--{name}" for name in sorted(others)), *short:
            group.add_argument(spelling, help=argparse.SUPPRESS, **how)

"""Starts launches with about half of the Python that calling a Triton kernel runs."""

from collections.abc import Hashable
from typing import Any

from engine.kernels.gpu.launch import Launch


def _lower(arguments: tuple[Any, ...], traits: list[Hashable]) -> tuple[Any, ...]:
    """Replace arrays by their addresses, and note all that Triton may specialise on."""
    lowered = []
    for each in arguments:
        if type(each) is int:
            traits.append((each == 1, each % 16 == 0, each >> 31))
        elif each is None or isinstance(each, float | bool):
            traits.append(type(each).__name__)
        elif isinstance(each, tuple):
            traits.append(len(each))
            each = _lower(each, traits)
        else:
            dtype, each = each.dtype, each.data_ptr()
            traits += dtype, each % 16 == 0
        lowered.append(each)
    return tuple(lowered)


class Launcher:
    """For one GPU. It remembers the compiled kernel that each kind of launch leads to."""

    def __init__(self) -> None:
        self._known: dict[tuple[Hashable, ...], tuple[Any, list[Any]]] = {}

    def start(self, launch: Launch) -> None:
        kernel, grid, arguments, constants = launch
        traits = [id(kernel), *constants.values()]
        lowered, key = _lower(arguments, traits), tuple(traits)
        if (known := self._known.get(key)) is None:
            rest = [constants[name] for name in kernel.arg_names[len(arguments) :]]
            known = self._known[key] = launch.compile(), rest
        compiled, rest = known
        compiled[(*grid, 1, 1)](*lowered, *rest)

"""Jinja's sandbox, with limits on a template's time, its memory and the size of what it builds.

Time and memory are checked in each loop, call and filter. A value is checked when it is assigned or
passed on, or beforehand where one operation could make it huge.
"""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import psutil
from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

# Of the thread's CPU time. Some real templates go through the whole chat for each message.
SPARE_SECONDS, SECONDS_PER_MESSAGE = 3, 0.03
# A value or the output may have this many characters, and so many for each one of the input.
SPARE_SIZE, SIZE_PER_INPUT = 1 << 22, 16
# The process may grow by this many bytes, and so many for each character that a value may have.
# Other threads count too, so it is far above what a template needs.
SPARE_MEMORY, MEMORY_PER_SIZE = 1 << 30, 16

_ITEM_SIZE = 8
_SECONDS_PER_MEMORY_CHECK = 0.02
_CHECKS_PER_CLOCK = 16  # reading the clock is a system call
_PADDING = {"batch", "center", "ljust", "rjust", "round", "slice", "zfill"}
_INDENTING = {"expandtabs", "indent", "tojson"}
_GROWING = _PADDING | _INDENTING | {"format", "join", "replace"}
_FORMAT_WIDTH = re.compile(r"(?:%|\{[^{}:]*:)[^\d%{}]{0,4}(\d{1,18})")


class OverLimit(BaseException):
    """Not an Exception, which Jinja ignores while it folds constants."""


class _Meter:
    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self._seconds = SPARE_SECONDS + SECONDS_PER_MESSAGE * len(inputs.get("messages", ()))
        self._deadline = time.thread_time() + self._seconds
        self._checks = 0
        self._next_memory_check = time.thread_time() + _SECONDS_PER_MEMORY_CHECK
        self._first_memory: int | None = None
        # By id, for the containers of the input: they outlive the rendering, and cannot change.
        self._sizes: dict[int, int] = {}
        self.limit = SPARE_SIZE + SIZE_PER_INPUT * self.size(inputs, remember=True)

    def size(self, value: object, remember: bool = False) -> int:
        """About the length of its text."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            return value.bit_length()
        if not isinstance(value, list | tuple | dict):
            return 0
        if (size := self._sizes.get(id(value))) is None:
            items = (*value, *value.values()) if isinstance(value, dict) else value
            size = _ITEM_SIZE * len(items) + sum(self.size(item, remember) for item in items)
            if remember:
                self._sizes[id(value)] = size
        return size

    def allow(self, size: int) -> None:
        if size > self.limit:
            raise OverLimit(f"builds a value of over {self.limit:,} characters")
        self._checks += 1
        due = size > 1000 or self._checks % _CHECKS_PER_CLOCK == 0
        if due and (now := time.thread_time()) > self._next_memory_check:
            if now > self._deadline:
                raise OverLimit(f"runs for over {self._seconds:.1f} seconds")
            self._next_memory_check = now + _SECONDS_PER_MEMORY_CHECK
            self._check_memory()

    def _check_memory(self) -> None:
        memory, most = (
            psutil.Process().memory_info().rss,
            SPARE_MEMORY + MEMORY_PER_SIZE * self.limit,
        )
        self._first_memory = self._first_memory or memory
        if memory - self._first_memory > most:
            raise OverLimit(f"takes over {most >> 20:,} MiB of memory")


_meter: ContextVar[_Meter] = ContextVar("meter")


@contextmanager
def _metered(inputs: Mapping[str, Any]) -> Iterator[_Meter]:
    meter = _Meter(inputs)
    token = _meter.set(meter)
    try:
        yield meter
    finally:
        _meter.reset(token)


class Sandbox(ImmutableSandboxedEnvironment):
    """Use it through `build` and `render`, which raise OverLimit."""

    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **settings: Any) -> None:
        super().__init__(optimized=False, **settings)  # folding costs more than it saves
        del self.globals["lipsum"]
        self.filters.update(filters)
        for name in _GROWING & self.filters.keys():
            self.filters[name] = _guarded(name, self.filters[name])
        self.globals["namespace"] = _Namespace
        for helper in (_check, _tick, _concatenate, _change_list):
            self.filters[_filter_name(helper)] = helper

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        """Jinja joins the output of a macro or a block with this."""
        return _concatenate(parts)

    def build(self, source: str) -> Template:
        tree = _Instrumenter().visit(self.parse(source))
        for loop in list(tree.find_all(nodes.For)):
            # An undefined name, since a constant would be checked once, while compiling.
            loop.body.insert(0, nodes.ExprStmt(_checked(nodes.Name("loop_turn", "load"))))
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _checked(assignment.node)
        for block in list(tree.find_all(nodes.AssignBlock)):
            block.filter = _checked(block.filter)
        tree.set_environment(self).set_lineno(1)
        with _metered({}):
            return self.from_string(tree)

    def render(self, template: Template, variables: dict[str, Any]) -> str:
        pieces, size = [], 0
        with _metered(variables) as meter:
            for piece in template.generate(variables):
                size += len(piece)
                if size > meter.limit:
                    raise OverLimit(f"writes over {meter.limit:,} characters")
                pieces.append(piece)
        return "".join(pieces)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Jinja passes its own state in keywords that begin with an underscore.
        given = [*args, *(value for name, value in kwargs.items() if name[:1] != "_")]
        _check(given)
        name = getattr(function, "__name__", None)
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(subject, str) and name in _GROWING:
            _foresee(name, subject, given)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if operator == "+":
            meter.allow(
                sum(len(each) for each in (left, right) if isinstance(each, str | list | tuple))
            )
        elif operator == "%" and isinstance(left, str):
            _foresee("format", left, [])
        elif operator == "*" and isinstance(left, int) and isinstance(right, int):
            meter.allow(meter.size(left) + meter.size(right))
        elif operator != "%" and isinstance(right, int):
            meter.allow(meter.size(left) * right)
        elif operator == "*" and isinstance(left, int):
            meter.allow(left * meter.size(right))
        return super().call_binop(context, operator, left, right)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Its values could be other namespaces, which no check of size sees into."""
        return "<Namespace>"


class _Instrumenter(NodeTransformer):
    """Puts a check on each expression that makes a new value."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        match super().generic_visit(node):
            case nodes.Concat(nodes=parts):
                return _filtered(nodes.List(parts), _concatenate)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _checked(node)
            case nodes.Filter(node=nodes.Node()) | nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node, _tick)
            case nodes.Call(
                node=nodes.Getattr(node=nodes.Getattr() as held, attr="append" | "pop" as method),
                args=arguments,
            ):
                names = [nodes.Const(held.attr), nodes.Const(method)]
                return _filtered(held.node, _change_list, *names, *arguments)
        return node


def _filter_name(helper: Callable[..., object]) -> str:
    return f"({helper.__name__})"  # which no template can spell


def _filtered(
    node: nodes.Node | None, helper: Callable[..., object], *arguments: nodes.Node
) -> nodes.Filter:
    return nodes.Filter(node, _filter_name(helper), list(arguments), [], None, None)


def _checked(node: nodes.Node | None) -> nodes.Filter:
    return _filtered(node, _check)


def _tick(value: object) -> object:
    _meter.get().allow(len(value) if isinstance(value, str) else 0)
    return value


def _concatenate(parts: Iterable[object]) -> str:
    texts, size, meter = [], 0, _meter.get()
    for part in parts:
        texts.append(str(part))
        size += len(texts[-1])
        if size > meter.limit:
            break
    meter.allow(size)
    return "".join(texts)


def _change_list(holder: object, name: str, method: str, *arguments: object) -> object:
    """Some templates keep a list in a namespace. It is copied, so nothing else can change."""
    if not (isinstance(holder, Namespace) and isinstance(held := getattr(holder, name), list)):
        raise SecurityError(f"{method} is unsafe, except on a list in a namespace")
    changed = list(held)
    result = getattr(changed, method)(*arguments)
    holder[name] = _check(changed)
    return result


def _check(value: object) -> object:
    meter = _meter.get()
    meter.allow(meter.size(value))
    return value


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _foresee(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return function(*args, **kwargs)

    return guarded


def _foresee(name: str, subject: object, arguments: list[object]) -> None:
    """Check roughly how much a filter or a string's method would add."""
    meter = _meter.get()
    width = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
    texts = [each for each in arguments if isinstance(each, str)]
    if name in _PADDING:
        meter.allow(width)
    elif name in _INDENTING:
        meter.allow(width * meter.size(subject) // _ITEM_SIZE + width)
    elif name == "format":
        meter.allow(sum(map(int, _FORMAT_WIDTH.findall(str(subject)))))
    elif name == "replace" and len(texts) > 1:
        meter.allow(str(subject).count(texts[0]) * len(texts[1]))
    elif name == "join":
        lengths = [len(each) for each in (subject, *arguments[:1]) if isinstance(each, Sized)]
        meter.allow(math.prod(lengths))

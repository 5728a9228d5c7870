"""Finds what tells one call of a training function from the next."""

import ast
import dataclasses
import functools
import itertools
import linecache
import numbers
import operator
import traceback
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

_MOST_ITEMS = 16


class Call(NamedTuple):
    function: str
    loops: dict[str, Any]  # The variables of the loops around it.
    arguments: dict[int | str, Any]  # Those that are numbers or strings, by position or keyword.


def describe(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
) -> Call:
    given: dict[int | str, Any] = dict(itertools.chain(enumerate(args), kwargs.items()))
    arguments = {key: plain for key, value in given.items() if (plain := _plain(value)) is not None}
    name = getattr(function, "__qualname__", type(function).__name__)
    return Call(name, dict(_loop_variables(caller)), arguments)


def _plain(value: Any) -> int | float | str | None:
    if type(value) in (bool, str):
        return value  # type: ignore[no-any-return]
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def _summary(item: Any) -> Any:
    """Of what a `for` has taken, such as a stage's settings."""
    if isinstance(item, PurePath):
        return str(item)
    if dataclasses.is_dataclass(item):
        item = [getattr(item, each.name, None) for each in dataclasses.fields(item)]
    elif isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, tuple | list):
        return tuple(map(_plain, item[:_MOST_ITEMS]))
    return _plain(item)


def _loop_variables(caller: FrameType) -> Iterator[tuple[str, Any]]:
    for frame, line in traceback.walk_stack(caller):
        for loop in _loops_in(frame.f_code.co_filename):
            if not loop.lineno <= line <= (loop.end_lineno or 0):
                continue
            scope = SimpleNamespace(**{**frame.f_globals, **frame.f_locals})
            for name in _names_of(loop):
                try:
                    value = operator.attrgetter(name)(scope)
                except AttributeError:
                    continue
                if isinstance(loop, ast.For) or isinstance(value, numbers.Integral):
                    yield f"{name} in {frame.f_code.co_name}", _summary(value)


def _names_of(loop: ast.For | ast.While) -> list[str]:
    """A `while` has no variable, but the numbers that it tests or counts up stand for one."""
    if isinstance(loop, ast.For):
        nodes = ast.walk(loop.target)
        kinds = ast.Name, ast.Attribute
        return [ast.unparse(n) for n in nodes if isinstance(n, kinds) and type(n.ctx) is ast.Store]
    counters = (each.target for each in loop.body if isinstance(each, ast.AugAssign))
    return [node.id for node in (*ast.walk(loop.test), *counters) if isinstance(node, ast.Name)]


@functools.cache
def _loops_in(path: str) -> list[ast.For | ast.While]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # The file has been edited since, or is a template.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]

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
    # Those that are numbers or strings, by position or keyword, and what the loops derive for it.
    arguments: dict[int | str, Any]


def describe(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
) -> Call:
    given: dict[int | str, Any] = dict(itertools.chain(enumerate(args), kwargs.items()))
    arguments = {key: plain for key, value in given.items() if (plain := _plain(value)) is not None}
    name = getattr(function, "__qualname__", type(function).__name__)
    arguments.update(_loop_variables(caller, _derived_in))
    return Call(name, dict(_loop_variables(caller, _names_of)), arguments)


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


def _loop_variables(
    caller: FrameType, names_of: Callable[[ast.For | ast.While, int], list[str]]
) -> Iterator[tuple[str, Any]]:
    for frame, line in traceback.walk_stack(caller):
        for loop in _loops_in(frame.f_code.co_filename):
            first = loop.body[0] if isinstance(loop, ast.For) else loop
            if not first.lineno <= line <= (loop.body[-1].end_lineno or 0):
                continue
            scope = SimpleNamespace(**{**frame.f_globals, **frame.f_locals})
            for name in names_of(loop, line):
                try:
                    value = operator.attrgetter(name)(scope)
                except AttributeError:
                    continue
                if isinstance(loop, ast.For) or isinstance(value, numbers.Integral):
                    yield f"{name} in {frame.f_code.co_name}", _summary(value)


def _variables_in(tree: ast.AST, context: type[ast.expr_context]) -> list[ast.expr]:
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))
    return [node for node in nodes if isinstance(node.ctx, context)]


@functools.cache
def _names_of(loop: ast.For | ast.While, line: int) -> list[str]:
    """A `while` has no variable. What it tests and sets, or else counts up, stands for one.

    Not one that takes the result of the call in `line`: a checkpoint may be from inside a call.
    """
    if isinstance(loop, ast.For):
        return [ast.unparse(node) for node in _variables_in(loop.target, ast.Store)]
    stored = {ast.unparse(node) for node in _variables_in(loop, ast.Store) if node.lineno != line}
    tested = [ast.unparse(node) for node in _variables_in(loop.test, ast.Load)]
    counted = [ast.unparse(each.target) for each in loop.body if isinstance(each, ast.AugAssign)]
    return [name for name in tested if name in stored] or [n for n in counted if n in stored]


@functools.cache
def _derived_in(loop: ast.For | ast.While, line: int) -> list[str]:
    """Such as `epoch = start + i`, which the function may read as a global or from its closure."""
    own = set(_names_of(loop, line))
    return [
        ast.unparse(target)
        for each in loop.body
        if isinstance(each, ast.Assign) and (each.end_lineno or line) < line
        if own.intersection(map(ast.unparse, _variables_in(each.value, ast.Load)))
        for target in each.targets
    ]


@functools.cache
def _loops_in(path: str) -> list[ast.For | ast.While]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # The file has been edited since, or is a template.
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]

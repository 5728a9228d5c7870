"""Finds what tells one call of a training function from the next."""

import ast
import dataclasses
import functools
import itertools
import linecache
import numbers
import traceback
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

LEFT = "the count of iterations left for "  # The start of such a name in Call.loops.

_MOST_ITEMS = 16
_PURE_FUNCTIONS = "len", "min", "max", "int"

Loop = ast.For | ast.While


class Call(NamedTuple):
    function: str
    loops: dict[str, Any]  # The variables of the loops around it, and how far each is from its end.
    # Those that are numbers or strings, by position or keyword, and what the loops derive for it.
    arguments: dict[int | str, Any]
    misleading: tuple[str, ...] = ()  # Those of `loops` that depend on where the script has begun.
    site: int = 0  # Stands for the lines that lead to it.


class _Count(NamedTuple):
    """The source of a loop that counts up to a bound."""

    name: str
    bound: str  # A range.
    restarts: bool  # It begins at a literal.
    first: int | None = None  # For a `while`: the first value that shows that it does.


class _Progress(NamedTuple):
    """Of one run of such a loop. Its bound is read once, as the calls may change what is in it."""

    surroundings: tuple[Any, ...]
    value: int
    values: range
    restarts: bool


_progress: dict[Loop, _Progress] = {}


def describe(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
) -> Call:
    given: dict[int | str, Any] = dict(itertools.chain(enumerate(args), kwargs.items()))
    arguments = {key: plain for key, value in given.items() if (plain := _plain(value)) is not None}
    loops: dict[str, Any] = {}
    misleading = []
    for frame, line, loop in reversed(list(_loops_around(caller))):
        where = f" in {frame.f_code.co_name}"
        count, surroundings = _count_of(loop, line), (_site_of(frame.f_back), *loops.values())
        if count and (progress := _advance(loop, count, frame, surroundings)):
            values = progress.values
            loops[LEFT + count.name + where] = len(range(progress.value, values.stop, values.step))
            if progress.restarts:
                misleading.append(count.name + where)
            elif isinstance(loop, ast.While):  # Whose bound may move, as in early stopping.
                misleading.append(LEFT + count.name + where)
        for found, names_in in (loops, _names_of), (arguments, _derived_in):
            for name in names_in(loop, line):
                value = _evaluate(name, frame)
                if isinstance(loop, ast.For) or isinstance(value, numbers.Integral):
                    found[name + where] = _summary(value)
    name = getattr(function, "__qualname__", type(function).__name__)
    return Call(name, loops, arguments, tuple(misleading), _site_of(caller))


def _site_of(frame: FrameType | None) -> int:
    """The same in all processes."""
    return hash(tuple(line or 0 for _, line in traceback.walk_stack(frame))) if frame else 0


def _evaluate(source: str, frame: FrameType) -> Any:
    """None if that fails, as for a variable that has no value yet."""
    try:
        return eval(_compiled(source), frame.f_globals, frame.f_locals)
    except Exception:
        return None


@functools.cache
def _compiled(source: str) -> CodeType:
    return compile(source, "<a loop around hvd.elastic.run>", "eval")


def _plain(value: Any) -> int | float | str | None:
    if type(value) in (bool, int, str):
        return value  # type: ignore[no-any-return]
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def _summary(item: Any) -> Any:
    """Of what a `for` has taken, such as a stage's settings."""
    if (plain := _plain(item)) is not None:
        return plain
    if isinstance(item, PurePath):
        return str(item)
    if dataclasses.is_dataclass(item):
        item = [getattr(item, each.name, None) for each in dataclasses.fields(item)]
    elif isinstance(item, dict):
        item = list(item.values())
    return tuple(map(_plain, item[:_MOST_ITEMS])) if isinstance(item, tuple | list) else None


def _advance(
    loop: Loop, count: _Count, frame: FrameType, surroundings: tuple[Any, ...]
) -> _Progress | None:
    value = _plain(_evaluate(count.name, frame))
    if not isinstance(value, int):
        return None
    last = _progress.get(loop)
    rest = range(last.value, last.values.stop, last.values.step) if last else ()
    if last and last.surroundings == surroundings and value in rest:
        _progress[loop] = _Progress(surroundings, value, last.values, last.restarts)
    elif isinstance(values := _evaluate(count.bound, frame), range):
        restarts = count.restarts or value == count.first
        _progress[loop] = _Progress(surroundings, value, values, restarts)
    else:
        return None
    return _progress[loop]


def _loops_around(caller: FrameType) -> Iterator[tuple[FrameType, int, Loop]]:
    """From the inside out, each with the line that its frame is in."""
    frame: FrameType | None = caller
    while frame:
        line, loops = _loops_at(frame.f_code, frame.f_lasti)
        for loop in loops:
            yield frame, line, loop
        frame = frame.f_back


@functools.lru_cache(maxsize=1024)
def _loops_at(code: CodeType, instruction: int) -> tuple[int, list[Loop]]:
    line = next((at for _, end, at in code.co_lines() if end > instruction), None) or 0
    # Columns tell a call in a comprehension from one that takes it. Python 3.10 has none.
    positions = itertools.islice(getattr(code, "co_positions", list)(), instruction // 2, None)
    column = next(positions, [0] * 4)[2] or 0

    def is_around(loop: Loop) -> bool:
        first, last = loop.body[0] if isinstance(loop, ast.For) else loop, loop.body[-1]
        if isinstance(last, ast.expr):
            end = last.end_lineno or 0, last.end_col_offset or 0
            return (last.lineno, last.col_offset) <= (line, column) <= end
        return first.lineno <= line <= (last.end_lineno or 0)

    return line, list(filter(is_around, reversed(_loops_in(code.co_filename))))


def _variables_in(tree: ast.AST, context: type[ast.expr_context]) -> list[ast.expr]:
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))
    return [node for node in nodes if isinstance(node.ctx, context)]


@functools.cache
def _names_of(loop: Loop, line: int) -> list[str]:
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
def _count_of(loop: Loop, line: int) -> _Count | None:
    if isinstance(loop, ast.While):
        match loop.test:
            case ast.Compare(ast.Name(name), [ast.Lt() | ast.LtE() as test], [bound]):
                if _names_of(loop, line) == [name] and _is_pure(bound):
                    first = int(isinstance(test, ast.LtE))
                    return _Count(name, f"range(({ast.unparse(bound)}) + {first})", False, first)
        return None
    target, source = loop.target, loop.iter
    while isinstance(source, ast.Call) and source.args:
        match ast.unparse(source.func).rpartition(".")[2], target:
            case "range" | "trange", ast.Name(name) if all(map(_is_pure, source.args)):
                restarts = len(source.args) == 1 or isinstance(source.args[0], ast.Constant)
                return _Count(name, f"range({', '.join(map(ast.unparse, source.args))})", restarts)
            case "tqdm" | "track", _:
                source = source.args[0]
            case _:
                break
    return None


def _is_pure(expression: ast.expr) -> bool:
    calls = (node for node in ast.walk(expression) if isinstance(node, ast.Call))
    return all(ast.unparse(call.func) in _PURE_FUNCTIONS for call in calls)


@functools.cache
def _derived_in(loop: Loop, line: int) -> list[str]:
    """Such as `epoch = start + i`, which the function may read as a global or from its closure."""
    own = set(_names_of(loop, line))
    return [
        ast.unparse(target)
        for each in loop.body
        if isinstance(each, ast.Assign) and (each.end_lineno or line) < line
        if own.intersection(map(ast.unparse, _variables_in(each.value, ast.Load)))
        for target in each.targets
        if isinstance(target, ast.Name | ast.Attribute) and _is_pure(target)
    ]


@functools.cache
def _loops_in(path: str) -> list[Loop]:
    """From the outside in. A comprehension becomes a `for` whose body is an expression."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # The file has been edited since, or is a template.
        return []
    loops: list[Loop] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.For | ast.While):
            loops.append(node)
        elif isinstance(node, ast.ListComp | ast.GeneratorExp):
            body: list[Any] = [node.elt]
            loops += [ast.For(each.target, each.iter, body, []) for each in node.generators]
    return loops

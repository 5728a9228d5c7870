"""Lets a newcomer whose checkpoint names the next iteration take part in the job's call first.

Its script has already run the next iteration up to the call, and will not run the rest of the
job's. So this is done only for a loop whose body can be seen to allow that.
"""

import ast
import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.optim import Optimizer

from halay.torch.elastic._call_site import (
    LEFT,
    Call,
    derived_in,
    evaluate,
    loops_around,
    name_called,
    names_of,
    value_before,
    variables_in,
)

# They run no op, and change nothing that a training function reads.
_HARMLESS = "print", "info", "append", "commit", "rank", "size", "len", "min", "max", "int", "float"


class Rewind(NamedTuple):
    frame: FrameType
    variables: dict[str, Any]  # As they were in the iteration before.
    arguments: dict[int | str, Any]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """The function may read the loop's variables as globals, or from its closure."""
        own = {name: self.frame.f_locals[name] for name in self.variables}
        self.frame.f_locals.update(self.variables)
        try:
            yield
        finally:
            self.frame.f_locals.update(own)


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Without those that only some ranks run, such as the writing of a checkpoint."""
    for each in body:
        if isinstance(each, ast.If) and "rank" in ast.unparse(each.test) and not each.orelse:
            continue
        yield each


def _is_synced(call: ast.Call, state: Any, frame: FrameType) -> bool:
    """Whether it moves a sampler or a scheduler of the state, which the sync sets right."""
    if not isinstance(call.func, ast.Attribute) or call.func.attr not in ("set_epoch", "step"):
        return False
    if any(isinstance(node, ast.Call) for node in ast.walk(call.func)):
        return False
    target = evaluate(ast.unparse(call.func.value), frame)
    handled: Any = getattr(state, "_handled_objects", tuple)()
    return not isinstance(target, Optimizer) and any(target is each for each in handled)


def _is_next(own: Call, of_job: Call, inner: list[str]) -> bool:
    """Whether the innermost loop, which has those names, is one iteration further."""
    left = [name for name in own.loops if name.removeprefix(LEFT) in inner and name not in inner]
    outer = own.loops.keys() - {*inner, *left, *own.misleading}
    return (
        (own.function, own.loops.keys()) == (of_job.function, of_job.loops.keys())
        and [of_job.loops[name] - own.loops[name] for name in left] == [1]
        and all(own.loops[name] == of_job.loops[name] for name in outer)
    )


def plan_rewind(
    own: Call, of_job: Call, agreed: set[int | str], state: Any, caller: FrameType
) -> Rewind | None:
    """`agreed` are the arguments that have been seen to be the same on all ranks."""
    frame, line, loop = next(loops_around(caller), (None, 0, None))
    if frame is not caller or loop is None:
        return None
    where = f" in {caller.f_code.co_name}"
    counters, derived = names_of(loop, line), derived_in(loop, line)
    if not _is_next(own, of_job, [name + where for name in counters]):
        return None
    statements = list(_statements(loop.body))
    calls = [node for each in statements for node in ast.walk(each) if isinstance(node, ast.Call)]
    calls = [each for each in calls if name_called(each) not in _HARMLESS]
    calls = [each for each in calls if not _is_synced(each, state, caller)]
    if len(calls) != 1 or not calls[0].lineno <= line <= (calls[0].end_lineno or 0):
        return None

    def moves(tree: ast.AST) -> bool:
        return any(ast.unparse(node) in counters + derived for node in variables_in(tree, ast.Load))

    variables: dict[str, Any] = {counters[0]: value_before(loop)}
    counter = counters[0] + where
    if counter not in own.misleading and of_job.loops[counter] != value_before(loop):
        return None
    for each in statements:
        if each.lineno >= calls[0].lineno or isinstance(each, ast.Expr) or not moves(each):
            continue
        # Of what follows from the loop's variable, only a plain value can be taken from the job.
        for name in map(ast.unparse, each.targets) if isinstance(each, ast.Assign) else [""]:
            if evaluate(name.rpartition(".")[0] or "None", caller) is state:
                continue
            is_plain = type(evaluate(name, caller)) in (bool, int, float, str)
            if not (is_plain and name.isidentifier() and name + where in agreed):
                return None
            variables[name] = of_job.arguments[name + where]

    given: list[tuple[Any, ast.expr]] = list(enumerate(calls[0].args[1:]))
    arguments = {}
    for key, argument in given + [(each.arg, each.value) for each in calls[0].keywords]:
        if (source := ast.unparse(argument)) in variables:
            arguments[key] = variables[source]
        elif moves(argument) and key in agreed and not isinstance(argument, ast.Starred):
            arguments[key] = of_job.arguments[key]
        elif moves(argument):
            return None
    # Before Python 3.13, a function's variables cannot be written from outside.
    if sys.version_info < (3, 13) and variables.keys() & caller.f_code.co_cellvars:
        return None
    return Rewind(caller, variables, arguments)

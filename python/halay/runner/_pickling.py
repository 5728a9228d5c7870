"""Pickles a call and its outcome, with the functions and classes that a notebook has defined."""

import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import IO, Any

import cloudpickle

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the name of the code's file, which tracebacks and torch.jit need.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _CallPickler(_Pickler):
    """Notes what it has pickled by value."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.files: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.files.add(value.co_filename)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type | FunctionType):
            self.definitions.append(value)
        return reduced


def _definition(index: int) -> Any:
    """Only a name in pickles. PickledCall.load_outcome() puts its own function in its place."""
    raise pickle.UnpicklingError("only the caller of halay.run() can load this")


class PickledCall:
    """The caller's side."""

    def __init__(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]):
        file = io.BytesIO()
        pickler = _CallPickler(file)
        pickler.dump((func, args, kwargs))
        self._definitions = list(pickler.definitions)
        pickler.dump(self._definitions)  # The pickler remembers them, so these are references.
        self.data = file.getvalue()
        self.sources = {name: linecache.getlines(name) for name in pickler.files}

    def load_outcome(self, file: IO[bytes]) -> Any:
        definitions = self._definitions

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if (module, name) == (__name__, _definition.__name__):
                    return definitions.__getitem__
                return super().find_class(module, name)

        return Unpickler(file).load()


class CallReader:
    """A rank's side."""

    def __init__(self) -> None:
        self._classes: dict[int, tuple[int, type]] = {}  # By id, each with its index.

    def load_call(self, data: bytes) -> Call:
        unpickler = pickle.Unpickler(io.BytesIO(data))
        call: Call = unpickler.load()
        for index, value in enumerate(unpickler.load()):
            if isinstance(value, type):
                self._classes[id(value)] = index, value
            # Plain pickle, and so torch.save(), looks for them there.
            if value.__module__ == "__main__" and value.__qualname__.isidentifier():
                setattr(sys.modules["__main__"], value.__qualname__, value)
        return call

    def dump_outcome(self, outcome: object) -> bytes:
        classes = self._classes

        # A class that went back by value would overwrite the methods of the caller's class, with
        # copies that no longer see the caller's globals.
        class Pickler(_Pickler):
            def reducer_override(self, value: Any) -> Any:
                if id(value) in classes:
                    return _definition, (classes[id(value)][0],)
                return super().reducer_override(value)

        file = io.BytesIO()
        Pickler(file).dump(outcome)
        return file.getvalue()

    def dump_exception(self, error: BaseException) -> bytes:
        """Empty if it cannot be pickled."""
        for form in (error, _WithoutInit(error)):
            try:
                copy = pickle.loads(cloudpickle.dumps(form))
                if form is not error or (type(copy), str(copy)) == (type(error), str(error)):
                    return self.dump_outcome(form)
            except Exception:
                continue
        return b""


class _WithoutInit:
    """Pickle calls an exception's class with its `args`, which many an __init__ does not take."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self.error), self.error.args, vars(self.error))


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    built_in = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    built_in.__init__(error, *args)  # type: ignore[misc]
    vars(error).update(fields)
    return error

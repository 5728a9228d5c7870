"""Brings a newcomer to the call that the job is in.

Its script starts from the top, or from a later checkpoint, so counting its calls would not tell.
"""

from dataclasses import dataclass, field
from typing import Any

from halay.torch import _C
from halay.torch._transfer import unpickle
from halay.torch.elastic._call_site import Call
from halay.torch.elastic._results import pickle_if_small
from halay.torch.functions import allgather_object, broadcast_object

_Key = tuple[str, int | str]  # A function, and a loop's variable or an argument.


def _values_of(call: Call) -> dict[_Key, Any]:
    pairs = *call.loops.items(), *call.arguments.items()
    return {(call.function, name): value for name, value in pairs}


def _text_of(call: Call, keys: set[_Key]) -> str:
    facts = (
        f"{f'argument {key[1] + 2}' if isinstance(key[1], int) else key[1]} is {value!r}"
        for key, value in _values_of(call).items()
        if key in keys
    )
    return " where ".join(filter(None, [f"{call.function}()", " and ".join(facts)]))


@dataclass
class History:
    """The job's calls. The last is the present one."""

    calls: list[Call] = field(default_factory=list)
    results: dict[int, bytes] = field(default_factory=dict)
    first_values: dict[_Key, Any] = field(default_factory=dict)
    changing: set[_Key] = field(default_factory=set)
    own_to_rank: set[_Key] = field(default_factory=set)

    def add(self, call: Call) -> None:
        self.calls.append(call)
        for key, value in _values_of(call).items():
            if self.first_values.setdefault(key, value) != value:
                self.changing.add(key)

    def adopt(self, call: Call) -> None:
        """For a newcomer, whose own constants, such as its device, are no change."""
        self.first_values.update(_values_of(call))

    def compare(self, calls_of_ranks: list[Call]) -> None:
        first, *others = map(_values_of, calls_of_ranks)
        for other in others:
            self.own_to_rank.update(key for key in first if other.get(key) != first[key])

    def moves(self, key: _Key) -> bool:
        """Whether it has changed from call to call, and on all ranks alike."""
        return key in self.changing and key not in self.own_to_rank

    def _first_with(self, function: str, wanted: dict[_Key, Any], start: int) -> int:
        """-1 if there is no such call."""
        for index in range(start, len(self.calls)):
            values = _values_of(self.calls[index])
            agrees = all(values.get(key, value) == value for key, value in wanted.items())
            if agrees and self.calls[index].function == function:
                return index
        return -1

    def find(self, call: Call, start: int, before: Call | None) -> int:
        """Leaves out what is as in the newcomer's call `before`: the state would have moved it."""
        old = _values_of(before) if before else {}
        loops = {(call.function, name) for name in call.loops} - self.own_to_rank
        wanted = {
            key: value
            for key, value in _values_of(call).items()
            if (key in loops or self.moves(key)) and old.get(key) != value
        }
        index = self._first_with(call.function, wanted, start)
        if index < 0 and any(map(self.moves, loops)):
            # An argument may be a time or a stale step, and a loop may count from where the script
            # has resumed. Each points to no call, or to one that is too early.
            in_loops: dict[_Key, Any] = {key: wanted[key] for key in wanted if key in loops}
            others = {key: value for key, value in wanted.items() if key not in loops}
            index = self._first_with(call.function, in_loops, start)
            if others and self._first_with(call.function, in_loops, 0) >= 0:  # It is not ahead.
                index = max(index, self._first_with(call.function, others, start))
        if index >= 0:
            return index
        present = _values_of(self.calls[-1])
        shown = {key for key, value in wanted.items() if present.get(key, value) != value}
        raise _C.UsageError(
            f"halay: this worker has joined late, and calls {_text_of(call, shown)}. The "
            f"others have no such call left: they are in {_text_of(self.calls[-1], shown)}.\n"
            "A newcomer's checkpoint must not be ahead of the job, and the values that say where "
            "the script is must be the same on all ranks."
        )


class CallOrder:
    """This process's way through the job's calls."""

    def __init__(self) -> None:
        self.has_skipped = False  # Its last call, so the others are waiting in their sync.
        self._history = History()
        self._next = 0  # The first of the job's calls that a newcomer has not skipped.
        self._skipped: dict[str, Call] = {}  # Its latest of each function.

    def begin(self, call: Call, is_newcomer: bool) -> None:
        self._call = call
        if not is_newcomer:
            self._history.add(call)

    def share_history(self, is_newcomer: bool) -> None:
        """A collective, before each sync. After a skipped call, the others are past it."""
        if self.has_skipped:
            self.has_skipped = False
            return
        own = None if is_newcomer else self._history.calls[-1]
        calls = allgather_object(own, name="halay.elastic.call")
        if not is_newcomer:
            self._history.compare([call for call in calls if call])
        if None in calls:
            history = broadcast_object(self._history, name="halay.elastic.history")
            if is_newcomer:
                self._history = history

    def skip_if_behind(self) -> bool:
        """For a newcomer. Raises UsageError if its call is none of the job's."""
        call = self._call
        index = self._history.find(call, self._next, self._skipped.get(call.function))
        self._history.adopt(call)
        if index == len(self._history.calls) - 1:
            return False
        self.has_skipped, self._next, self._skipped[call.function] = True, index + 1, call
        return True

    def result_of_skipped(self) -> Any:
        kept = self._history.results.get(self._next - 1)
        return unpickle(kept) if kept else None

    def corrections(self) -> dict[int | str, Any]:
        """The job's arguments, where a newcomer has taken its own from a state that was behind."""
        own, of_job = self._call, self._history.calls[-1]
        return {
            name: value
            for name, value in of_job.arguments.items()
            if self._history.moves((own.function, name)) and own.arguments.get(name, value) != value
        }

    def end(self, result: Any) -> None:
        self._history.results[len(self._history.calls) - 1] = pickle_if_small(result)

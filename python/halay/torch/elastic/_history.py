"""The calls that the job has made, in a form that is small and quick to send and to search."""

import bisect
import pickle
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from halay.torch._transfer import unpickle
from halay.torch.elastic._call_site import Call
from halay.torch.elastic._results import pickle_if_small

Key = tuple[str, int | str]  # A function, and a loop's variable or an argument.
_Form = tuple[str, tuple[Key, ...], int]  # What the calls from one place have in common.
_Rows = dict[int, tuple[Any, ...]]

# Results beyond the first size share the second, and the oldest make room.
_SMALL_RESULT_BYTES = 256
_LARGE_RESULTS_BYTES = 16 << 20


def values_of(call: Call) -> dict[Key, Any]:
    pairs = *call.loops.items(), *call.arguments.items()
    return {(call.function, name): value for name, value in pairs}


@dataclass
class History:
    count: int = 0
    present: Call = field(default_factory=lambda: Call("", {}, {}))
    numbers: dict[str, Any] = field(default_factory=dict)  # The state's, as that call began.
    labels: list[Any] = field(default_factory=list)  # Of the parts of each call's state.
    first_values: dict[Key, Any] = field(default_factory=dict)
    changing: set[Key] = field(default_factory=set)
    compared: set[Key] = field(default_factory=set)  # Between two ranks or more.
    own_to_rank: set[Key] = field(default_factory=set)
    _rows: dict[_Form, _Rows] = field(default_factory=dict)
    _results: dict[int, bytes] = field(default_factory=dict)
    _end_states: dict[int, bytes] = field(default_factory=dict)
    _large: deque[int] = field(default_factory=deque)
    _large_bytes: int = 0

    def add(self, call: Call, numbers: dict[str, Any]) -> None:
        values = values_of(call)
        rows = self._rows.setdefault((call.function, tuple(values), call.site), {})
        rows[self.count] = tuple(values.values())
        self.count, self.present, self.numbers = self.count + 1, call, numbers
        self.labels.append(None)
        for key, value in values.items():
            if self.first_values.setdefault(key, value) != value:
                self.changing.add(key)

    def label(self, labels: Any) -> None:
        """Calls in a row with one state share one object."""
        before = self.labels[-2] if self.count > 1 else None
        self.labels[-1] = before if before == labels else labels

    def end(self, result: Any, numbers: dict[str, Any], replaced: list[str]) -> None:
        index = self.count - 1
        if numbers or replaced:
            self._end_states[index] = pickle.dumps((numbers, replaced))
        if result is None:
            return
        self._results[index] = kept = pickle_if_small(result)
        if len(kept) > _SMALL_RESULT_BYTES:
            self._large.append(index)
            self._large_bytes += len(kept)
        while self._large_bytes > _LARGE_RESULTS_BYTES:
            self._large_bytes -= len(self._results.pop(self._large.popleft()))

    def ending_of(self, index: int) -> tuple[Any, dict[str, Any], list[str]]:
        """What end() was given. A call that has raised has none of it."""
        result, state = self._results.get(index), self._end_states.get(index)
        numbers, replaced = pickle.loads(state) if state else ({}, [])
        return result and unpickle(result), numbers, replaced

    def compare(self, calls_of_ranks: list[Call]) -> None:
        first, *others = map(values_of, calls_of_ranks)
        for other in others:
            self.compared.update(first)
            self.own_to_rank.update(key for key in first if other.get(key) != first[key])

    def moves(self, key: Key) -> bool:
        """Whether it has changed from call to call, and no ranks were seen to differ in it."""
        return key in self.changing and key not in self.own_to_rank


class Search:
    """A newcomer's index of a history that no longer grows."""

    def __init__(self, history: History) -> None:
        self._rows = history._rows
        self._indexes: dict[tuple[_Form, tuple[Key, ...]], dict[Any, list[int]]] = {}

    def first_with(self, call: Call, wanted: dict[Key, Any], start: int) -> int:
        """-1 if there is no such call. One that lacks a key agrees in it.

        One from the same lines comes first, since the script may have left a whole phase out.
        """
        found = []
        for form in self._rows:
            if form[0] != call.function:
                continue
            keys = tuple(key for key in form[1] if key in wanted)
            calls = self._index(form, keys).get(tuple(wanted[key] for key in keys), [])
            position = bisect.bisect_left(calls, start)
            found += [(form[2] != call.site, each) for each in calls[position : position + 1]]
        return min(found)[1] if found else -1

    def _index(self, form: _Form, keys: tuple[Key, ...]) -> dict[Any, list[int]]:
        if (form, keys) not in self._indexes:
            columns = [form[1].index(key) for key in keys]
            index = self._indexes[form, keys] = defaultdict(list)
            for number, row in self._rows[form].items():
                index[tuple([row[column] for column in columns])].append(number)
        return self._indexes[form, keys]

"""Brings a newcomer to the call that the job is in.

Its script starts from the top, or from a later checkpoint, so counting its calls would not tell.
"""

from typing import Any

from halay.torch import _C
from halay.torch.elastic._call_site import LEFT, Call
from halay.torch.elastic._history import History, Key, Search, values_of
from halay.torch.functions import allgather_object, broadcast_object


def _text_of(call: Call, keys: set[Key]) -> str:
    facts = (
        f"{f'argument {key[1] + 2}' if isinstance(key[1], int) else key[1]} is {value!r}"
        for key, value in values_of(call).items()
        if key in keys
    )
    return " where ".join(filter(None, [f"{call.function}()", " and ".join(facts)]))


def _numbers_in(state: Any) -> dict[str, Any]:
    values = {name: getattr(state, name) for name in getattr(state, "_names", ())}
    return {name: value for name, value in values.items() if type(value) in (bool, int, float)}


def _is_left(key: Key) -> bool:
    return str(key[1]).startswith(LEFT)


class CallOrder:
    """This process's way through the job's calls."""

    def __init__(self) -> None:
        self.has_skipped = False  # Its last call, so the others are waiting in their sync.
        self._history = History()
        self._first: int | None = None  # The first of the job's calls that it has taken part in.
        self._next = 0  # The first of the job's calls that a newcomer has not skipped.
        self._skipped: dict[str, Call] = {}  # Its latest of each function.
        self._corrections: dict[int | str, Any] = {}
        self._search: Search | None = None

    @property
    def index(self) -> int:
        """Of the job's present call."""
        return self._history.count - 1

    def begin(self, call: Call, state: Any, is_newcomer: bool) -> None:
        self._call, self._numbers = call, _numbers_in(state)
        self._corrections = {}
        if not is_newcomer:
            self._history.add(call, self._numbers)
            self._first = self.index if self._first is None else self._first

    def share_history(self, is_newcomer: bool) -> None:
        """A collective, before each sync. After a skipped call, the others are past it."""
        if self.has_skipped:
            self.has_skipped = False
            return
        own = None if is_newcomer else (self._history.present, self._first)
        reports = allgather_object(own, name="halay.elastic.call")
        if not is_newcomer:
            self._require_same_place([each for each in reports if each])
        if None in reports:
            history = broadcast_object(self._history, name="halay.elastic.history")
            if is_newcomer:
                self._history, self._search = history, Search(history)

    def is_behind(self) -> bool:
        """For a newcomer. Raises UsageError if its call is none of the job's."""
        call, history = self._call, self._history
        wanted = self._facts_that_tell()
        index = self._search_for(wanted)
        if index < 0:
            present = values_of(history.present)
            shown = {key for key, value in wanted.items() if present.get(key, value) != value}
            raise _C.UsageError(
                f"halay: this worker has joined late, and calls {_text_of(call, shown)}. The "
                f"others have no such call left: they are in {_text_of(history.present, shown)}.\n"
                "A newcomer's checkpoint must not be ahead of the job, so write one that names the "
                "next epoch only after the call has returned. Its loops must end where the job's "
                "do, and the values that say where the script is must be the same on all ranks."
            )
        # Its own constants, such as its device, are no change.
        history.first_values.update(values_of(call))
        if 0 <= index < self.index:
            self.has_skipped, self._next, self._skipped[call.function] = True, index + 1, call
            return True
        self._first, self._corrections = self.index, self._find_corrections()
        return False

    def skip(self, state: Any) -> tuple[Any, Any, list[str]]:
        """Gives the call's result, labels and replaced names. The state gets its numbers."""
        result, numbers, replaced = self._history.ending_of(self._next - 1)
        for name in numbers.keys() & getattr(state, "_names", ()):
            setattr(state, name, numbers[name])
        return result, self._history.labels[self._next - 1] or {}, replaced

    def note_resumed(self, labels: Any) -> None:
        self._history.label(labels)
        self._search = None

    def corrections(self) -> dict[int | str, Any]:
        """The job's arguments, where a newcomer has taken its own from a state that was behind."""
        return self._corrections

    def end(self, result: Any, state: Any, replaced: list[str]) -> None:
        self._history.end(result, _numbers_in(state), replaced)

    def _require_same_place(self, reports: list[tuple[Call, int]]) -> None:
        """A worker whose loop has ended too soon or too late is the one to go."""
        own = self._history.present
        older = [call for call, first in reports if first < (self._first or 0)]
        if older and all(call.function != own.function for call in older):
            raise _C.UsageError(
                f"halay: this worker has joined late, and now calls {own.function}() while the "
                f"others call {older[0].function}(). Its loop has made more or fewer calls than "
                "theirs. Count the loop from the checkpoint, as in range(start, epochs)."
            )
        self._history.compare([call for call, _ in reports if call.function == own.function])

    def _facts_that_tell(self) -> dict[Key, Any]:
        """Not what is as in the call that it has skipped before: the state would have moved it."""
        call, history = self._call, self._history
        before = self._skipped.get(call.function)
        old = values_of(before) if before else {}
        return {
            key: value
            for key, value in values_of(call).items()
            if key[1] not in call.misleading and old.get(key) != value
            if history.moves(key) or (key[1] in call.loops and key not in history.own_to_rank)
        }

    def _search_for(self, wanted: dict[Key, Any]) -> int:
        call, history, search = self._call, self._history, self._search
        assert search
        in_loops = {key: value for key, value in wanted.items() if key[1] in call.loops}
        index = search.first_with(call, wanted, self._next)
        if index >= 0 or not any(history.moves((call.function, name)) for name in call.loops):
            return index
        # An argument may be a time or a stale step, and a loop may count from where the script
        # has resumed. Each points to no call, or to one that is too early.
        index = search.first_with(call, in_loops, self._next)
        others = {key: wanted[key] for key in (wanted.keys() - in_loops.keys()) & history.compared}
        is_ahead = search.first_with(call, in_loops, 0) < 0
        if others and not is_ahead and not any(map(_is_left, in_loops)):
            index = max(index, search.first_with(call, others, self._next))
        return index

    def _find_corrections(self) -> dict[int | str, Any]:
        own, history = self._call, self._history
        corrections = {}
        for name, value in history.present.arguments.items():
            key = own.function, name
            if own.arguments.get(name, value) == value or key in history.own_to_rank:
                continue
            if not history.moves(key):
                continue
            if key in history.compared or self._is_stale(key) or self._is_in_state(name):
                corrections[name] = value
        return corrections

    # A job that has only had one rank cannot tell which arguments depend on the rank. These two
    # find those that come from the state.

    def _is_stale(self, key: Key) -> bool:
        """It is what the job had earlier, and the skipped calls have not moved it."""
        function, name = key
        value = self._call.arguments[name]
        stands = self._skipped.get(function, self._call).arguments.get(name) == value
        return (
            stands
            and self._search is not None
            and (self._search.first_with(self._call, {key: value}, 0) >= 0)
        )

    def _is_in_state(self, name: int | str) -> bool:
        """It is as far from the job's as a number in the state is. A seed is no float."""
        own, of_job = self._call.arguments[name], self._history.present.arguments[name]
        if not (isinstance(own, int) and isinstance(of_job, int)):
            return isinstance(own, float)
        numbers = self._history.numbers
        gaps = (abs(number - numbers.get(each, number)) for each, number in self._numbers.items())
        return abs(own - of_job) in gaps

"""Gives a newcomer what the job has trained in earlier calls, and may read or train again."""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from halay.torch import _C, process_sets
from halay.torch._job import place
from halay.torch.elastic._errors import reason_to_recover
from halay.torch.elastic._parts import Part, parts_of
from halay.torch.elastic._sync import scope
from halay.torch.functions import allgather_object

# What all ranks call a part: the number of the first call that had it, and its name there.
Label = tuple[int, str]


class _Report(NamedTuple):
    """What a rank knows of the present state."""

    first_call: int | None  # That it has taken part in.
    held: dict[str, tuple[Label, int]]  # With the last call that had the part.


def _refuse(part: Part, reason: str) -> _C.UsageError:
    return _C.UsageError(
        f"halay: this worker has joined late, and lacks {part.text} that the job has trained "
        f"in an earlier call. {reason}"
    )


def _require_garbage(parts: list[Part]) -> None:
    """No rank holds them, which is right if the script has dropped them."""
    if parts:
        gc.collect()
    for part in parts:
        if part.pin():
            raise _refuse(part, "No other rank has it any more, so resume from a later checkpoint.")


@contextlib.contextmanager
def _set_of(ranks: tuple[int, ...]) -> Iterator[process_sets.ProcessSet]:
    """All ranks enter it."""
    known = (each for each in process_sets._registered.values() if each.ranks == list(ranks))
    if (existing := next(known, None)) is not None:
        yield existing
        return
    added = process_sets.add_process_set(ranks)
    yield added
    process_sets.remove_process_set(added)  # After a failure, it ends with the round.


def _send(part: Part, root: int, among: process_sets.ProcessSet, is_behind: bool) -> None:
    if part.is_custom and (root != 0 or among is not process_sets.global_process_set):
        if is_behind:
            raise _refuse(part, "Its sync() needs all ranks, and not all of them have it.")
        return
    scope.is_earlier, scope.root, scope.ranks, scope.is_behind = True, root, among, is_behind
    try:
        part.sync()
    except (ValueError, _C.HorovodInternalError) as error:
        # Both sides get such a mismatch. It is to end only the rank that lacks the part.
        if is_behind or reason_to_recover(error):
            raise
    finally:
        vars(scope).clear()


class TrainedParts:
    """The parts of the states of this process's calls, as far as the script still has them."""

    def __init__(self) -> None:
        self.present: dict[str, Label] = {}
        self._parts: dict[Label, Part] = {}
        self._held: dict[Label, int] = {}  # Those with the job's values, and their last calls.
        self._received: dict[Label, int] = {}
        # By a skipped call. The job may have dropped the new one.
        self._replaced: set[Label] = set()
        self._first_call: int | None = None

    def forget_dead(self) -> None:
        self._parts = {label: part for label, part in self._parts.items() if part.pin()}
        self._held = {label: call for label, call in self._held.items() if label in self._parts}
        self._replaced &= self._parts.keys()

    def note_skipped(self, state: Any, labels: dict[str, Label], replaced: list[str]) -> None:
        known = (self._parts.get(label) for label in labels.values())
        if not all(part and part.state() is state for part in known):
            self._add(parts_of(state), labels)
        self._replaced.update(labels[name] for name in replaced)

    def agree_on_present(self, state: Any, call: int) -> None:
        """A collective, before the sync. It keeps rank 0 from sending what it has never got."""
        parts = parts_of(state)
        known = (label for label in self._held if label in self._parts)
        labels = {each: label for label in known for each in self._parts[label].identities()}
        held = {
            name: (labels[each], self._held[labels[each]])
            for name, part in parts.items()
            # The name in the same state comes last and wins, since two objects may have swapped.
            for each in sorted(part.identities() & labels.keys(), key=lambda each: each[1])
        }
        own = _Report(self._first_call, held)
        reports: list[_Report] = allgather_object(own, name="halay.elastic.parts")
        self.present = {}
        for name in sorted(parts):
            root = next((rank for rank, each in enumerate(reports) if name in each.held), 0)
            self.present[name], last_call = reports[root].held.get(name, ((call, name), call))
            # A rank that was there in that call has replaced the object on purpose.
            late = (each for each in reports if (each.first_call or 0) > last_call)
            is_lacked = any(name not in each.held for each in late)
            # A generator's own sync would take a rank that lacks it for one with its own seed.
            if is_lacked and (root != 0 or parts[name].is_generator):
                _send(parts[name], root, process_sets.global_process_set, name not in held)
        self._add(parts, self.present)
        self._received = dict.fromkeys(self.present.values(), call)

    def sync_earlier(self) -> list[Tensor]:
        """A collective, in a new round. Gives the parameters of the parts that all ranks have."""
        parts = {label: p for label, p in self._parts.items() if label not in self.present.values()}
        pinned = {label: part.pin() for label, part in parts.items()}
        alive = (label for label in parts if pinned[label])
        own = {label: (self._held.get(label), parts[label].needs_holders()) for label in alive}
        reports = allgather_object(own, name="halay.elastic.earlier")
        transfers, common = defaultdict(list), []
        for label in sorted(set().union(*reports)):
            ranks = [rank for rank, report in enumerate(reports) if label in report]
            behind = [rank for rank in ranks if reports[rank][label][0] is None]
            if behind == ranks:
                pinned.pop(label, None)
                continue
            root = min(set(ranks) - set(behind))
            last_call, needs_holders = reports[root][label]
            if len(ranks) == len(reports):
                common.append(label)
            if behind:
                # The others keep out if they can: they have no copy to undo an aborted broadcast.
                members = ranks if needs_holders else sorted([root, *behind])
                transfers[tuple(members)].append((label, root))
            if place().rank in behind:
                self._received[label] = last_call
        _require_garbage([parts[label] for label in own.keys() - pinned.keys() - self._replaced])
        for members_of_set, labels in transfers.items():
            with _set_of(members_of_set) as among:
                for label, root in labels if among.included() else ():
                    _send(parts[label], root, among, label not in self._held)
        return [parameter for label in common for parameter in parts[label].parameters()]

    def note_resumed(self, call: int) -> None:
        """All that was sent has arrived."""
        self._held.update(self._received)
        earlier = self._received.keys() - self.present.values()
        states = (self._parts[label].state() for label in earlier)
        for state in {id(each): each for each in states if each is not None}.values():
            state.save()
        if self._first_call is None:
            self._first_call = call

    def note_finished(self, state: Any) -> list[str]:
        """Gives the names under which the call has put other objects into the state."""
        parts = {name: part for name, part in parts_of(state).items() if name in self.present}
        before = {name: self._parts.get(self.present[name]) for name in parts}
        replaced = [name for name, old in before.items() if not (old and old.is_like(parts[name]))]
        self._add(parts, self.present)
        return replaced

    def _add(self, parts: dict[str, Part], labels: dict[str, Label]) -> None:
        new = {labels[name]: part for name, part in parts.items() if name in labels}
        taken = set().union(*(part.identities() for part in new.values()))
        others = {
            label: part for label, part in self._parts.items() if not part.identities() & taken
        }
        self._parts = others | new
        self.forget_dead()

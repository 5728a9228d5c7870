"""The loop that takes a training function from one round of an elastic job to the next."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from halay.common.exceptions import HostsUpdatedInterrupt
from halay.torch import _C
from halay.torch._job import Place, job, place
from halay.torch.elastic._call_site import describe
from halay.torch.elastic._calls import CallOrder
from halay.torch.elastic._errors import reason_to_recover, release_frames
from halay.torch.elastic._gradients import dropping_gradients, shared_parameters
from halay.torch.elastic._own_state import own_state
from halay.torch.elastic._trained import TrainedParts
from halay.torch.process_sets import add_initial_sets, forget_sets, register_global_set

if TYPE_CHECKING:
    from halay.torch.elastic._base import State

_State = TypeVar("_State", bound="State")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Worker:
    """What this process knows of its own part in the job."""

    is_in_run = False
    is_voting = False  # Inside run(), in an elastic job.
    is_newcomer = False  # It has come from standby, and has yet to get the state.
    commit = 0, 0  # The round and the number of the last save that all ranks have voted for.

    def __init__(self) -> None:
        self.gate = _C.CommitGate()
        self.calls = CallOrder()
        self.parts = TrainedParts()


worker = Worker()


def save_after_vote(state: "State", only_for_change: bool) -> None:
    """Raises HostsUpdatedInterrupt, on all ranks alike, if ranks are to join or leave."""
    saves, has_change, only_removals = not only_for_change, False, False
    if worker.is_voting:
        saves, has_change, only_removals = worker.gate.vote(saves, shared_parameters.of, state)
    if not saves:
        return
    state.save()
    if worker.is_voting:
        worker.gate.note_commit()
        worker.commit = worker.commit[0], worker.commit[1] + 1
    if has_change:
        raise HostsUpdatedInterrupt(only_removals)


def _start_round(start: Callable[[], bool]) -> None:
    job.place = None
    forget_sets()
    _C.recent_errors.clear()
    if not start():
        raise SystemExit(0)
    job.place = Place(*_C.place())
    register_global_set()


def _resume(state: "State", is_new_round: bool) -> None:
    worker.parts.agree_on_present(state, worker.calls.index)
    earlier = worker.parts.sync_earlier() if is_new_round else []
    with own_state.in_sync_of_run():
        state.sync()
    shared_parameters.agree(state)
    parameters = {id(each): each for each in shared_parameters.of(state) + earlier}
    _C.put_gradients_back(list(parameters.values()))
    _C.vote()  # On a GPU, only this shows that the values have arrived.
    state.save()
    worker.parts.note_resumed(worker.calls.index)
    worker.calls.note_resumed(worker.parts.present)
    _C.keep_spare_memory([])  # What a newcomer has set aside in vain.
    _C.note_resumed()
    own_state.note_resumed()
    worker.gate = _C.CommitGate()
    worker.is_newcomer = False
    worker.commit = _C.current_round(), 1


def _roll_back(state: "State") -> None:
    _C.free_abandoned_ops()
    with dropping_gradients(state):
        state.restore()


def _skip(state: "State") -> Any:
    result, labels, replaced = worker.calls.skip(state)
    worker.parts.note_skipped(state, labels, replaced)
    return result


def _run_in_rounds(state: "State", train: Callable[[], Any], reset: Callable[[], Any]) -> Any:
    if worker.calls.has_skipped and worker.calls.is_behind():
        return _skip(state)
    worker.parts.forget_dead()
    _C.begin_call()
    own_state.begin_call()
    # The script may have loaded a checkpoint since it made the state, and the first sync may fail.
    state.save()
    is_new_round = _C.current_round() == 0
    if is_new_round:
        _start_round(_C.enter)
    else:
        _C.enter()  # For a member, it only tells the timeline that the sync begins.
    while True:
        try:
            if is_new_round:
                add_initial_sets()
            if is_new_round and not worker.is_newcomer:
                _call_reset(reset)
                state.on_reset()
            worker.calls.share_history(worker.is_newcomer)
            if worker.is_newcomer and worker.calls.is_behind():
                _C.skip_call()
                return _skip(state)
            _resume(state, is_new_round or worker.is_newcomer)
            result = train()
            _C.finish_call(shared_parameters.of(state))
            worker.calls.end(result, state, worker.parts.note_finished(state))
            return result
        except HostsUpdatedInterrupt as interrupt:
            release_frames(interrupt)
        except Exception as error:
            reason = reason_to_recover(error)
            if reason is None:
                raise
            # First, since the other ranks wait for this one, and ending a loader takes its time.
            _C.abandon(reason.encode(errors="replace"))
            release_frames(error)
            _roll_back(state)
        result = None
        _start_round(_C.rejoin)
        is_new_round = True


def _call(
    func: Callable[..., Any], state: "State", args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    right = worker.calls.corrections()
    args = tuple(right.get(position, value) for position, value in enumerate(args))
    kwargs = {name: right.get(name, value) for name, value in kwargs.items()}
    return func(state, *args, **kwargs)


def _call_reset(reset: Callable[[], Any]) -> None:
    job.is_resetting = True
    try:
        reset()
    finally:
        job.is_resetting = False


def run_fn(
    func: Callable[Concatenate[_State, _Arguments], _Result], reset: Callable[[], Any]
) -> Callable[Concatenate[_State, _Arguments], _Result]:
    """As run(), but survivors also call `reset` in each new round, before the reset callbacks.

    Halay has been started again by then, so shutdown() and init() do nothing inside `reset`.
    """

    @functools.wraps(func)
    def wrapper(state: _State, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        place()
        if not callable(getattr(state, "sync", None)):
            raise TypeError(f"the first argument must be a State, not {type(state).__name__}")
        was_in_run, was_voting = worker.is_in_run, worker.is_voting
        worker.is_in_run, worker.is_voting = True, _C.is_elastic_job()
        try:
            if was_in_run or not worker.is_voting:  # The outer call recovers, or nothing does.
                state.sync()
                state.save()
                return func(state, *args, **kwargs)
            worker.is_newcomer |= _C.current_round() == 0
            call = describe(func, args, kwargs, sys._getframe(1))
            worker.calls.begin(call, state, worker.is_newcomer)
            result = _run_in_rounds(state, lambda: _call(func, state, args, kwargs), reset)
            return cast(_Result, result)
        finally:
            worker.is_in_run, worker.is_voting = was_in_run, was_voting
            if not was_in_run:
                shared_parameters.forget()

    return cast(Callable[Concatenate[_State, _Arguments], _Result], wrapper)


def run(
    func: Callable[Concatenate[_State, _Arguments], _Result],
) -> Callable[Concatenate[_State, _Arguments], _Result]:
    """Wraps `func(state, ...)`, which all ranks must call, so that it outlasts changes of ranks.

    The wrapper syncs the state and calls `func`. After a failure it restores the last commit, and
    after any change it syncs and calls `func` again, among the new ranks. It returns once `func`
    has returned on all of them. A rank that the job no longer needs gets SystemExit(0).

    In a job that is not elastic, it syncs and calls `func` once, and catches nothing.
    """
    return run_fn(func, lambda: None)

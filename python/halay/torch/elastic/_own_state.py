"""Under Adasum, each rank has an optimizer's state of its own, which a change must not replace."""

import contextlib
from collections.abc import Iterator

from torch.optim import Optimizer

from halay.torch import _C
from halay.torch._job import job
from halay.torch._optimizer_state import with_nested


class OwnState:
    """Knows whether a sync is that of a change, on a rank that holds the same commit as rank 0."""

    def __init__(self) -> None:
        self._held = _C.HeldCommit()
        self._holds_commit_of_root = False

    def begin_call(self) -> None:
        self._held = _C.HeldCommit()

    @contextlib.contextmanager
    def in_sync_of_run(self) -> Iterator[None]:
        """A collective. Outside it, a sync is the script's own, and leaves nothing as it is."""
        self._holds_commit_of_root = self._held.is_that_of_root()
        try:
            yield
        finally:
            self._holds_commit_of_root = False

    def note_resumed(self) -> None:
        self._held.note_resumed()

    def is_kept_in(self, optimizer: Optimizer) -> bool:
        uses_adasum = any(id(each) in job.under_adasum for each in with_nested(optimizer, []))
        return uses_adasum and self._holds_commit_of_root


own_state = OwnState()

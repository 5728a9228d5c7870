"""What a script can add to the timeline. Neither involves another rank."""

from halay.torch import _C


def mark_step() -> None:
    """Ends a training step, for a loop without a DistributedOptimizer."""
    _C.mark_step()


class Span:
    """Shows a `with` block in the timeline. halay-report takes one named "epoch" for an epoch."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._open: list[_C.Span] = []

    def __enter__(self) -> "Span":
        self._open.append(_C.Span(self._name))
        return self

    def __exit__(self, *_: object) -> None:
        self._open.pop().end()

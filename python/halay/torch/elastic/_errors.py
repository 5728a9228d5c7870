"""Tells the errors that another round can cure from the rest."""

import traceback
from collections.abc import Iterator

from halay.torch import _C


def _is_recoverable_as_it_is(error: BaseException) -> bool:
    if (code := getattr(error, "_halay_code", None)) is not None:
        return _C.is_recoverable(code)
    if not isinstance(error, RuntimeError | SystemError):
        return False
    text = str(error)
    if isinstance(error, _C.HorovodInternalError) and not text.startswith("halay: "):
        return not isinstance(error, _C.UsageError)  # The script's own, which asks for a new round.
    # TorchScript, for one, keeps only the text of the error that it wraps.
    return any(known in text and _C.is_recoverable(code) for known, code in list(_C.recent_errors))


def _chain_of(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def reason_to_recover(error: Exception) -> str | None:
    """The text for halayrun, or None if the error is to end the rank."""
    for each in _chain_of(error):
        if _is_recoverable_as_it_is(each):
            return str(each).removeprefix("halay: ") or type(each).__name__
        # What the script raises in the place of Halay's error is its own decision.
        if not type(each).__module__.startswith("torch"):
            break
    return None


def release_frames(error: BaseException) -> None:
    """Frees the failed step's tensors and loaders now, even if the error is kept or in a cycle."""
    for each in _chain_of(error):
        traceback.clear_frames(each.__traceback__)

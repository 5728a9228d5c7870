"""The exceptions of horovod.common.exceptions."""

from typing import Any


class HorovodInternalError(RuntimeError):
    """An op has failed for a reason that involves other ranks."""


class HostsUpdatedInterrupt(RuntimeError):
    """Ranks are to join or leave an elastic job. hvd.elastic.run catches it.

    `skip_sync` says that ranks only leave. The state is synced all the same.
    """

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


def get_version_mismatch_message(name: str, version: str, installed_version: str) -> str:
    return f"Halay was built for {name} {installed_version}, but this is {name} {version}."


class HorovodVersionMismatchError(ImportError):
    """The framework `name` has `version`, but Halay was built for `installed_version`."""

    def __init__(self, name: str, version: str, installed_version: str, remedy: str = "") -> None:
        message = get_version_mismatch_message(name, version, installed_version)
        super().__init__(f"{message} {remedy}".strip(), name=name)
        self.remedy = remedy
        self.version = version
        self.installed_version = installed_version

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.version, self.installed_version, self.remedy)

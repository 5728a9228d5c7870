"""The store that halayrun keeps for a job, as one of torch's. It outlives every rank."""

import itertools
import os
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NoReturn

from torch._C._distributed_c10d import Store
from torch.distributed import DistStoreError

from halay.torch import _C

_PAUSE = 0.001  # Seconds between two looks for a value.
_alive: list[Store] = []  # torch holds only the half of a store that is written in C++.


class HalayrunStore(Store):
    """halayrun sends a key's value once it has been asked for it, and again after each change."""

    def __init__(self, keys: _C.KeyValueStore, timeout: timedelta) -> None:
        super().__init__()
        self._keys = keys
        self._echo_key = f"echo/{os.urandom(8).hex()}"
        self._echoes = itertools.count()
        self.set_timeout(timeout)
        _alive.append(self)

    def set(self, key: str, value: str | bytes) -> None:
        self._keys.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._keys.find(key) or b""

    def check(self, keys: list[str]) -> bool:
        self._catch_up(keys)
        return not self._missing(keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        limit = self.timeout if timeout is None else timeout  # type: ignore[attr-defined]
        deadline = time.monotonic() + limit.total_seconds()
        self._catch_up(keys)
        while missing := self._missing(keys):
            if limit and time.monotonic() > deadline:  # As in torch, 0 means no limit.
                seconds = limit.total_seconds()
                raise DistStoreError(f"halay: no rank has set {missing[0]!r} within {seconds:g} s")
            time.sleep(_PAUSE)

    def _refuse(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise NotImplementedError(
            "halay: the store of an elastic job has only set, get, check and wait. "
            "For more, give init_process_group() a store of your own."
        )

    add = append = compare_set = delete_key = num_keys = _refuse

    def _missing(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if self._keys.find(key) is None]

    def _catch_up(self, keys: Iterable[str]) -> None:
        """halayrun answers in order, so what it had before this call comes before the echo."""
        self._missing(keys)
        number = next(self._echoes)
        self._keys.set(self._echo_key, str(number))
        # It ends, since find() raises if halayrun is lost. Another thread may have counted on.
        while int(self._keys.find(self._echo_key) or -1) < number:
            time.sleep(_PAUSE)


class PolledStore(HalayrunStore):
    """For a reader that asks again and again, and so needs no round trip for each answer."""

    def set(self, key: str, value: str | bytes) -> None:
        self._keys.find(key)  # Which raises if the job has failed. A lone member reads nothing.
        super().set(key, value)

    def _catch_up(self, keys: Iterable[str]) -> None:
        pass


def open_store(kind: type[HalayrunStore], prefix: str, timeout: timedelta) -> Store | None:
    """None unless halayrun has started this process."""
    keys = _C.open_launcher_store(prefix)
    return None if keys is None else kind(keys, timeout)

"""Reads what halayrun reports about the ranks. launcher/job/caller_link.h has the format."""

import io
import pickle
from collections import defaultdict
from typing import IO

from halay.runner._failures import RankFailure, failure_of_ending
from halay.runner._messages import LENGTH, Failure, Origin


class _Rank:
    def __init__(self) -> None:
        self.answer = io.BytesIO()
        # When it began to answer and when it ended, counted in reports.
        self.answered_at = self.ended_at = 0
        self.status: int | None = None
        self.was_told = False
        self.round = self.place = 0  # The last ones, in an elastic job.

    def read_answer(self) -> tuple[Failure | None, bool]:
        """Its failure, and whether the answer is whole. The answer is left at its second part."""
        size = self.answer.seek(0, io.SEEK_END)
        self.answer.seek(0)
        length = self._read_length()
        if length is None or self.answer.tell() + length > size:
            return None, False
        failure = pickle.loads(self.answer.read(length))
        return failure, self._read_length() == size - self.answer.tell()

    def _read_length(self) -> int | None:
        data = self.answer.read(LENGTH.size)
        return LENGTH.unpack(data)[0] if len(data) == LENGTH.size else None


class Reports:
    def __init__(self) -> None:
        self._ranks: defaultdict[int, _Rank] = defaultdict(_Rank)
        self._unread = bytearray()
        self._count = 0
        self._trouble_at: int | None = None
        self._round = self._size = 0

    @property
    def is_empty(self) -> bool:
        return self._count == 0

    def take(self, data: bytes) -> None:
        self._unread += data
        while (start := self._unread.find(b"\n") + 1) > 0:
            kind, *words = self._unread[:start].split()
            numbers = list(map(int, words))
            end = start + numbers[1] if kind == b"answer" else start
            if end > len(self._unread):
                return
            self._count += 1
            if kind == b"answer":
                rank = self._ranks[numbers[0]]
                rank.answered_at = rank.answered_at or self._count
                rank.answer.write(self._unread[start:end])
            elif kind == b"ended":
                rank = self._ranks[numbers[0]]
                rank.ended_at, rank.status, rank.was_told = (
                    self._count,
                    numbers[1],
                    bool(numbers[2]),
                )
            elif kind == b"member":
                rank = self._ranks[numbers[0]]
                rank.round, rank.place, self._size = numbers[1:]
                self._round = rank.round
            elif kind == b"trouble":
                self._trouble_at = self._count
            del self._unread[:end]

    def keep_last_round(self) -> int:
        """Leaves only the last ranks of an elastic job, under those ranks. Returns their number."""
        if self._round == 0:  # The function has not called init(), so each is a job of its own.
            ranks = [rank for _, rank in sorted(self._ranks.items()) if rank.answered_at]
            ranks = [rank for rank in ranks if not rank.read_answer()[0]] or ranks
            self._ranks = defaultdict(_Rank, enumerate(ranks))
            return max(len(ranks), 1)
        last = {rank.place: rank for rank in self._ranks.values() if rank.round == self._round}
        self._ranks = defaultdict(_Rank, last)
        return self._size

    def failures(self) -> list[RankFailure]:
        """In the order of their arrival."""
        found: dict[int, RankFailure] = {}
        for number, rank in self._ranks.items():
            failure, is_whole = rank.read_answer()
            if failure is not None:
                found[rank.answered_at] = RankFailure(
                    number, failure, self._is_late(rank.answered_at)
                )
            elif rank.status is not None and (rank.status != 0 or not is_whole):
                failure = failure_of_ending(rank.status, has_result=is_whole)
                was_asked = rank.was_told and failure.origin != Origin.OWN
                is_late = was_asked or self._is_late(rank.ended_at)
                found[rank.ended_at] = RankFailure(number, failure, is_late)
        return [found[time] for time in sorted(found)]

    def take_outcome(self, number: int) -> IO[bytes] | None:
        """A rank's pickled result or exception, if all of it has come. This forgets the rank."""
        rank = self._ranks.pop(number, _Rank())
        return rank.answer if rank.read_answer()[1] else None

    def _is_late(self, time: int) -> bool:
        return self._trouble_at is not None and time > self._trouble_at

"""The process of halayrun, as halay.run() starts it, feeds it and ends it."""

import codecs
import collections
import contextlib
import io
import os
import re
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable

from halay import _programs

_PIECE = 1 << 18
_RANKS_LINE = re.compile(r"\[\d+\] ")


class _Output:
    """Passes one of halayrun's streams on to sys.stdout or sys.stderr, which may be a cell."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._unfinished = ""
        self.own_lines: collections.deque[str] = collections.deque(maxlen=20)  # Of no rank.

    def take(self, data: bytes) -> None:
        text = self._decoder.decode(data)
        *lines, rest = (self._unfinished + text).split("\n")
        self._unfinished = rest[:4096]
        self.own_lines.extend(line for line in lines if line and not _RANKS_LINE.match(line))

        stream = getattr(sys, self._name)
        if type(stream) is io.TextIOWrapper:  # Its encoding may lack some of the characters.
            stream.flush()
            stream.buffer.write(data)
        elif stream is not None:
            stream.write(text)
        else:
            return
        stream.flush()


class Halayrun:
    """One job. All of it runs on the caller's thread, whose cell thus gets the output."""

    def __init__(self, request: Iterable[memoryview], take_reports: Callable[[bytes], None]):
        self._unsent = collections.deque(request)
        self._take_reports = take_reports
        self._errors = _Output("stderr")
        self._selector = selectors.PollSelector()

    @property
    def last_words(self) -> str:
        """What halayrun has written last, or else what ssh and mpirun have."""
        text = "\n".join(self._errors.own_lines)
        own = re.search(r"^halayrun: .*", text, re.MULTILINE | re.DOTALL)
        return own[0] if own else text

    def run(self, arguments: list[str], environment: dict[str, str]) -> int:
        """Returns halayrun's exit code. If this is interrupted, it ends the job first."""
        self._link, theirs = socket.socketpair()
        with self._link, self._selector:
            with theirs:
                # A session of its own, so that a Ctrl-C reaches it once, and only through here.
                process = subprocess.Popen(
                    [_programs.path_of("halayrun"), "--call", *arguments],
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env=environment,
                    start_new_session=True,
                )
            assert process.stdout is not None and process.stderr is not None
            with process.stdout, process.stderr:
                try:
                    self._watch(process.stdout.fileno(), _Output("stdout").take)
                    self._watch(process.stderr.fileno(), self._errors.take)
                    self._watch(self._link.fileno(), self._take_reports, selectors.EVENT_WRITE)
                    return self._wait(process)
                except BaseException as error:
                    self._end(process, isinstance(error, KeyboardInterrupt))
                    raise

    def _watch(self, file: int, take: Callable[[bytes], None], events: int = 0) -> None:
        os.set_blocking(file, False)
        self._selector.register(file, selectors.EVENT_READ | events, take)

    def _wait(self, process: "subprocess.Popen[bytes]") -> int:
        # A stream's end is no sign, since an ssh that stays in the background keeps it open.
        while self._selector.get_map() and process.poll() is None:
            self._step(0.1)
        while self._step(0):
            pass
        return process.wait()

    def _step(self, timeout: float) -> bool:
        """Returns whether there was something to read."""
        has_read = False
        for key, events in self._selector.select(timeout):
            if events & selectors.EVENT_WRITE:
                self._send()
            if events & selectors.EVENT_READ:
                has_read = True
                self._read(key)
        return has_read

    def _read(self, key: selectors.SelectorKey) -> None:
        try:
            data = os.read(key.fd, _PIECE)
        except BlockingIOError:
            return
        except ConnectionResetError:  # halayrun has ended without reading all of the request.
            data = b""
        if data:
            key.data(data)
        else:
            self._selector.unregister(key.fd)

    def _send(self) -> None:
        try:
            while self._unsent:
                count = self._link.send(self._unsent[0][:_PIECE], socket.MSG_NOSIGNAL)
                self._unsent[0] = self._unsent[0][count:]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except BlockingIOError:
            return
        except ConnectionError:  # halayrun has ended, and says why.
            self._unsent.clear()
        self._selector.modify(self._link.fileno(), selectors.EVENT_READ, self._take_reports)

    def _end(self, process: "subprocess.Popen[bytes]", is_ctrl_c: bool) -> None:
        """The ranks get their time to save. Another interruption kills them."""
        try:
            process.send_signal(signal.SIGINT if is_ctrl_c else signal.SIGTERM)
            self._drop_reports()
            self._wait(process)
        except BaseException:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)  # It then removes the job's files.
        finally:
            process.kill()
            process.wait()

    def _drop_reports(self) -> None:
        """The interruption may have cut one in two, and the same goes for the request."""
        self._unsent.clear()
        self._take_reports = lambda data: None
        if self._link.fileno() in self._selector.get_map():
            self._selector.modify(self._link.fileno(), selectors.EVENT_READ, self._take_reports)

"""isolated(): starting the fresh process, passing its output on, and seeing it off."""

import codecs
import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from typing import Any, Self

from .. import _origin
from .._process import notices
from .._text import layout

_HERE = os.path.dirname(os.path.abspath(__file__))
_SECONDS_AFTER_CTRL_C = 3.0
_SECONDS_TO_EXIT = 15.0
_SECONDS_TO_CLEAR_UP = 30.0
# Ctrl-C may be handed to another thread, and would not end a longer wait.
_LONGEST_WAIT_MS = 100
_READ_SIZE = 1 << 16

_LESS_MEMORY = (
    "The arguments are copied, so they need as much memory again. Pass less data, or use fewer "
    "DataLoader workers."
)
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


def _oom_kills() -> int | None:
    """Counts the processes that the kernel has killed for lack of memory, if it says."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as file:
        if found := re.search(r"^oom_kill (\d+)", file.read(), re.MULTILINE):
            return int(found[1])
    return None


def _search_path() -> list[str]:
    path = [entry for entry in sys.path if isinstance(entry, str)]
    # After a chdir, a relative entry no longer leads to this package.
    return list(dict.fromkeys([*path, _origin.ABOVE_PACKAGE]))


class _Relay:
    """Copies a pipe to a Python stream, such as a notebook cell's."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def pass_on(self, data: bytes) -> None:
        if (text := self._decoder.decode(data, final=not data)) and self._stream is not None:
            self._stream.write(text)
            self._stream.flush()


class Process:
    """A Link to the worker. Output is passed on whenever it waits, on the caller's own thread."""

    def __init__(self) -> None:
        self.is_running_user_code = False
        self._oom_kills = _oom_kills()
        self._relays: dict[int, _Relay] = {}
        self._report = b""
        self._has_ended = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:

            def pipe() -> tuple[int, int]:
                reader, writer = os.pipe()
                ours.callback(os.close, reader)
                theirs.callback(os.close, writer)
                return reader, writer

            def output(stream: Any, original: Any) -> int | None:
                if stream is not None:
                    stream.flush()
                    if stream is original:
                        return None  # shared, so that a terminal stays a terminal
                reader, writer = pipe()
                self._relays[reader] = _Relay(stream)
                return writer

            self._connection, far_end = socket.socketpair()
            ours.enter_context(self._connection).setblocking(False)
            theirs.enter_context(far_end).setblocking(True)
            self._status, status = pipe()
            stdout, stderr = output(sys.stdout, sys.__stdout__), output(sys.stderr, sys.__stderr__)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            supervisor = os.path.join(_HERE, "supervisor.py")
            numbers = map(str, (os.getpid(), far_end.fileno(), status))
            self._supervisor = subprocess.Popen(
                [sys.executable, *flags, "-u", "-P", supervisor, *numbers, *_search_path()],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=(far_end.fileno(), status),
                env={**os.environ, "PYTHONIOENCODING": "utf-8"} if self._relays else None,
                start_new_session=True,  # so that Ctrl-C reaches it once, through this process
            )
            self._descriptors = ours.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._descriptors:
            try:
                if isinstance(error, KeyboardInterrupt) and self.is_running_user_code:
                    # The function's `finally` blocks get a moment. A second Ctrl-C cuts it short.
                    self._connection.shutdown(socket.SHUT_RDWR)
                    self._supervisor.send_signal(signal.SIGINT)
                    self._wait_for_end(_SECONDS_AFTER_CTRL_C)
            finally:
                self._supervisor.terminate()
                try:
                    self._wait_for_end(_SECONDS_TO_CLEAR_UP)
                finally:
                    if self._has_ended:
                        self._reap()

    def _reap(self) -> None:
        if not self._report:  # the supervisor itself was killed, and could not clear up
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)
        self._supervisor.wait()

    def _wait(self, event: int = 0, milliseconds: int = _LONGEST_WAIT_MS) -> bool:
        """Waits a little for output, the end, or `event` on the connection. True after output."""
        poller = select.poll()
        for descriptor in (*self._relays, *([] if self._has_ended else [self._status])):
            poller.register(descriptor, select.POLLIN)
        if event:
            poller.register(self._connection, event)
        ready = dict(poller.poll(milliseconds))
        if self._status in ready:
            self._report, self._has_ended = os.read(self._status, _READ_SIZE), True
        talking = [descriptor for descriptor in self._relays if descriptor in ready]
        for descriptor in talking:
            data = os.read(descriptor, _READ_SIZE)
            (self._relays[descriptor] if data else self._relays.pop(descriptor)).pass_on(data)
        return bool(talking)

    def _wait_for_end(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._has_ended and time.monotonic() < deadline:
            self._wait()
        while time.monotonic() < deadline and self._wait(milliseconds=0):
            pass
        return self._has_ended

    def sendall(self, data: bytes | memoryview, /) -> None:
        view = memoryview(data)
        while view.nbytes:
            try:
                view = view[self._connection.send(view, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                if self._has_ended:
                    raise BrokenPipeError from None
                self._wait(select.POLLOUT)

    def recv_into(self, buffer: memoryview, /) -> int:
        while True:
            with contextlib.suppress(BlockingIOError):
                return self._connection.recv_into(buffer)
            if self._has_ended:
                return 0
            self._wait(select.POLLIN)

    def let_finish(self, name: str) -> None:
        """Waits while exit handlers run and files are flushed, as at the end of a script."""
        if not self._wait_for_end(_SECONDS_TO_EXIT):
            notices.say(
                f"cudadbg: {name} has ended, but a thread or process that it started was still "
                f"running {_SECONDS_TO_EXIT:.0f} s later, and is being stopped.",
            )

    def explain_death(self, name: str) -> str:
        """Words the end of a worker that has hung up without an answer."""
        subject = f"The process that was running {name}"
        unaffected = "This process and its data are unaffected."
        if not self._wait_for_end(_SECONDS_TO_CLEAR_UP):
            return layout.text(f"{subject} closed its connection to this one.", unaffected)
        code = int(self._report) if self._report else self._supervisor.wait()
        if code >= 0:
            return layout.text(
                f"{subject} exited with status {code} before it had a result.",
                "Anything that it printed is above.",
                unaffected,
            )
        headline, cause = f"{subject} was killed by {layout.signal_name(-code)}.", None
        if -code in _CRASHES:
            cause = "Native code crashed. The Python line that it had reached is printed above."
        elif -code == signal.SIGKILL and _oom_kills() != self._oom_kills:
            headline = f"{subject} was killed by the system, which ran out of memory (RAM)."
            cause = _LESS_MEMORY
        elif -code == signal.SIGKILL:
            cause = f"Unless someone killed it, it probably used too much RAM. {_LESS_MEMORY}"
        return layout.text(headline, cause, unaffected)

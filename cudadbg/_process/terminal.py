"""Writing text that came from a user's data or files to a stream that may be broken."""

import contextlib
import re
import signal
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Replaces each character that could drive a terminal, or that no encoding has."""
    return _UNPRINTABLE.sub("?", text)


def write(stream: TextIO, text: str) -> None:
    """Writes and flushes it, in any encoding. If that fails, none of it is left in a buffer."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        flush(stream)
    except OSError:
        # Python would try again at exit, and then end with status 120.
        _discard_buffered(stream)
        if stream is sys.stderr:
            _discard_buffered(sys.__stderr__)  # a library's wrapper may lead there
        raise


def flush(stream: TextIO) -> None:
    if hasattr(stream, "flush"):  # print() needs only write()
        stream.flush()


def _discard_buffered(stream: Any) -> None:
    """Flushes into nothing, since a buffer cannot be told to forget."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        file = stream.buffer.raw
        file.write = len
        try:
            stream.flush()
        finally:
            del file.write


@contextlib.contextmanager
def no_sigpipe() -> Iterator[None]:
    """Lets a write to a closed pipe only fail, in a program that has chosen to die of those."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        yield
    except BrokenPipeError:
        signal.sigtimedwait([signal.SIGPIPE], 0)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def answer(text: str) -> None:
    """Prints a command's result. A reader that stops early, as `head` does, is no failure."""
    if sys.stdout is not None:
        with contextlib.suppress(BrokenPipeError):
            write(sys.stdout, text)

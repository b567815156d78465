"""Lines on stderr. They are not warnings, which filters would hide or turn into errors."""

import contextlib
import sys

from . import terminal

_said: set[str] = set()


def say(text: str) -> None:
    """Prints a line. A stderr that is missing, closed or broken must not harm the program."""
    # Any object may stand in for stderr, and each fails in its own way.
    with contextlib.suppress(Exception), terminal.no_sigpipe():
        terminal.flush(sys.stderr)  # if this fails, the text in the buffer is the program's own
        terminal.write(sys.stderr, f"{text}\n")


def say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        say(f"cudadbg: {text}")

"""Lines on stderr. They are not warnings, which filters would hide or turn into errors."""

import contextlib
import sys

_said: set[str] = set()


def say(text: str) -> None:
    """Prints a line. A stderr that is missing, closed or broken must not harm the program."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"{text}\n")
        sys.stderr.flush()


def say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        say(f"cudadbg: {text}")

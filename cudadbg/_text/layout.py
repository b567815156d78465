"""The layout of messages: a headline, then indented lines."""

import math
import os
import sys

from .._origin import Frame, Origin
from .._process import cells

_said: set[str] = set()


def say_once(text: str) -> None:
    """Not a warning: filters would hide it, or turn it into an error on some unrelated line."""
    if text not in _said and sys.stderr is not None:
        _said.add(text)
        print(f"cudadbg: {text}", file=sys.stderr)


def message(headline: str, *lines: str | None) -> str:
    body = (part for line in lines if line for part in line.split("\n"))
    return "\n  ".join([headline, *body])


def indent(text: str) -> str:
    return "\n".join(f"  {line}" for line in text.split("\n"))


def size(byte_count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if byte_count < 1024 or unit == "GiB":
            break
        byte_count /= 1024
    return f"{byte_count:.0f} {unit}" if unit == "bytes" else f"{byte_count:.1f} {unit}"


def number(value: float, bounds: tuple[float | None, ...] = ()) -> str:
    """Short, but never rounded so far that it seems to be on the other side of a bound."""
    if not isinstance(value, float) or not math.isfinite(value):
        return str(value)
    for digits in (6, 9):
        short = float(f"{value:.{digits}g}")
        sides = [(short < b, short > b) == (value < b, value > b) for b in bounds if b is not None]
        if all(sides):
            return repr(short)
    return repr(value)


def _path(filename: str) -> str:
    try:
        return filename.removeprefix(os.getcwd() + os.sep)
    except OSError:  # the working folder was deleted
        return filename


def _place_in_cell(frame: Frame) -> str | None:
    cell = cells.number(frame.filename)
    return None if cell is None else f"Cell In[{cell}], line {frame.lineno}"


def place(frame: Frame) -> str:
    return _place_in_cell(frame) or f"{_path(frame.filename)}:{frame.lineno}"


def place_and_source(origin: Origin) -> str:
    frame = origin.user_frame
    return f"{place(frame)}, `{frame.source}`" if frame.source else place(frame)


def _traceback_entry(frame: Frame) -> str:
    entry = f'File "{_path(frame.filename)}", line {frame.lineno}, in {frame.function}'
    if in_cell := _place_in_cell(frame):
        entry = in_cell if frame.function.startswith("<") else f"{in_cell}, in {frame.function}"
    return f"{entry}\n  {frame.source}" if frame.source else entry


def call_site(origin: Origin) -> str:
    """As a traceback shows it, with the user's own line first if the site is in a library."""
    frames = dict.fromkeys([origin.user_frame, origin.frame])
    return indent("\n".join(map(_traceback_entry, frames)))

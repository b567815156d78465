"""Notebook cells, whose code is filed under a made-up path and kept only in linecache."""

import linecache
import sys
from typing import Any, NamedTuple

from .._origin import DatedFilename


class Cell(NamedTuple):
    number: int | None
    lines: list[str]


# The cells of the process that this one works for.
_adopted: dict[str, int | None] = {}


def shell() -> Any:
    """Finds the running IPython, or None. It imports nothing."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _lines(filename: str) -> list[str] | None:
    if kept := getattr(linecache, "_ipython_cache", {}).get(filename):  # by IPython 7
        return list(kept[2])
    # An entry with no modification time has no file behind it.
    entry: Any = linecache.cache.get(filename, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else None


def number(filename: str) -> int | None:
    """Gives the n of In[n], if this is a cell. Of its runs, that is the last by the name's date."""
    if filename in _adopted:
        return _adopted[filename]
    if (ipython := shell()) is None:
        return None
    history = ipython.history_manager.input_hist_parsed
    until = filename.cell if isinstance(filename, DatedFilename) else len(history)
    if hasattr(ipython.compile, "_filename_map"):
        last_run: int | None = ipython.compile._filename_map.get(filename)
        if last_run is None or not until < last_run < len(history):
            return last_run
        source = history[last_run].strip()
    else:  # IPython 7, which Colab has, keeps no such map
        last_run, source = None, "".join(_lines(filename) or ()).strip()
    runs = (n for n, text in enumerate(history[: until + 1]) if source and text.strip() == source)
    return max(runs, default=last_run)


def export() -> dict[str, Cell]:
    sources = ((filename, _lines(filename)) for filename in list(linecache.cache))
    return {filename: Cell(number(filename), lines) for filename, lines in sources if lines}


def adopt(cells: dict[str, Cell]) -> None:
    for filename, cell in cells.items():
        _adopted[filename] = cell.number
        linecache.cache[filename] = (sum(map(len, cell.lines)), None, cell.lines, filename)

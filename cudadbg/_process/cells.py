"""Notebook cells, whose code is filed under a made-up path and kept only in linecache."""

import linecache
import sys
from typing import Any, NamedTuple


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
    """Gives the n of In[n], if this is a cell."""
    if filename in _adopted:
        return _adopted[filename]
    if (ipython := shell()) is None:
        return None
    if hasattr(ipython.compile, "_filename_map"):
        known: int | None = ipython.compile._filename_map.get(filename)
        return known
    # IPython 7, which Colab has, keeps no such map.
    if not (source := "".join(_lines(filename) or ()).strip()):
        return None
    history = ipython.history_manager.input_hist_parsed
    return next((n for n in reversed(range(len(history))) if history[n].strip() == source), None)


def export() -> dict[str, Cell]:
    sources = ((filename, _lines(filename)) for filename in list(linecache.cache))
    return {filename: Cell(number(filename), lines) for filename, lines in sources if lines}


def adopt(cells: dict[str, Cell]) -> None:
    for filename, cell in cells.items():
        _adopted[filename] = cell.number
        linecache.cache[filename] = (sum(map(len, cell.lines)), None, cell.lines, filename)

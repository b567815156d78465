"""The text of the code that is running, which a file no longer holds once it has been edited."""

import contextlib
import functools
import linecache
import os
import sys
import tokenize
import traceback
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType

from ._native import core

# Asked now, as a forked child runs the code that its parent loaded.
_STARTED = core.process_started()
_LARGEST_SCRIPT = 4 * 2**20

_kept: dict[str, list[str]] = {}


def keep_script() -> None:
    """Keeps the main script's text, which is the file most often edited for the next run."""
    # `cudadbg run` comes here before __main__ has a file.
    with contextlib.suppress(AttributeError, IndexError, OSError, TypeError, ValueError):
        path = getattr(sys.modules["__main__"], "__file__", None) or sys.argv[0]
        path = os.path.join(os.getcwd(), path)  # as Python does, without normalising it
        if path not in _kept and os.path.isfile(path) and os.stat(path).st_size <= _LARGEST_SCRIPT:
            _kept[path] = _read(path)


def lines(filename: str, lineno: int, function: str) -> list[str]:
    """Gives the file as it was when that function was loaded, or nothing if that is not known."""
    cached: tuple[object, ...] = linecache.cache.get(filename, ())
    try:
        file = os.stat(filename)
    except (OSError, ValueError):
        return _kept.get(filename) or linecache.getlines(filename)
    is_cell = len(cached) == 4 and cached[1] is None
    if is_cell or (changed := max(file.st_mtime, file.st_ctime)) < _STARTED:
        return linecache.getlines(filename)
    return _text_that_matches(filename, lineno, function, changed)


def _read(path: str) -> list[str]:
    try:
        with tokenize.open(path) as file:
            return file.readlines()
    except (OSError, SyntaxError, ValueError):
        return []


@functools.lru_cache(maxsize=1024)
def _text_that_matches(filename: str, lineno: int, function: str, changed: float) -> list[str]:
    """Picks the text that compiles to the running code. The file may have been new, not edited."""

    def holds_the_line(code: CodeType) -> bool:
        return code.co_name == function and any(lineno == n for _, _, n in code.co_lines())

    # Searching the heap is slow, so the running frames come first.
    running = list(filter(holds_the_line, _running_code(filename)))
    loaded = running or _loaded_code(filename)
    wanted = list(filter(holds_the_line, loaded))
    for text in (_kept.get(filename), linecache.getlines(filename), _read(filename)):
        compiled = _compile("".join(text or ()), filename)
        matches = [_fingerprint(code) in compiled for code in wanted or loaded]
        # A module's own code is freed once it has run, and then its functions speak for it.
        if text and matches and all(matches):
            return text
    return [] if loaded else _kept.get(filename, [])


def _running_code(filename: str) -> list[CodeType]:
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return [f.f_code for stack in stacks for f, _ in stack if f.f_code.co_filename == filename]


def _loaded_code(filename: str) -> list[CodeType]:
    codes = [function.__code__ for function in core.instances_of(FunctionType)]
    own = [code for code in codes if code.co_filename == filename] + _running_code(filename)
    return [inner for code in own for inner in _with_inner_code(code)]


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _fingerprint(code: CodeType) -> object:
    return code, tuple(code.co_positions())


@functools.lru_cache(maxsize=8)
def _compile(text: str, filename: str) -> set[object]:
    try:
        with warnings.catch_warnings(action="ignore"):  # the program has had them already
            module = compile(text, filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return set()
    return set(map(_fingerprint, _with_inner_code(module)))

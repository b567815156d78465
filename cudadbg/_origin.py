"""Call sites: which frame of a stack to name, and what its source says."""

import ast
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._native import core

_PACKAGE = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_FRAMEWORKS = ("torch", "triton", "cupy", "jax", "numpy")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_GENERATED = re.compile(r"^<eval_with_key>|/torchinductor_")  # by torch.fx and torch.compile
_IPYTHON = re.compile(r"[/\\]IPython[/\\]core[/\\]")
_LONGEST_EXPRESSION = 60

RawStack = Iterable[tuple[str, int, str, int, int, int]]


class Frame(NamedTuple):
    filename: str
    lineno: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip() or _unpickled.get(self, "")


# Source lines that came with a pickled Origin. This process may not have the cell or the file.
_unpickled: dict[Frame, str] = {}


@dataclass(frozen=True)
class Origin:
    """A place in the program. `stack` has every frame, outermost first."""

    filename: str
    lineno: int
    function: str
    stack: tuple[Frame, ...]

    @property
    def frame(self) -> Frame:
        return Frame(self.filename, self.lineno, self.function)

    @property
    def user_frame(self) -> Frame:
        """The innermost line of the user's own code, where `frame` is in a library."""
        own = (frame for frame in reversed(self.stack) if not _is_library(frame.filename))
        return next(own, self.frame)

    def __repr__(self) -> str:
        return f"<{self.filename}:{self.lineno} in {self.function}>"

    def __getstate__(self) -> tuple[dict[str, Any], dict[Frame, str]]:
        return vars(self), {frame: frame.source for frame in self.stack}

    def __setstate__(self, state: tuple[dict[str, Any], dict[Frame, str]]) -> None:
        vars(self).update(state[0])
        _unpickled.update(state[1])

    def to_dict(self) -> dict[str, Any]:
        stack = [frame._asdict() for frame in self.stack]
        return {**self.frame._asdict(), "source": self.frame.source, "stack": stack}


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def _is_plumbing(filename: str) -> bool:
    if (
        filename.startswith((_PACKAGE, "<frozen ", "<eval_with_key>"))
        or "/torchinductor_" in filename
    ):
        return True
    if filename.startswith(_STANDARD_LIBRARY) and not _INSTALLED.search(filename):
        return True
    packages = (getattr(sys.modules.get(name), "__file__", None) for name in _FRAMEWORKS)
    return any(file and filename.startswith(os.path.dirname(file) + os.sep) for file in packages)


def _is_library(filename: str) -> bool:
    return _is_plumbing(filename) or bool(_INSTALLED.search(filename))


def from_stack(raw: RawStack) -> Origin | None:
    stack = tuple(Frame(*frame[:3]) for frame in raw)
    outside = (frame for frame in reversed(stack) if not _is_plumbing(frame.filename))
    frame = next(outside, None)
    # Between cells, none of the user's code is running.
    if frame is None or _IPYTHON.search(frame.filename):
        return None
    return Origin(*frame, stack)


def here() -> Origin | None:
    return from_stack(core.current_stack())


def of_exception(error: BaseException | None) -> Origin | None:
    """Where a CUDA error was first raised. Later ones in the chain come from clean-up code."""
    first, seen = error, set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        first = error if isinstance(error, RuntimeError) else first
        error = error.__cause__ or error.__context__
    if first is None or first.__traceback__ is None:
        return None
    callers = first.__traceback__.tb_frame.f_back
    frames = list(traceback.walk_stack(callers))[::-1] if callers else []
    frames += traceback.walk_tb(first.__traceback__)
    return from_stack((f.f_code.co_filename, n, f.f_code.co_name, -1, -1, -1) for f, n in frames)


def argument_source(raw: RawStack, function: str) -> str | None:
    """The caller's own expression for the first argument of its call to `function`."""
    callers = [frame for frame in raw if not frame[0].startswith(_PACKAGE)]
    if not callers or min(callers[-1][3:]) < 0:
        return None
    filename, line, _, end_line, column, end_column = callers[-1]
    source = linecache.getlines(filename)
    lines = [text.encode(errors="replace") for text in source[line - 1 : end_line]]
    if not lines:
        return None
    lines[-1] = lines[-1][:end_column]
    lines[0] = lines[0][column:]
    try:
        text = f"({b''.join(lines).decode()})"
        call = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        return None
    if not isinstance(call, ast.Call) or not _names(call.func, function, source):
        return None
    argument = next(
        iter(call.args + [word.value for word in call.keywords if word.arg == "x"]), None
    )
    return None if argument is None else _subscriptable(argument, text)


def _names(callee: ast.expr, function: str, source: list[str]) -> bool:
    """False for a call through map() or the like, whose first argument is something else."""
    name = callee.attr if isinstance(callee, ast.Attribute) else getattr(callee, "id", "")
    alias = re.compile(rf"\b{function}\s+as\s+{name}\b")
    return name == function or (bool(name) and any(map(alias.search, source)))


def _subscriptable(argument: ast.expr, text: str) -> str | None:
    if isinstance(argument, ast.Starred | ast.Constant | ast.List | ast.Tuple):
        return None
    written = ast.get_source_segment(text, argument) or ""
    if not written or "\n" in written or len(written) > _LONGEST_EXPRESSION:
        return None
    plain = isinstance(argument, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    return written if plain else f"({written})"

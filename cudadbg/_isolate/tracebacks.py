"""A traceback from isolated()'s process, rebuilt in the caller's.

tblib's frames will not do. They claim that each function starts on the failing line, so IPython
shows the wrong source for a cell, and Python underlines the columns of their stand-in code.
"""

import ast
import traceback
import types
from typing import Any, NamedTuple


class _Entry(NamedTuple):
    filename: str
    function: str
    first_line: int
    line: int
    module: dict[str, str]


def _raised_at(entry: _Entry) -> types.TracebackType:
    tree = ast.parse("raise LookupError")
    node: Any
    for node in ast.walk(tree):
        node.lineno = node.end_lineno = max(entry.line - entry.first_line, 0) + 1
        node.col_offset = node.end_col_offset = -1
    code = compile(tree, entry.filename, "exec")
    code = code.replace(co_name=entry.function, co_firstlineno=entry.first_line)
    try:
        exec(code, dict(entry.module), {})
    except LookupError as error:
        assert error.__traceback__ and error.__traceback__.tb_next
        return error.__traceback__.tb_next
    raise AssertionError("the stand-in code did not raise")


def _rebuild(entries: list[_Entry]) -> types.TracebackType | None:
    result = None
    for entry in reversed(entries):
        outer = _raised_at(entry)
        outer.tb_next, result = result, outer
    return result


def reduce(original: types.TracebackType) -> tuple[Any, ...]:
    entries = []
    for frame, line in traceback.walk_tb(original):
        code = frame.f_code
        names = ((key, frame.f_globals.get(key)) for key in ("__name__", "__file__"))
        module = {key: value for key, value in names if isinstance(value, str)}
        entries.append(
            _Entry(code.co_filename, code.co_name, code.co_firstlineno, line or 0, module)
        )
    return _rebuild, (entries,)

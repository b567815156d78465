"""What each statement of a function reads and assigns, going by its source."""

import ast
import functools
import re
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from ... import _sources

Path = tuple[object, ...]  # a variable, then attributes and constant keys, as in self.batch["x"]


_MOVES = re.compile(
    r"to|to_device|cuda|cpu|float|double|clone|detach|contiguous|pin_memory|view|reshape|flatten"
    r"|(un)?squeeze|permute|transpose|requires_grad_|(as_)?tensor|from_numpy|load|next|iter|items"
    r"|randn?|zeros|ones|full|stack|cat|dict|list|tuple"
)
_NON_FINITE = re.compile(r"\b(nan|inf)\b", re.IGNORECASE)
_MINUS_INF = re.compile(r"""-\s*(\w+\.|float\(["'])?inf\b""", re.IGNORECASE)
_PLAIN_FILL = re.compile(r"""masked_fill.*,\s*(value=)?([-\d]|float\(["']-|.*(?i:min|neg|mask))""")


class Statement(NamedTuple):
    lines: range
    reads: tuple[Path, ...]
    assigns: frozenset[object]  # variables
    changes: frozenset[object]  # those that keep a part of their value, as in x[0] = y
    block: range  # the lines that run only if it does
    computes: bool  # it does more than make, move or unpack tensors
    methods: frozenset[str]  # the names of those that it calls


def _tree(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python has given those already
        return ast.parse(text)


def _path(node: ast.AST) -> Path | None:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (start := _path(node.value)):
        return (*start, node.attr)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return (*start, node.slice.value) if (start := _path(node.value)) else None
    return None


def _paths(node: ast.AST) -> Iterator[Path]:
    if not (path := _path(node)):
        for child in ast.iter_child_nodes(node):
            yield from _paths(child)
    elif isinstance(getattr(node, "ctx", None), ast.Load):
        yield path


def _statement(parts: list[ast.AST], lines: range, block: range) -> Statement:
    nodes = [node for part in parts for node in ast.walk(part)]
    stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    inner = {n for c in nodes if isinstance(c, ast.comprehension) for n in ast.walk(c.target)}
    assigns = {node.id for node in stores if isinstance(node, ast.Name) and node not in inner}
    changed = [node.value for node in stores if isinstance(node, ast.Attribute | ast.Subscript)]
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    methods = [function for function in called if isinstance(function, ast.Attribute)]
    changed += [m.value for m in methods if m.attr in ("append", "extend") or m.attr.endswith("_")]
    changes = {path[0] for path in map(_path, changed) if path} - {"self"}
    if isinstance(parts[0], ast.AugAssign):
        assigns, changes = set(), changes | assigns
    reads = tuple(dict.fromkeys(path for part in parts for path in _paths(part)))
    names = (getattr(function, "attr", None) or getattr(function, "id", "") for function in called)
    computes = any(isinstance(node, ast.BinOp | ast.AugAssign) for node in nodes)
    computes |= not all(map(_MOVES.fullmatch, names))
    variables = frozenset(assigns), frozenset(changes)
    return Statement(lines, reads, *variables, block, computes, frozenset(m.attr for m in methods))


def _span(first: ast.AST, last: ast.AST, offset: int) -> range:
    return range(vars(first)["lineno"] + offset, vars(last)["end_lineno"] + offset + 1)


def _statements(body: list[ast.stmt], block: range, offset: int) -> Iterator[Statement]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        if isinstance(node, ast.With):
            lines = _span(node, node.items[-1].context_expr, offset)
            yield _statement(list(node.items), lines, block)
            yield from _statements(node.body, block, offset)
            continue
        branches = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
        bodies = [getattr(node, field, []) for field in ("body", "orelse", "finalbody")]
        bodies = [each for each in bodies + [branch.body for branch in branches] if each]
        if isinstance(node, ast.For):
            # What it goes through holds the other batches too.
            yield _statement(
                [node.target], _span(node, node.target, offset), _span(node, node, offset)
            )
        elif isinstance(node, ast.If | ast.While):
            yield _statement([node.test], _span(node, node.test, offset), block)
        elif not bodies:
            yield _statement([node], _span(node, node, offset), block)
        for inner in bodies:
            yield from _statements(inner, _span(inner[0], inner[-1], offset), offset)


@functools.lru_cache(maxsize=64)
def _parse(text: str, offset: int, is_function: bool) -> list[Statement]:
    # A function may be indented, and have a string that is not.
    is_indented = text[:1].isspace()
    try:
        body = _tree("if 1:\n" + text if is_indented else text).body
    except (SyntaxError, ValueError, RecursionError):
        return []
    for _ in range(is_indented + is_function):
        body = getattr(body[0], "body", []) if body else []
    return list(_statements(body, range(2**31), offset - is_indented))


def statements(code: CodeType, lineno: int) -> list[Statement]:
    """Lists them in order. There are none if the source is missing."""
    lines = _sources.lines(code.co_filename, lineno, code.co_name)
    if code.co_name.startswith("<"):
        is_whole = code.co_name.startswith(("<module", "<cell"))
        return _parse("".join(lines), 0, False) if is_whole else []
    last = max((end or 0 for _, end, _, _ in code.co_positions()), default=0)
    return _parse("".join(lines[code.co_firstlineno - 1 : last]), code.co_firstlineno - 1, True)


def makers(listed: list[Statement], variable: object, line: int) -> tuple[list[Statement], bool]:
    """Lists what may have given a variable the value that it has as that line starts.

    The flag says whether it may instead have had that value before the first statement.
    """
    found = []
    for statement in reversed(listed):
        if statement.lines.stop <= line and variable in statement.assigns | statement.changes:
            found.append(statement)
            if variable in statement.assigns and line in statement.block:
                return found, False
    return found, True


@functools.lru_cache(maxsize=256)
def largest_added_number(line: str) -> float | None:
    """Gives None unless each + and - in this line of source has a number written on one side."""
    try:
        nodes = list(ast.walk(_tree(line)))
    except (SyntaxError, ValueError):
        return None
    if any(isinstance(x, ast.Attribute) and re.match("r?(add|sub)", x.attr) for x in nodes):
        return None
    numbers = []
    for node in nodes:
        if isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, ast.Add | ast.Sub):
            sides = (x.value for x in ast.iter_child_nodes(node) if isinstance(x, ast.Constant))
            if not (written := [abs(x) for x in sides if isinstance(x, int | float)]):
                return None
            numbers += written
    return max(numbers, default=None)


def spells_non_finite(line: str) -> bool:
    """Whether this line of source has NaN or +inf written in it. -inf is a mask's."""
    return bool(_NON_FINITE.search(_MINUS_INF.sub("", line.partition("#")[0])))


def fills_with_number(line: str) -> bool:
    """Whether the masked_fill in this line shows its value to be a finite number or a mask's."""
    return bool(_PLAIN_FILL.search(line))

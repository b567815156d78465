"""Naming the part of a call or a result that could not be pickled."""

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .._text import layout
from .._torch import internals
from .transport import Pickler, Unsendable

_DEEPEST = 30


class _Part(NamedTuple):
    value: Any
    path: str  # as the user would write it
    role: str  # of the variable that `path` starts with, with {} for the path


class _Rehearsal(Pickler):
    """It passes over what holds the part, or a reference back to that would fail too."""

    def __init__(self, holders: set[int], received: Sequence[Any] | None) -> None:
        super().__init__(None, received)
        self._holders = holders

    def persistent_id(self, item: object) -> int | None:
        return 0 if id(item) in self._holders else None


def name_of(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", type(fn).__name__)
    return "the lambda" if name == "<lambda>" else f"{name}()"


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)


def _variables(fn: types.FunctionType) -> Iterator[_Part]:
    user = name_of(fn)
    for name in dict.fromkeys(_names_used(fn.__code__)):
        if name in fn.__globals__:
            yield _Part(fn.__globals__[name], name, f"the global `{{}}`, which {user} uses,")
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield _Part(cell.cell_contents, name, f"the variable `{{}}`, which {user} uses,")
    for name, parameter in inspect.signature(fn, follow_wrapped=False).parameters.items():
        yield _Part(parameter.default, name, f"the default for `{{}}` in {user}")


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    state: Any = None
    with contextlib.suppress(Exception):
        state = dict(vars(value)) if isinstance(value, type) else value.__getstate__()
    # With __slots__ it is a pair of dicts.
    for table in state if isinstance(state, tuple) else [state]:
        for name, item in table.items() if isinstance(table, dict) else ():
            if name in internals.MODULE_TABLES and isinstance(item, dict):
                yield from item.items()
            elif name not in ("__dict__", "__weakref__", "_abc_impl"):
                yield name, item


def _parts(whole: _Part) -> Iterator[_Part]:
    value, path, role = whole
    if isinstance(value, types.FunctionType):
        yield from _variables(value)
    elif isinstance(value, types.MethodType):
        yield _Part(value.__self__, f"{path}.__self__", role)
    elif isinstance(value, staticmethod | classmethod):
        yield _Part(value.__func__, path, role)
    elif isinstance(value, functools.partial):
        for name in ("func", "args", "keywords"):
            yield _Part(getattr(value, name), f"{path}.{name}", role)
    elif isinstance(value, dict):
        yield from (_Part(item, f"{path}[{key!r:.40}]", role) for key, item in value.items())
    elif isinstance(value, list | tuple | collections.deque):
        yield from (_Part(item, f"{path}[{index}]", role) for index, item in enumerate(value))
    else:
        yield from (_Part(item, f"{path}.{name}", role) for name, item in _attributes(value))
        classes = value.__bases__ if isinstance(value, type) else [type(value)]
        yield from (_Part(kind, kind.__name__, "`{}`") for kind in classes)


def _innermost(
    parts: Iterable[_Part], received: Sequence[Any] | None
) -> tuple[_Part, Exception] | None:
    found, holders = None, set[int]()
    for _ in range(_DEEPEST):
        for part in parts:
            try:
                _Rehearsal(holders, received).dump(part.value)
            except Exception as error:
                found = part, error
                holders.add(id(part.value))
                parts = _parts(part)
                break
        else:
            break
    return found


def _explain(
    parts: Iterable[_Part],
    error: Exception,
    where: str,
    advice: str,
    received: Sequence[Any] | None,
) -> TypeError:
    what, reason = "the call" if received is None else "the result", f"{error}."
    if found := _innermost(parts, received):
        part, error = found
        what = part.role.format(part.path)
        reason = f"Its type is {type(part.value).__name__}, and pickling it failed: {error}."
    lines = [str(error)] if isinstance(error, Unsendable) else [reason, advice]
    return TypeError(layout.text(f"isolated cannot send {what} {where}.", *lines))


def _arguments(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        named = inspect.signature(fn).bind_partial(*args).arguments
    except (TypeError, ValueError):
        named = {"args": args}
    return {**named, **kwargs}


def in_call(
    fn: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
) -> TypeError:
    arguments = _arguments(fn, args, kwargs).items()
    parts = [_Part(value, name, "the argument `{}`") for name, value in arguments]
    parts.append(_Part(fn, "fn", "`{}`"))
    advice = "Create it inside the function instead, or pass what it is made from, such as a path."
    return _explain(parts, error, "to the new process", advice, None)


def in_result(fn: object, result: object, error: Exception, received: Sequence[Any]) -> TypeError:
    advice = "Leave it out of the result, or return plain data in its place."
    where = f"back from {name_of(fn)}"
    return _explain([_Part(result, "result", "`{}`")], error, where, advice, received)

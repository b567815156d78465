"""A kernel's mangled name -> a short one."""

import ctypes
import functools
from typing import Any

_LONGEST_TEMPLATE = 30


@functools.cache
def _demangler() -> Any:
    try:
        demangle = ctypes.CDLL("libstdc++.so.6").__cxa_demangle
    except (OSError, AttributeError):
        return None
    demangle.restype = ctypes.c_void_p
    return demangle


def demangle(name: str) -> str:
    if not name.startswith("_Z") or (demangler := _demangler()) is None:
        return name
    text = demangler(name.encode(), None, None, None)
    if not text:
        return name
    try:
        return ctypes.string_at(text).decode(errors="replace")
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(text))


def _unmangled_identifier(name: str) -> str:
    """The last identifier before the template arguments, for a name that will not demangle."""
    rest, found = name.lstrip("_ZNL"), name
    while digits := rest[: len(rest) - len(rest.lstrip("0123456789"))]:
        end = len(digits) + int(digits)
        found, rest = rest[len(digits) : end], rest[end:]
    return found


def shorten(name: str) -> str:
    """Without return type, namespaces, parameters or long template arguments."""
    full = demangle(name).replace("(anonymous namespace)", "")
    if full.startswith("_Z"):
        return _unmangled_identifier(full)
    start, template, depth = 0, None, 0
    end = len(full)
    for i, letter in enumerate(full):
        if depth == 0 and letter == "(":
            end = i
            break
        if depth == 0 and letter in " :":
            start, template = i + 1, None
        elif depth == 0 and letter == "<":
            template = i
        depth += (letter == "<") - (letter == ">")
    if template is not None and end - template > _LONGEST_TEMPLATE:
        end = template
    return full[start:end] or name

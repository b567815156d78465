"""Shortens a kernel's mangled name."""

import re

from .._native import core

_LONGEST_TEMPLATE = 30
_ABI_TAG = re.compile(r"\[abi:\w+\]")
_NUMBA_NAME = re.compile(r"([\w:]+)\[abi:v\d+\]")  # its first tag numbers the function


def _unmangled_identifier(name: str) -> str:
    """Finds the last identifier before the template arguments, if it will not demangle."""
    rest, found = name.lstrip("_ZNL"), name
    while digits := rest[: len(rest) - len(rest.lstrip("0123456789"))]:
        end = len(digits) + int(digits)
        found, rest = rest[len(digits) : end], rest[end:]
    return found


def _python_name(qualified: str) -> str:
    """Undoes Numba's escapes, and drops the module and any enclosing function."""
    escaped = qualified.rpartition("::")[2]
    # Only bytes outside ASCII and the brackets of <lambda> are escapes: `_2d` may be as written.
    escapes = r"^_3c(?=lambda)|(?<=lambda)_3e$|_[c-f][0-9a-f](?:_[89ab][0-9a-f])+"
    return re.sub(
        escapes, lambda x: bytes.fromhex(x[0].replace("_", "")).decode(errors="replace"), escaped
    )


def shorten(name: str) -> str:
    """Drops the return type, namespaces, parameters and long template arguments."""
    full = core.demangle(name).replace("(anonymous namespace)", "")
    if full.startswith("_Z"):
        return _unmangled_identifier(full)
    if numba := _NUMBA_NAME.match(full):
        return _python_name(numba[1])
    full = _ABI_TAG.sub("", full)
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

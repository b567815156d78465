"""Shortens a kernel's mangled name."""

from .._native import core

_LONGEST_TEMPLATE = 30


def _unmangled_identifier(name: str) -> str:
    """Finds the last identifier before the template arguments, if it will not demangle."""
    rest, found = name.lstrip("_ZNL"), name
    while digits := rest[: len(rest) - len(rest.lstrip("0123456789"))]:
        end = len(digits) + int(digits)
        found, rest = rest[len(digits) : end], rest[end:]
    return found


def shorten(name: str) -> str:
    """Drops the return type, namespaces, parameters and long template arguments."""
    full = core.demangle(name).replace("(anonymous namespace)", "")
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

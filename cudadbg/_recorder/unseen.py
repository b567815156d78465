"""The libraries whose launches the recorder cannot see, and which have been at work."""

import os
import re

from .._native import core

_EXTENSION = re.compile(r"(.*)\.(cpython-[^.]*|abi3)\.so")


def _name(path: str) -> str:
    """Gives a Python extension the name that it is imported by, and another library its file's."""
    folder, file = os.path.split(path)
    if not (extension := _EXTENSION.fullmatch(file)):
        return file
    parts = [extension[1]]
    while os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        parts.insert(0, package)
    return ".".join(parts)


def at_work() -> tuple[str, ...]:
    """Names each that has started using the driver. It may or may not have launched anything."""
    return tuple(dict.fromkeys(map(_name, core.unseen_libraries())))

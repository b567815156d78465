"""The libraries whose launches the recorder cannot see, and which have been at work."""

import os
import sys
from types import ModuleType

from .._native import core


def _name(path: str) -> str:
    """Gives a Python extension the name that it is imported by, and another library its file's."""
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    names = (module.__name__ for module in modules if vars(module).get("__file__") == path)
    return next(names, os.path.basename(path))


def at_work() -> tuple[str, ...]:
    """Names each that has started using the driver. It may or may not have launched anything."""
    return tuple(dict.fromkeys(map(_name, core.unseen_libraries())))

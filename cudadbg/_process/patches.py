"""Wrapping another module's function, in a way that can be undone."""

import functools
from collections.abc import Callable
from typing import Any


class Patch:
    """Replaces owner.name by a call of wrapper(original, ...)."""

    def __init__(self, name: str, wrapper: Callable[..., Any]) -> None:
        self._name = name
        self._wrapper = wrapper
        self._owner: object = None
        self._installed: functools.partial[Any] | None = None

    def apply(self, owner: object) -> None:
        original = getattr(owner, self._name, None)
        if self._installed is None and original is not None:
            self._owner = owner
            self._installed = functools.partial(self._wrapper, original)
            setattr(owner, self._name, self._installed)

    def undo(self) -> None:
        """If someone has since wrapped ours, it stays in their chain, and is not applied twice."""
        if self._installed is not None and getattr(self._owner, self._name) is self._installed:
            setattr(self._owner, self._name, self._installed.args[0])
            self._installed = None

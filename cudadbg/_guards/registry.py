"""The whole table's overrides, and keeping them right as other libraries' come and go."""

import functools
from collections.abc import Callable
from typing import Any

from .._process import notices, patches
from . import overrides
from .overrides import Override, state
from .settings import settings
from .table import GUARDS, VERSION

_ALL: dict[str, list[Override]] = {}  # by overload


@functools.cache
def _every_override() -> list[Override]:
    missing = []
    for guard in GUARDS:
        keys = ("CUDA", "AutogradCUDA") if guard.above_autograd else (guard.key,)
        for overload in guard.overloads.split() if guard.since <= VERSION else ():
            try:
                made = [Override(guard, overload, key) for key in keys]
                for override in made:
                    override.find_top()
            except (AttributeError, RuntimeError, ValueError):
                missing.append(overload)
            else:
                _ALL.setdefault(overload, []).extend(made)
    if missing:
        notices.say_once(
            f"these ops have changed in this version of PyTorch, and go unguarded: "
            f"{', '.join(missing)}."
        )
    return [override for same_op in _ALL.values() for override in same_op]


def install() -> None:
    with state.lock:
        if absent := [each for each in _every_override() if not each.is_registered]:
            overrides.register(absent)
            patches.ATEN_KERNELS.install(lambda: None, lambda: True)
            patches.FIND_KERNEL.wrap(_find_for_another)
            patches.REGISTER_KERNEL.wrap(_register_for_another)


def remove() -> None:
    """Removes every override that no other depends on, unless the guards are on again."""
    with state.lock:
        if settings.on:
            return
        for override in _every_override():
            if not override.holders:
                override.remove()
        if not any(override.is_registered for override in _every_override()):
            patches.undo("guarding")


def _named(op: object = None, *_: object) -> list[Override]:
    return _ALL.get(op.removeprefix("aten::"), []) if isinstance(op, str) else []


def _find_for_another(find: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """Notes who looks our kernel up to fall back on it, so that it stays for as long as they do."""
    with state.lock:
        found = find(*args, **kwargs)
        for override in _named(*args):
            if override.is_behind(found):
                if not override.holders:
                    override.renew()  # the last chance, if what was beneath has been removed
                    found = find(*args, **kwargs)
                override.holders.add(found)
                break
        return found


def _register_for_another(
    register: Callable[..., object], library: object, /, *args: object, **kwargs: object
) -> Any:
    """Lets another's new kernel run, and says so if that leaves an op unguarded."""
    result = register(library, *args, **kwargs)
    with state.lock:
        for override in _named(*args):
            if override.holders or not override.is_registered:
                continue
            if override.is_behind(override.find_top()):
                override.renew()  # ours would hide one for an alias key, such as Autograd
            elif settings.on:
                notices.say_once(
                    f"the program has replaced PyTorch's kernel for {override.overload}, so that "
                    "op is not guarded while the replacement lasts."
                )
    return result

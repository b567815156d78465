"""Putting one guard in front of PyTorch's kernel, and taking it away again."""

import collections
import itertools
import time
import warnings
import weakref
from typing import Any

import torch

from .._native import core
from .._process import lifecycle
from .._torch import internals
from .._torch.internals import private
from . import demands
from .schemas import Schema
from .table import Guard

# A thread may have picked a kernel just before its removal, and still be waiting for the GIL. So a
# removed kernel is freed only once it is old, by both the clock and the count.
_SECONDS_KEPT = 2.0
_FEWEST_KEPT = 1000
_removed: collections.deque[tuple[float, object]] = collections.deque()
_numbers = itertools.count()
state = lifecycle.State()  # its lock is held for any change to the overrides


class Override:
    """The kernel for one overload and one dispatch key."""

    def __init__(self, guard: Guard, overload: str, key: str) -> None:
        self.overload = overload
        self.schema = schema = Schema(overload)
        self._name, self._key = f"aten::{overload}", key
        self._number = next(_numbers)
        self._library: Any = None
        self._registered: object = None
        # Other overrides that fall back on this one. Removing it would break them.
        self.holders: weakref.WeakSet[object] = weakref.WeakSet()

        rows = tuple(row.encode(schema) for row in guard.ranges)
        derive = guard.derived and demands.bind(guard.derived, schema)
        if derive:
            internals.never_trace(derive)
        self.kernel = core.GuardKernel(
            self,
            guard.op,
            torch.DispatchKeySet(getattr(torch.DispatchKey, key)),
            schema.names,
            tuple(schema.defaults),
            rows,
            derive,
            sum(1 << place for place in schema.tensors),
            sum(1 << place for place in schema.written),
            key == "AutogradCUDA",
            guard.above_autograd,
            guard.on_host,
        )

    @property
    def is_registered(self) -> bool:
        return self._library is not None

    def find_top(self) -> Any:
        """Gives the kernel that the dispatcher would call now."""
        return private.find_kernel(self._name, getattr(torch.DispatchKey, self._key))

    def is_behind(self, found: object) -> bool:
        """Whether a kernel that was looked up is this one. Each has a label of its own."""
        return self.is_registered and repr(found) == repr(self._registered)

    def register(self) -> None:
        beneath = self.find_top()
        self.kernel.stand_on(beneath.call_boxed)
        # PyTorch's own GPU kernels ignore the dispatch keys, and passing them costs a microsecond.
        with_keys = self._key == "AutogradCUDA" or not internals.is_pytorchs_kernel(beneath)
        self._library = internals.register_kernel(
            self._name, self._key, self.kernel, (__file__, self._number), with_keys=with_keys
        )
        self._registered = self.find_top()

    def remove(self) -> None:
        library, self._library = self._library, None
        if library is not None:
            now = time.monotonic()
            _removed.append((now, self._registered))
            library.reset()
            self.holders.clear()
            while len(_removed) > _FEWEST_KEPT and now - _removed[0][0] > _SECONDS_KEPT:
                _removed.popleft()

    def renew(self) -> None:
        """Finds the kernel beneath again, which can be seen only while this one is away."""
        if self.is_registered:
            self.remove()
            register([self])
        else:
            self.kernel.stand_on(self.find_top().call_boxed)

    def recover(self, error: RuntimeError) -> bool:
        """Returns whether the op failed only because the override beneath had been removed."""
        if is_stale := "SafeKernelFunction has been invalidated" in str(error):
            with state.lock:
                self.renew()
        return is_stale

    def rewrap(self, given: list[Any]) -> None:
        """Turns the numbers that stand for tensors into tensors. `given` starts with the keys."""
        for place, value in enumerate(given[1:]):
            if place in self.schema.tensors and isinstance(value, int | float | complex):
                given[1 + place] = torch.tensor(value, dtype=given[1].dtype, device="cpu")


def register(overrides: list[Override]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for override in overrides:
            override.register()

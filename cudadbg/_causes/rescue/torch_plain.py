"""Making a value of only what torch.load(weights_only=True) accepts."""

import collections
import os
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from ..._torch import internals
from ..._torch.internals import private

_KEPT = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size)
_DEEPEST = 32
_MOST_NAMED = 3
SHARDED = "it is sharded over several ranks, and gathering it would need all of them"


class Unsavable(Exception):
    """Its text follows "because"."""


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is DTensor's, FSDP's or DeepSpeed's part of a tensor."""
    kinds = {kind.__name__ for kind in type(tensor).__mro__}
    marks = {"ds_id", *internals.FSDP_MARKS} & vars(tensor).keys()
    return bool(marks or kinds & {"DTensor", "ShardedTensor", "FlatParameter"})


class Plain:
    def __init__(self, value: object) -> None:
        self.size = 0
        self._storages: set[tuple[object, int]] = set()
        self._left_out: list[str] = []
        self.value = self._of(value, "", 0)

    def what_was_left_out(self, title: str) -> str | None:
        if not self._left_out:
            return None
        more = len(self._left_out) - _MOST_NAMED
        names = ", ".join(self._left_out[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
        return f"In {title}, None stands for what could not be saved: {names}."

    def _of(self, value: Any, path: str, depth: int) -> object:
        if type(value) in _KEPT:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, numpy.generic):
            return self._of(value.item(), path, depth + 1)
        if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
            return self._tensor(torch.from_numpy(value.copy()), path)
        if isinstance(value, str | os.PathLike):
            return "".join(os.fsdecode(value))  # of no subclass
        if isinstance(value, Mapping) and depth < _DEEPEST:
            return self._mapping(value, path, depth)
        if isinstance(value, list | tuple | set) and depth < _DEEPEST:
            parts = [self._of(x, f"{path}[{n}]", depth + 1) for n, x in enumerate(value)]
            return tuple(parts) if isinstance(value, tuple) else parts
        self._left_out.append(path or "all of it")
        return None

    def _mapping(self, value: Mapping[Any, Any], path: str, depth: int) -> dict[Any, Any]:
        is_known = type(value) in (collections.OrderedDict, collections.Counter)
        copy: dict[Any, Any] = type(value)() if is_known else {}  # type: ignore[assignment]
        for key, part in value.items():
            name = key if type(key) in _KEPT else str(key)
            copy[name] = self._of(part, f"{path}[{name!r}]", depth + 1)
        if is_known:  # a state_dict has its modules' versions in an attribute
            vars(copy).update(self._of(dict(vars(value)), path, depth + 1))  # type: ignore[call-overload]
        return copy

    def _tensor(self, tensor: torch.Tensor, path: str) -> torch.Tensor | None:
        if is_sharded(tensor):
            raise Unsavable(SHARDED)
        is_wrapper = private.dispatch_keys(tensor).has(torch.DispatchKey.Python)
        if is_wrapper or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            self._left_out.append(path or "all of it")
            return None
        with private.no_subclass_function():
            plain = tensor.detach()
        if plain.layout == torch.strided and not plain.is_nested:
            storage = plain.untyped_storage()
            if plain.numel() and not storage.nbytes():
                raise Unsavable("its memory has been freed")
            if (key := (plain.device, storage.data_ptr())) not in self._storages:
                self._storages.add(key)
                self.size += storage.nbytes()
        return plain

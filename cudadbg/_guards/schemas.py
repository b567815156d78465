"""An overload's arguments. The core holds a call's values in this order, followed by constants."""

from collections.abc import Sequence
from typing import Any

import torch

from .._torch import internals


class Schema:
    def __init__(self, overload: str) -> None:
        name, _, variant = overload.partition(".")
        op = getattr(getattr(torch.ops.aten, name), variant or "default")
        arguments = internals.schema_of(op).arguments
        self.names = tuple(argument.name for argument in arguments)
        self.defaults: list[object] = [argument.default_value for argument in arguments]
        self.tensors = [at for at, each in enumerate(arguments) if str(each.type) == "Tensor"]
        self.written = [
            at for at, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write
        ]
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags
        self._positional = sum(not argument.kwarg_only for argument in arguments)

    def place(self, value: object) -> int:
        """Gives the place of the argument with this name, or adds a constant and gives its own."""
        if isinstance(value, str):
            return self.names.index(value)
        self.defaults.append(value)
        return len(self.defaults) - 1

    def split(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        """Divides a call's values into positional and keyword arguments."""
        count = self._positional
        return values[:count], dict(zip(self.names[count:], values[count:], strict=True))

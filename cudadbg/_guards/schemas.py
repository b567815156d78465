"""Reading and replacing an op's arguments by name, as a Python kernel receives them.

`args` starts with the dispatch key set, and the dispatcher leaves out trailing defaults.
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import internals
from .demands import Rule

Args = Sequence[Any]
Kwargs = dict[str, Any]


class Signature:
    def __init__(self, overload: str) -> None:
        name, _, variant = overload.partition(".")
        op = getattr(getattr(torch.ops.aten, name), variant or "default")
        self._arguments = {
            argument.name: argument for argument in internals.schema_of(op).arguments
        }
        self._positions = {name: position for position, name in enumerate(self._arguments, 1)}
        self.written = [
            name
            for name, argument in self._arguments.items()
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags

    def reader(self, rule: Rule) -> Callable[[tuple[Any, ...], Kwargs], Iterable[Any]]:
        """Returns what picks out the arguments that `rule` takes."""
        parameters = inspect.signature(rule).parameters
        defaults = {"": None} | {name: each.default_value for name, each in self._arguments.items()}
        for name, parameter in parameters.items():
            if name not in defaults:
                if parameter.default is parameter.empty:
                    raise KeyError(name)
                defaults[name] = parameter.default
        names, values = list(defaults), tuple(defaults.values())
        positions = [names.index(name) for name in parameters]
        # With one position, itemgetter would not return a tuple.
        first = slice(positions[0], positions[0] + 1)
        pick = operator.itemgetter(*positions) if positions[1:] else operator.itemgetter(first)

        def read(args: tuple[Any, ...], kwargs: Kwargs) -> Any:
            picked = pick(args + values[len(args) :])
            return map(kwargs.get, parameters, picked) if kwargs else picked

        return read

    def get(self, args: Args, kwargs: Kwargs, name: str) -> Any:
        return kwargs[name] if name in kwargs else args[self._positions[name]]

    def put(
        self, args: list[Any], kwargs: Kwargs, argument: str | tuple[str, int], value: Tensor
    ) -> None:
        if isinstance(argument, tuple):
            position = self._positions[argument[0]]
            args[position] = list(args[position])
            args[position][argument[1]] = value
        elif argument in kwargs:
            kwargs[argument] = value
        else:
            args[self._positions[argument]] = value

    def with_numbers_as_tensors(self, args: Args) -> list[Any] | None:
        """Turns numbers that stand for tensors into tensors, or gives None if there are none.

        C++ can pass such a number to a Python kernel, and refuses it on the way back.
        """
        result = list(args)
        for position, argument in zip(range(1, len(args)), self._arguments.values(), strict=False):
            if isinstance(args[position], int | float | complex) and str(argument.type) == "Tensor":
                result[position] = torch.tensor(args[position], dtype=args[1].dtype, device="cpu")
        return result if any(map(operator.is_not, result, args)) else None

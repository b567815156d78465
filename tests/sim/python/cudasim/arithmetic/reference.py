"""What an op computes, on CPU tensors."""

import types

import torch

from . import attention, recurrent  # noqa: F401 (they register adapters)
from .adapters import ADAPTERS
from .aliases import each_tensor
from .rules import RULES


def _widen(tensor):
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.float() if narrow else tensor


def _without_zeros(value):
    return value + (value == 0)


class Reference:
    def __init__(self, op):
        schema = op._schema
        base = schema.name.partition("::")[2]
        self.rule = RULES.get(base.removesuffix("_") if base not in RULES else base)
        self._op = op
        self._adapter = ADAPTERS.get(base)
        self._defaults = {
            argument.name: argument.default_value
            for argument in schema.arguments
            if argument.has_default_value() and (self.rule or self._adapter)
        }
        written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        self.written = [argument.name for argument in written]
        self._outs = [argument.name for argument in written if argument.is_out]

    def check(self, arguments):
        """Returns arguments that are safe on the CPU, and the assert that CUDA's kernel hits."""
        if self.rule is None:
            return self._defaults | arguments, None
        named = types.SimpleNamespace(**self._defaults | arguments)
        failure = self.rule(named)
        return vars(named), failure

    def compute(self, arguments):
        """Returns the op's results, and the new values of what it writes. It changes neither."""
        try:
            return self._run(arguments)
        except RuntimeError as error:
            if "ZeroDivisionError" in str(error):  # CUDA gives some number
                return self._run(arguments | {"other": _without_zeros(arguments["other"])})
        # CUDA takes more low-precision types, and more mixtures of them, than the CPU does.
        return self._run({name: each_tensor(_widen, value) for name, value in arguments.items()})

    def _run(self, arguments):
        written = {
            name: each_tensor(
                (lambda out: out.new_empty(0)) if name in self._outs else torch.clone,
                arguments[name],
            )
            for name in self.written
            if name in arguments
        }
        arguments = arguments | written
        if self._adapter is None:
            return self._op(**arguments), written
        return self._adapter(self._op, types.SimpleNamespace(**arguments)), written

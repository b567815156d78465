"""One op's override. A call has three parts:

1. The CPU computes the results, aside. So an assert is known before its kernel is launched.
2. The real CUDA op runs: it raises its host errors, allocates, and queues its launches.
3. The results are stored over the real op's outputs.

Ops that the real one calls go through the same three parts, so it reads true values where it
looks at them, and the real binary decides which kernel, and so which rule, meets the data.
"""

import functools
import re
import threading

import torch

from .. import native
from . import steps
from .aliases import PlainDispatch, alias, each_tensor, on_host, store, to_device
from .reference import Reference
from .rules import Failure

# The real op needs a vendor library that is not simulated, or reads back what a bare kernel
# found. It is replaced by one launch under the op's name.
_REPLACED = re.compile(
    r"aten::(_?linalg_(?!vector_norm|cross)|_?cholesky|geqrf|ormqr|triangular_solve|_fft_"
    r"|_?unique|mode$|isin.Scalar_Tensor)|torchvision::nms"
)
_WAITS = re.compile("unique|nms")
# They never read what they write and cannot assert, so the CPU writes device memory directly.
_DIRECT = re.compile(r"aten::(copy_|fill_|zero_)(\.|$)")
# These wrap their scalar in a CUDA tensor of a kind that cannot be passed to a Python kernel. The
# real op that runs is the one they would call, with the scalar left on the host.
TENSOR_FORMS = {
    "aten::pow.Scalar": "aten::pow.Tensor_Tensor",
    "aten::pow.Scalar_out": "aten::pow.Tensor_Tensor_out",
}


class _Enclosing(threading.local):
    call = None


_enclosing = _Enclosing()


def _first_cuda_tensor(values):
    for value in values:
        if isinstance(value, (list, tuple)):
            value = _first_cuda_tensor(value)
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value
    return None


def _as_tensor(number, partner):
    """PyTorch unwraps a scalar for Python and cannot wrap it again. This promotes the same way."""
    tensor = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
    return tensor.to(torch.result_type(partner, number))


def _only_on_device(tensor):
    return alias(tensor) if tensor.is_cuda else None


def _nothing():
    pass


def _unchanged(result):
    return result


class _Schema:
    """What is worked out about an op at its first call."""

    def __init__(self, name, is_sparse):
        namespace, _, rest = name.partition("::")
        base, _, overload = rest.partition(".")
        self.op = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
        schema = self.op._schema
        self.base = base
        self.names = [argument.name for argument in schema.arguments]
        self.tensor_names = [a.name for a in schema.arguments if str(a.type) == "Tensor"]
        self.takes_numbers = torch._C._should_allow_numbers_as_tensors(base)
        if name in TENSOR_FORMS:
            self.tensor_names, self.takes_numbers = self.names, True
        self.returns_fresh = [result.alias_info is None for result in schema.returns]
        self.is_random = torch.Tag.nondeterministic_seeded in self.op.tags
        self.is_replaced = is_sparse or bool(_REPLACED.match(name))
        self.is_direct = bool(_DIRECT.match(name))
        self.reference = Reference(self.op)


class Wrapper:
    def __init__(self, name, real, is_sparse):
        self._name = name
        self._real = real
        self._is_sparse = is_sparse

    @staticmethod
    def entry_points():
        """The functions that are entered from C."""
        calls = (_Call.finish, _Call.abandon, _Call.finish_direct, _Call.finish_replaced)
        return (Wrapper.begin, _nothing, _unchanged, steps.replay, *calls)

    @functools.cached_property
    def _schema(self):
        return _Schema(self._name, self._is_sparse)

    def begin(self, args, kwargs):
        """Part 1. See frameless.c for what it returns."""
        schema, kwargs = self._schema, kwargs or {}
        keyset = args[0]
        arguments = dict(zip(schema.names, args[1:], strict=False)) | kwargs
        if schema.base == "copy_" and not (args[1].is_cuda and getattr(args[2], "is_cuda", False)):
            return self._real.call_boxed, args, kwargs, _unchanged, _nothing  # a true memcpy
        with PlainDispatch():
            partner = _first_cuda_tensor(arguments.values())
            for_real = arguments | {
                name: _as_tensor(arguments[name], partner)
                for name in schema.tensor_names
                if isinstance(arguments.get(name), (int, float, complex))
            }
            device = torch.device("cuda", torch.cuda.current_device())
            device = device if partner is None else partner.device
            call = _Call(schema, arguments if schema.takes_numbers else for_real, device)
            if schema.is_direct:
                call.start_direct()
                ends = call.finish_direct, _nothing
            elif schema.is_replaced:
                return call.start_replaced()
            else:
                call.start()
                ends = call.finish, call.abandon
        values = list(for_real.values())
        real_args = (keyset, *values[: len(args) - 1])
        return self._real.call_boxed, real_args, {name: for_real[name] for name in kwargs}, *ends


class _Call:
    def __init__(self, schema, arguments, device):
        self._schema = schema
        self._arguments = arguments  # CUDA tensors: not kept by a captured step
        self._device = device
        self._outer = outer = _enclosing.call
        # An inner op may be given what a bare kernel never wrote, so it may assert only where
        # the outer op is known to check its values that way.
        self.may_assert = schema.reference.rule is not None and (not outer or outer.may_assert)
        self.sums = _Sums(schema, self.may_assert, outer and outer.sums)

    def _aliases(self):
        return {name: on_host(value) for name, value in self._arguments.items()}

    def start(self):
        compute = functools.partial(self.sums.compute, self._aliases())
        steps.perform(compute, self._device, self._arguments, self.sums.meet_freed_memory)
        _enclosing.call = self

    def abandon(self):
        _enclosing.call = self._outer
        self.sums.disarm()

    def finish(self, result):
        _enclosing.call = self._outer
        schema = self._schema
        if isinstance(result, bool) and self.sums.values:
            return self.sums.values[0]  # the real op read what a bare kernel never wrote
        with PlainDispatch():
            results = [result] if len(schema.returns_fresh) == 1 else result or ()
            returned = [
                each_tensor(_only_on_device, value) if is_fresh else None
                for value, is_fresh in zip(results, schema.returns_fresh, strict=True)
            ]
            written = {
                name: each_tensor(_only_on_device, self._arguments.get(name))
                for name in schema.reference.written
            }
            keep = functools.partial(self.sums.store, returned, written)
            steps.perform(keep, self._device, self._arguments, self.sums.disarm)
        return result

    def start_direct(self):
        steps.perform(_nothing, self._device, self._arguments, self.sums.meet_freed_memory)

    def finish_direct(self, result):
        with PlainDispatch():
            step = functools.partial(self._schema.op, **self._aliases())
            steps.perform(step, self._device, self._arguments, self.sums.disarm)
        return result

    def start_replaced(self):
        if native.settle() and torch.cuda.is_current_stream_capturing():
            raise NotImplementedError(f"cudasim cannot capture {self._schema.op}")
        self.sums.compute(self._aliases())
        if self.sums.error is not None:
            self.sums.disarm()
            raise self.sums.error
        name = self._schema.base
        stream = steps.current_stream(self._device)
        launch = (self._device.index, stream, name.encode(), bool(_WAITS.search(name)))
        return native.launch, launch, {}, self.finish_replaced, self.abandon

    def finish_replaced(self, code):
        self.sums.disarm()
        if code != 0:
            torch.cuda.current_stream(self._device).synchronize()  # raises PyTorch's own error
        results, written = self.sums.values
        with PlainDispatch():
            moved = {}
            for name, value in written.items():
                target = moved[id(value)] = self._arguments[name]
                if target.is_sparse:
                    target.copy_(to_device(value, self._device))
                else:
                    store(alias(target.resize_(value.shape)), value)

            def move(value):
                return moved[id(value)] if id(value) in moved else to_device(value, self._device)

            return tuple(map(move, results)) if isinstance(results, tuple) else move(results)


class _Sums:
    """The CPU's side of a call. A graph keeps it, and runs compute() and store() at each replay."""

    def __init__(self, schema, may_assert, outer):
        self._schema = schema
        self._may_assert = may_assert
        self._outer = outer
        self.failure = self.error = self.values = None

    def compute(self, aliases):
        self.failure = self.error = self.values = None
        reference = self._schema.reference
        if self._outer and self._schema.is_random:
            return  # the outer op has drawn its numbers
        try:
            aliases, failure = reference.check(aliases)
            if failure and self._may_assert:
                self.failure = failure
                native.expect_assert(failure.kernel.encode(), failure.code)
            self.values = reference.compute(aliases)
        except Exception as error:  # the real op is likely to raise its own
            self.error = error.with_traceback(None)
        if self._schema.base == "nonzero" and self.values:
            native.expect_readback(len(self.values[0]))

    def meet_freed_memory(self):
        self.failure, self.error, self.values = Failure("", 700), None, None
        native.expect_assert(b"", self.failure.code)

    def disarm(self):
        if self.failure:
            earlier = self._outer and self._outer.failure
            native.expect_assert(
                *((earlier.kernel.encode(), earlier.code) if earlier else (b"", 0))
            )
        if self._schema.base == "nonzero":
            native.expect_readback(-1)

    def store(self, returned, written):
        self.disarm()
        values, self.values = self.values, None
        if values is not None:
            results, new_values = values
            store(returned, [results] if len(returned) == 1 else results)
            for name, value in new_values.items():
                store(written[name], value)
        elif self.error is not None and not self._outer and not self.failure:
            sizes = []
            each_tensor(lambda output: sizes.append(output.numel()), [returned, *written.values()])
            if any(sizes):
                message = f"cudasim cannot compute {self._schema.op} for these arguments"
                raise NotImplementedError(message) from self.error

"""The kernels that stand in front of PyTorch's own, and check an op's operands first."""

import threading
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._arrays import torch_tensors  # noqa: F401  # lets the core read tensors without a detour through Python
from .._catalog import error_codes
from .._checks.run import OwnFailure, submit
from .._errors.raising import Problem
from .._errors.types import CheckError, DeviceFault, GpuUnavailable
from .._native import core
from .._process import notices
from .._torch import internals
from .._torch.internals import private
from .demands import Demand, Demands
from .message import word
from .schemas import Args, Kwargs, Signature
from .settings import settings
from .table import GUARDS, Guard

_is_capturing = private.is_capturing
_graph_task = private.backward_task
_DisableTorchFunction = private.no_torch_function


def _bits(*keys: str) -> int:
    keyset = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    for key in keys:
        keyset = keyset.add(getattr(torch.DispatchKey, key))
    return int(keyset.raw_repr())


# Above autograd, any other key means a dispatch mode, a transform, or a fake or wrapper tensor.
# Real values, if there are any, are then checked when they reach the CUDA key. An optional tensor
# that was left out brings AutogradOther.
_NOT_PLAIN = ~_bits("CPU", "AutogradCUDA", "AutogradOther", "ADInplaceOrView", "BackendSelect")
# What a rule raises on operands of the wrong rank or type. The op has its own error for those.
_MALFORMED = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class _Thread(threading.local):
    inside = False  # a guarded op, whose inner ops need no second check
    saved_above = False  # autograd has met the operands in a form that could not be replaced


_thread = _Thread()
_libraries: list[Any] = []  # dropping one would remove its overrides


class _Override:
    def __init__(self, guard: Guard, overload: str, key: str) -> None:
        self._guard = guard
        self._signature = Signature(overload)
        self._read = self._signature.reader(guard.rule)
        self._writes = bool(self._signature.written)
        self._is_above_autograd = key == "AutogradCUDA"
        self._original = torch.library.get_kernel(f"aten::{overload}", key).call_boxed

    def kernel(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if _thread.inside or not settings.on:
                return self._original(*args, **kwargs)
            if self._is_above_autograd and args[0].raw_repr() & _NOT_PLAIN:
                return self._run_unread(args, kwargs)
            try:
                _thread.inside = True
                with _DisableTorchFunction():
                    checked = self._check(args, kwargs)
                return self._original(*checked, **kwargs)
            finally:
                _thread.inside = False
        except RuntimeError:
            if (rewrapped := self._signature.with_numbers_as_tensors(args)) is None:
                raise
        return self.kernel(*rewrapped, **kwargs)

    def _run_unread(self, args: Args, kwargs: Kwargs) -> Any:
        was_saved = _thread.saved_above
        try:
            _thread.saved_above = True
            return self._original(*args, **kwargs)
        finally:
            _thread.saved_above = was_saved

    def _check(self, given: tuple[Any, ...], kwargs: Kwargs) -> Args:
        """Raises CheckError, or returns the arguments to run the op on. It may change `kwargs`."""
        __tracebackhide__ = True
        guard = self._guard
        args: Args = given
        try:
            demands = guard.rule(*self._read(given, kwargs))
        except _MALFORMED:
            demands = ()
        if not demands:
            _thread.inside = False  # the ops that this one calls have rules of their own
            return args
        is_capturing = _is_capturing()
        for demand in demands:
            is_cuda = demand.values.is_cuda
            if not (is_cuda or guard.on_host):
                continue
            protects = (settings.defer or is_capturing) and is_cuda and self._may_substitute(demand)
            if not protects:
                waits = not (is_cuda and is_capturing)
                problem = submit(demand.values, _spec(guard.op, demand, waits))
            else:
                problem, safe = _submit_and_copy(guard.op, demand)
                if problem is None:
                    args = list(args)
                    self._signature.put(args, kwargs, demand.argument, safe)
            if problem is not None:
                self._raise(problem, demands, args, kwargs)
        return args

    def _may_substitute(self, demand: Demand) -> bool:
        if demand.substitute is None or demand.high == -1:  # nothing is valid in a size of 0
            return False
        if self._guard.above_autograd and not torch.is_inference_mode_enabled():
            # Only if autograd is about to save the substitute. Forward-mode AD is off just inside
            # an autograd.Function, such as a compiled one, which saves what it likes.
            is_next = self._is_above_autograd and not _thread.saved_above
            if not (is_next and private.has_forward_ad()):
                return False
        # Backward writes only into gradients that it has just made.
        return not self._writes or demand.composite is not None or _graph_task() != -1

    def _raise(self, problem: Problem, demands: Demands, args: Args, kwargs: Kwargs) -> None:
        """Raises it, unless the values were unreadable. PyTorch itself tells of a dead context."""
        __tracebackhide__ = True
        # Before the error is made, which takes deferred failures that must then be raised.
        if isinstance(problem, OwnFailure) and not settings.defer:
            self._rehearse(demands, list(args), dict(kwargs))
        error = problem.take()
        try:
            # A fault is raised for the failed check that it carries, which might never be seen.
            if isinstance(error, CheckError) or (isinstance(error, DeviceFault) and error.check):
                raise error
            # A lack of memory passes. With any other trouble, raising would stop every op.
            if isinstance(error, GpuUnavailable) and error.code == error_codes.OUT_OF_MEMORY:
                raise error
            # A plain RuntimeError is a limit of ours, not an operand that has no values.
            if isinstance(error, GpuUnavailable) or type(error) is RuntimeError:
                notices.say_once(f"a guard could not run, so its op went unchecked. {error}")
        finally:
            del error  # or the traceback and this frame would keep each other alive

    def _rehearse(self, demands: Demands, args: list[Any], kwargs: Kwargs) -> None:
        """Runs the op aside on valid values. If the call is wrong in shape or type as well, the
        bound may mean nothing, and PyTorch's own error is the one to raise."""
        signature = self._signature
        if signature.is_random or any(d.substitute is None or d.high == -1 for d in demands):
            return
        try:
            for name in signature.written:
                signature.put(args, kwargs, name, signature.get(args, kwargs, name).clone())
            for demand in demands:
                make = demand.substitute
                valid = make() if callable(make) else torch.zeros_like(demand.values)
                signature.put(args, kwargs, demand.argument, valid)
            self._original(*(signature.with_numbers_as_tensors(args) or args), **kwargs)
        except torch.OutOfMemoryError:
            pass


def _spec(op: str, d: Demand, waits: bool, expanded: torch.Size | None = None) -> core.CheckSpec:
    wording = partial(word, d.argument, d.reason, d.facts, d.owner, d.shape, expanded, waits)
    return core.CheckSpec(d.kinds, d.low, d.high, d.exempt, d.composite or op, wording)


def _submit_and_copy(op: str, demand: Demand) -> tuple[Problem | None, Tensor]:
    """Defers the check, and makes an operand that is safe whatever it finds."""
    values, substitute = demand.values, demand.substitute
    if callable(substitute):
        return submit(values, _spec(op, demand, False), True, None, 0), substitute()
    if values.is_contiguous():
        copy = torch.empty_like(values)
        return submit(values, _spec(op, demand, False), True, copy, substitute), copy
    # An operand's strides decide those of the result, and which kernel runs, so the copy keeps
    # their order. What was expanded is expanded again, not written out.
    shape, strides = values.shape, values.stride()
    sizes = [size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True)]
    compact = values.as_strided(sizes, strides)
    copy = compact.new_empty(sizes)
    problem = submit(compact, _spec(op, demand, False, shape), True, copy, substitute)
    if not compact.is_contiguous():
        copy = torch.empty_like(compact).copy_(copy)
    return problem, copy.expand(shape)


def _register(library: object, guard: Guard, overload: str) -> None:
    keys = ("CUDA", "AutogradCUDA") if guard.above_autograd else (guard.key,)
    for key, override in [(key, _Override(guard, overload, key)) for key in keys]:
        internals.override_kernel(library, f"aten::{overload}", key, override.kernel)


def install() -> None:
    internals.never_trace(_Override.kernel)
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    _libraries.append(library)
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    missing = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for guard in GUARDS:
            for overload in guard.overloads.split() if version >= guard.since else ():
                try:
                    _register(library, guard, overload)
                except (AttributeError, KeyError, RuntimeError):
                    missing.append(overload)
    if missing:
        notices.say_once(
            f"these ops have changed in PyTorch {torch.__version__}, and go unguarded: "
            f"{', '.join(missing)}."
        )

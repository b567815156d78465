"""Hands the core's guards what csrc/guards/links.h lists."""

import functools
import operator
import types
from collections.abc import Callable

import torch

from .._arrays import adapt, torch_tensors  # noqa: F401  # the second lets the core read tensors
from .._checks import compiled_calls, deferred, training
from .._native import core
from .._torch import internals
from .._torch.internals import private
from . import long_waits, message, outcomes
from .overrides import Override

# An optional tensor that was left out brings AutogradOther.
_PLAIN_KEYS = ("CUDA", "CPU", "AutogradCUDA", "AutogradOther", "ADInplaceOrView", "BackendSelect")


def link(when_idle: Callable[[], None]) -> None:
    tensor, no_function = private.tensor_base, private.no_torch_function
    keys = (torch.DispatchKeySet(getattr(torch.DispatchKey, key)) for key in _PLAIN_KEYS)
    methods = (
        "size stride get_device sparse_dim any is_inference new_empty as_strided expand detach"
    )
    in_python: dict[str, Callable[..., object]] = {
        "adapt": adapt.adapt,
        "conclude": outcomes.conclude,
        "triage": outcomes.triage,
        "while_waiting": long_waits.while_waiting,
        "when_idle": when_idle,
        "keep_from_backward": compiled_calls.keep_from_backward,
    }
    for function in (*in_python.values(), Override.recover, Override.rewrap):
        internals.never_trace(function)  # the op may be running inside a compiled function
    links = types.SimpleNamespace(
        **{name: getattr(tensor, name) for name in methods.split()},
        **in_python,
        tensor_type=tensor,
        requires_grad=tensor.requires_grad.__get__,
        view_base=private.view_base.__get__,
        use_count=private.tensor_use_count,
        storage=tensor.untyped_storage,
        storage_address=internals.storage_address,
        storage_use_count=private.storage_use_count,
        empty_like=torch.empty_like,
        copy=tensor.copy_,
        set_data=tensor.data.__set__,
        key_bits=torch.DispatchKeySet.raw_repr,
        plain_key_bits=functools.reduce(operator.or_, keys).raw_repr(),
        current_stream=private.current_stream,
        is_grad_enabled=torch.is_grad_enabled,
        is_inference_mode=torch.is_inference_mode_enabled,
        has_forward_ad=private.has_forward_ad,
        backward_task=private.backward_task,
        no_torch_function=no_function,
        disable_torch_function=vars(no_function)["__enter__"],
        restore_torch_function=vars(no_function)["__exit__"],
        functional_globals=vars(torch.nn.functional),
        optimizers=training.optimizers,
        thread_trains=functools.partial(getattr, training.this_thread, "trains"),
        deferral=deferred.state,
        failed=core.failed,
        word=message.word,
    )
    core.link_guards(links)

"""Layer 3: gives PyTorch's CUDA ops their results, by running CPU kernels over the same memory."""

import functools
import re
import warnings

import cudasim_frameless
import torch

from .wrapper import TENSOR_FORMS, Wrapper

try:
    from torch.library import get_kernel
except ImportError:  # PyTorch 2.8
    from cudasim_get_kernel import get_kernel

# These move no values, or are made only of ops that are wrapped themselves.
_LEFT_ALONE = re.compile(
    r"aten::(empty|resize|_resize|set_|as_strided|view|_reshape_alias|unfold$|record_stream|is_"
    r"|_local_scalar_dense|_efficientzerotensor|_use_cudnn|_fused_sdp_choice|_nested_|_to_sparse"
    r"|_cudnn_init_dropout_state|_cudnn_rnn_flatten_weight|_pin_memory|_copy_from)"
)
# No CUDA entry of their own, yet they launch.
_COMPOSITES = ["aten::copy_"]
_SPARSE = ["index_select", "_coalesce", "_to_dense", "add.out", "add_.Tensor", "add.Tensor"]

_libraries = []  # dropping one would remove its overrides


def _hide_from_dynamo(function):
    """What torch.compiler.disable does, without the seconds that importing Dynamo takes."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _wrap(library, name, key):
    real = get_kernel(TENSOR_FORMS.get(name, name), key)
    wrapper = Wrapper(name, real, is_sparse=key == "SparseCUDA")
    kernel = functools.partial(cudasim_frameless.call, wrapper.begin)
    # Library.impl() would do, but it is slow and would show this override to later ones.
    library.m.impl(name, key, kernel, True)


def uninstall():
    """For a test that the Python code here would spoil. Ops then compute nothing."""
    while _libraries:
        _libraries.pop()._destroy()


def install(namespace):
    for entry_point in Wrapper.entry_points():
        _hide_from_dynamo(entry_point)
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA") + _COMPOSITES:
            if name.startswith(f"{namespace}::") and not _LEFT_ALONE.match(name):
                _wrap(library, name, "CUDA")
        if namespace == "aten":
            for name in _SPARSE:
                _wrap(library, f"aten::{name}", "SparseCUDA")

"""Marks for the tests of what an older PyTorch cannot do."""

import importlib.metadata
import importlib.util

import pytest

from . import SIMULATED


def torch_is_before(version):
    try:
        major, minor, *_ = importlib.metadata.version("torch").split(".")
    except importlib.metadata.PackageNotFoundError:
        return False
    return (int(major), int(minor)) < version


def needs_torch(major, minor, feature):
    reason = f"{feature} needs PyTorch {major}.{minor}"
    return pytest.mark.skipif(torch_is_before((major, minor)), reason=reason)


HAS_GUARDS = not torch_is_before((2, 9))  # without them, watch() prints a notice
needs_guards = needs_torch(2, 9, "torch.library.get_kernel, which the guards use,")
needs_normal_assert = needs_torch(2, 14, "normal's device assert")
needs_cuda_core = needs_torch(2, 11, "a cuda-bindings that is new enough for cuda.core")
needs_compiled_guards = needs_torch(2, 10, "the guards' way into Inductor")
needs_cupy = pytest.mark.skipif(
    not importlib.util.find_spec("cupy") or (SIMULATED and torch_is_before((2, 11))),
    reason="CuPy is missing, or is for CUDA 13 while the simulator follows PyTorch's CUDA 12",
)
needs_fused_lines = needs_torch(2, 10, "finding a fused kernel's lines")

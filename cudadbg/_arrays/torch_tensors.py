"""Reading PyTorch's tensors, whose DLPack export accepts some that have no readable memory."""

from typing import TYPE_CHECKING, Any

import torch

from .._native import core
from .._process import lifecycle
from .._torch.internals import private

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def _is_neg_holding_the_gil(x: torch.Tensor) -> bool:
    return bool(private.dispatch_keys(x).has(torch.DispatchKey.Negative))


core.enable_tensors(torch.Tensor, torch.nn.Parameter)
lifecycle.at_exit(
    lifecycle.ExitStep.TENSOR_READS, lambda: core.replace_is_neg(_is_neg_holding_the_gil)
)


def why_valueless(x: torch.Tensor) -> str | None:
    """Says why this tensor's values cannot be had as one array, or gives None if they can."""
    if isinstance(x, private.fake_tensor):
        return (
            "It is a fake tensor, which has a shape but no values. Under torch.export, pass "
            "strict=True."
        )
    if torch.nn.parameter.is_lazy(x):
        return "It belongs to a lazy module that has not run yet, so it has no values."
    if x.is_meta:
        return "It is a meta tensor, which has a shape but no values."
    if x.is_nested:
        return "It is a nested tensor. Pass x.values(), or each part of x.unbind()."
    if x.layout != torch.strided:
        kind = "a sparse tensor" if "sparse" in str(x.layout) else "not an ordinary tensor"
        return f"It is {kind} ({x.layout}). Pass x.values(), x.indices() or x.to_dense()."
    if x.is_quantized:
        return "It is a quantized tensor. Pass x.dequantize() or x.int_repr()."
    if private.is_transformed(x):
        return "It is wrapped by torch.vmap or torch.func. Use it before or after the transform."
    if private.dispatch_keys(x).has(torch.DispatchKey.Python):
        return (
            f"It is a {type(x).__name__}, which wraps other tensors. Pass the plain tensor inside "
            "(for a DTensor, x.to_local())."
        )
    if x.numel() and not private.is_zero_tensor(x) and not x.untyped_storage().nbytes():
        return "Its memory has been freed (as FSDP does between uses), so it has no values."
    return None


def why_unreadable(x: torch.Tensor) -> str | None:
    if x.device.type not in ("cpu", "cuda", "meta"):
        return f"It is on {x.device}, and cudadbg reads host and CUDA tensors. Pass x.cpu()."
    if x.dtype.is_floating_point and x.dtype.itemsize == 1:
        return f"Its dtype, {x.dtype}, is not supported. Pass x.float()."
    return why_valueless(x)


def export(x: torch.Tensor) -> core.Array:
    with private.no_subclass_function():
        # The memory of these does not hold their values as they are.
        x = x.detach().resolve_conj().resolve_neg()
        if private.is_zero_tensor(x):
            x = torch.zeros((), dtype=x.dtype, device=x.device).expand(x.shape)
        if (array := core.from_exchange(x)) is not None:
            return array
        # Before PyTorch 2.10. __dlpack__ refuses a tensor that is not on the current device, and
        # changing the device raises in a forked worker, before the fork can be explained.
        stream = private.current_stream(x.get_device()) if x.is_cuda else 0
        return core.from_capsule(torch.to_dlpack(x), stream)  # type: ignore[attr-defined]


def to_numpy(x: torch.Tensor) -> "NDArray[Any]":
    """Converts a tensor that is on the host."""
    if x.is_floating_point() and x.dtype not in _NUMPY_FLOATS:
        x = x.float()
    elif x.dtype == torch.complex32:
        x = x.to(torch.complex64)
    return (x.clone() if private.is_zero_tensor(x) else x).numpy(force=True)

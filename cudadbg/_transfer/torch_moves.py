"""PyTorch's side of a transfer."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from .._catalog import error_codes
from .._torch import internals

if TYPE_CHECKING:
    from numpy.typing import NDArray

HOST = torch.device("cpu")


def parse_device(device: object) -> torch.device:
    if isinstance(device, torch.device):
        return device
    if isinstance(device, bool) or not isinstance(device, int | str):
        raise TypeError(f'device must be a name such as "cuda:0", or a number, not {device!r:.60}.')
    name = device if isinstance(device, str) else f"cuda:{device}"
    with contextlib.suppress(RuntimeError):
        # PyTorch keeps the ordinal in 8 bits, so "cuda:256" can come back as cuda:0.
        if str(parsed := torch.device(name)) == name:
            return parsed
    raise ValueError(f'{device!r} is not a device. Use "cuda", "cuda:1" or "cpu".')


def ordinal(device: torch.device) -> int | None:
    """The CUDA ordinal, or None for another kind of device. It does not start CUDA."""
    if device.type != "cuda":
        return None
    index: int | None = device.index
    if index is not None:
        return index
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]


def is_on(x: torch.Tensor, device: torch.device) -> bool:
    return x.device.type == device.type and ordinal(x.device) == ordinal(device)


def left_in_module(module: object, device: torch.device) -> Iterator[str]:
    """Names the tensors that Module.to() passed over, as they are no parameters or buffers."""
    if not isinstance(module, torch.nn.Module):
        return
    for path, part in module.named_modules():
        # Pruning and weight_norm remake such a tensor on each call.
        if internals.forward_pre_hooks(part):
            continue
        for name, value in vars(part).items():
            # Any op takes a 0-d host tensor.
            is_tensor = isinstance(value, torch.Tensor) and (value.dim() or not value.is_cpu)
            if is_tensor and not is_on(value, device):
                yield f"{path}.{name}".lstrip(".")


def from_numpy(array: "NDArray[Any]", dtype: str) -> torch.Tensor:
    """PyTorch takes no negative strides or swapped bytes, and warns of read-only memory."""
    odd_strides = any(stride < 0 or stride % array.itemsize for stride in array.strides)
    if odd_strides or not (array.flags.writeable and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if dtype == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_out_of_memory(error: Exception) -> bool:
    code = getattr(error, "error_code", None)
    return isinstance(error, torch.cuda.OutOfMemoryError) or code == error_codes.OUT_OF_MEMORY


def out_of_memory(message: str) -> Exception:
    """PyTorch's own type, so that handlers which shrink the batch keep working."""
    return torch.cuda.OutOfMemoryError(message)


def bytes_in_tensors(device: int) -> int:
    return torch.cuda.memory_allocated(device)


def can_use_a_gpu() -> bool:
    return torch.cuda.is_available()


def visible_devices() -> int:
    return torch.cuda.device_count()

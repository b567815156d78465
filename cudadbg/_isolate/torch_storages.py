"""Tensors' memory, for isolated(). PyTorch's own pickling of it makes several whole copies."""

import ctypes
from typing import Any

import torch

from .._gpu import contexts
from .._torch import internals
from .._torch import state as torch_state


def is_typed(storage: object) -> bool:
    return type(storage) is torch.storage.TypedStorage


def _typed(storage: Any, dtype: torch.dtype) -> Any:
    untyped = internals.untyped_storage(storage) if is_typed(storage) else storage
    return internals.typed_storage(untyped, dtype)


def reduce_typed(storage: Any) -> tuple[Any, ...]:
    """Reduces it to its untyped storage, so that memory which tensors share is sent once."""
    return _typed, (internals.untyped_storage(storage), storage.dtype)


def why_unreadable(device: torch.device) -> str | None:
    if device.type == "cuda" and device.index in contexts.dead():
        return (
            f"It is on {device}, and its values were lost when a CUDA error ended this "
            "process's use of the GPU. Make it again inside the function, from host data or a "
            "checkpoint."
        )
    if device.type == "cuda" and torch_state.is_capturing():
        return "Copying it would spoil the CUDA graph capture in progress."
    return None


def allocate(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()


def to_host(storage: Any) -> Any:
    return storage if storage.device.type == "cpu" else allocate(storage.nbytes()).copy_(storage)


def place(storage: Any, device: str) -> Any:
    """Puts it on `device`, and makes it typed, as PyTorch's own unpickling does."""
    if device != "cpu":
        on_device: Any = torch.empty(storage.nbytes(), dtype=torch.uint8, device=device)
        storage = on_device.untyped_storage().copy_(storage)
    return _typed(storage, torch.uint8)


def memory(storage: Any) -> memoryview:
    """Views its bytes, while the caller keeps it alive. NumPy would stop it from being resized."""
    if not storage.nbytes():
        return memoryview(bytearray())
    array = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    return memoryview(array).cast("B")

"""Questions about PyTorch's state. They never import it or start CUDA."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from .internals import private

if TYPE_CHECKING:
    import torch


def _module(name: str) -> Any:
    return sys.modules.get(name)


def is_loaded() -> bool:
    """Whether PyTorch has been imported, and its import has finished."""
    return hasattr(_module("torch"), "compiler")


def is_tensor(x: object) -> "TypeGuard[torch.Tensor]":
    return isinstance(x, getattr(_module("torch"), "Tensor", ()))


def is_bad_fork() -> bool:
    return is_loaded() and private.is_in_bad_fork()


def distributed_rank() -> int | None:
    distributed = _module("torch.distributed") if is_loaded() else None
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return None


def distributed_size() -> int | None:
    is_set_up = distributed_rank() is not None
    return int(_module("torch.distributed").get_world_size()) if is_set_up else None


def is_in_backward() -> bool:
    return is_loaded() and private.backward_task() != -1


def uses_cuda() -> bool:
    """Whether PyTorch has started CUDA in this very process."""
    return is_loaded() and bool(_module("torch.cuda").is_initialized())


def is_capturing() -> bool:
    """Whether the current stream is, on which PyTorch's next op would run."""
    return is_loaded() and _module("torch.cuda").is_initialized() and private.is_capturing()


def current_streams(device: int) -> list[int]:
    """Lists this thread's current stream on `device`, if PyTorch is using CUDA."""
    if not is_loaded() or not _module("torch.cuda").is_initialized():
        return []
    return [private.current_stream(device)]


def capture_streams(device: int) -> list[int]:
    """Lists the streams that may be capturing: the current one, and torch.cuda.graph's."""
    streams = current_streams(device)
    shared = _module("torch.cuda").graph.default_capture_stream if streams else None
    if shared is not None and shared.device_index == device:
        streams.append(shared.cuda_stream)
    return streams


def is_storage(x: object) -> bool:
    torch = _module("torch")
    return is_loaded() and type(x) in (torch.UntypedStorage, torch.storage.TypedStorage)

"""Moving data between host and GPU, with failures that say what really went wrong."""

import contextlib
import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _origin
from .._arrays import adapt, refusals
from .._catalog import error_codes
from .._checks import deferred
from .._errors import raising
from .._errors.raising import Problem
from .._errors.types import GpuUnavailable
from .._faults import investigate
from .._gpu import contexts, streams
from .._health import api as health_api
from .._native import core
from .._process import identity
from .._text import layout
from .._torch import state as torch_state
from . import nested

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

_NUMERIC_KINDS = "biufc"
_SECONDS_TO_DIAGNOSE = 20.0
_WOULD_SPOIL_CAPTURE = (
    "The copy would wait, and so spoil the CUDA graph capture in progress. Move it before the "
    "capture or after it."
)


def to_device(
    batch: Any, device: "str | int | torch.device" = "cuda", *, non_blocking: bool = False
) -> Any:
    """Return `batch` with every tensor on `device`. NumPy arrays of numbers become tensors."""
    try:
        from . import torch_moves
    except ModuleNotFoundError as error:
        raise ImportError(
            "to_device makes PyTorch tensors, so it needs: pip install torch"
        ) from error
    transfer = _Transfer("to_device", torch_moves.parse_device(device), non_blocking)
    if (problem := transfer.run(batch)) is None:
        return transfer.result
    del batch
    raise problem.take()


def to_host(batch: Any) -> Any:
    """Return `batch` with every tensor on the host. Other libraries' GPU arrays become NumPy's."""
    transfer = _Transfer("to_host")
    if (problem := transfer.run(batch)) is None:
        return transfer.result
    del batch
    raise problem.take()


def to_numpy(x: Any) -> "NDArray[Any]":
    """Return any CUDA or host array as a NumPy array. bfloat16 is widened to float32."""
    transfer = _Transfer("to_numpy")
    if (problem := transfer.run(x, as_one_array=True)) is None:
        array: NDArray[Any] = transfer.result
        return array
    del x
    raise problem.take()


class _Transfer:
    def __init__(
        self, function: str, target: "torch.device | None" = None, non_blocking: bool = False
    ) -> None:
        """A `target` of None is the host, where NumPy's arrays stay as they are."""
        self.function = function
        self.target = target
        self.non_blocking = non_blocking
        self.result: Any = None
        self.waited_for: set[int] = set()
        self.left_behind: list[str] = []

    def run(self, batch: object, *, as_one_array: bool = False) -> Problem | None:
        """Moves the batch to `result`, or returns what to raise."""
        move_array = self.as_numpy if as_one_array else self.move_array
        walk = nested.Walk(move_array, self.move_object, self.is_misplaced)
        callers_error = sys.exception()
        try:
            # A list for to_numpy may hold GPU tensors, such as one loss for each step.
            if not as_one_array or isinstance(batch, list | tuple):
                batch = walk.visit(batch)
            self.result = self.as_numpy(batch) if as_one_array else batch
        except Exception as error:
            problem = self.explain(error, walk)
            # What was moved so far must be free again when the caller retries with less.
            for each in raising.chain(error, hidden=True, stop=callers_error):
                traceback.clear_frames(each.__traceback__)
            walk.forget()
            del batch
            return Problem(problem)
        for device in self.waited_for:
            core.note_alive(device)
        if self.left_behind:
            warnings.warn(
                f"A module's .to() left these tensors behind: {', '.join(self.left_behind[:5])}. "
                "Make each a buffer, with self.register_buffer(name, tensor).",
                stacklevel=3,
            )
        if earlier := deferred.finished_failure("transfer"):
            self.result = None
        return earlier

    def is_misplaced(self, x: Any) -> bool:
        """Whether it should move. A NumPy array inside another object is taken to belong there."""
        if torch_state.is_tensor(x):
            from . import torch_moves

            return not torch_moves.is_on(x, self.target or torch_moves.HOST)
        return adapt.is_foreign(x) and adapt.export(x).describe().device != self.ordinal()

    def ordinal(self) -> int | None:
        if self.target is None or self.target.type == "cpu":
            return core.ON_HOST
        from . import torch_moves

        return torch_moves.ordinal(self.target)

    def move_array(self, x: Any) -> Any:
        if torch_state.is_tensor(x):
            return self.move_tensor(x)
        if adapt.is_ndarray(x):
            is_numeric = x.dtype.kind in _NUMERIC_KINDS or x.dtype.name == "bfloat16"
            if self.target is None or not is_numeric:
                return x
            if hasattr(x, "mask"):
                raise refusals.UnusableArray(TypeError, "It has a mask. Pass x.filled(value).")
        elif not self.is_misplaced(x):
            return x
        elif self.target is None:
            return self.as_numpy(x)
        from . import torch_moves

        array, dtype = (x, x.dtype.name) if adapt.is_ndarray(x) else adapt.download(x)
        return self.move_tensor(torch_moves.from_numpy(array, dtype))

    def move_tensor(self, x: "torch.Tensor") -> "torch.Tensor":
        from .._arrays import torch_tensors
        from . import torch_moves

        target = self.target or torch_moves.HOST
        if torch_moves.is_on(x, target):
            return x
        if x.is_meta:
            raise refusals.UnusableArray(TypeError, str(torch_tensors.why_valueless(x)))
        # Only a blocking copy between host and GPU waits, and so shows that the GPU still works.
        waits = not self.non_blocking and {x.device.type, target.type} == {"cpu", "cuda"}
        if waits and streams.this_thread_is_capturing():
            raise refusals.UnusableArray(RuntimeError, _WOULD_SPOIL_CAPTURE)
        if waits and x.numel():
            self.wait_for_earlier_work(x)
        return x.to(target, non_blocking=self.non_blocking)

    def wait_for_earlier_work(self, x: "torch.Tensor") -> None:
        """Waits in a way that Ctrl-C ends, which the blocking copy's own wait is not."""
        device = x.get_device() if x.is_cuda else self.ordinal()
        if device is None or device == core.ON_HOST or device in self.waited_for:
            return
        self.waited_for.add(device)
        with contextlib.suppress(core.DriverError):  # the copy will meet it too
            if device in contexts.in_use():
                streams.wait_for_current(device)

    def move_object(self, item: Any) -> Any:
        if not torch_state.is_loaded():
            moved = item.to("cpu")
            return item if moved is None else moved
        from . import torch_moves

        target = self.target or torch_moves.HOST
        if self.non_blocking and _takes_non_blocking(type(item).to):
            moved = item.to(target, non_blocking=True)
        elif streams.this_thread_is_capturing() and any(
            map(self.is_misplaced, nested.arrays_within(item))
        ):
            raise refusals.UnusableArray(RuntimeError, _WOULD_SPOIL_CAPTURE)
        else:
            moved = item.to(target)
        self.left_behind += torch_moves.left_in_module(moved, target)
        return item if moved is None else moved

    def as_numpy(self, x: Any) -> "NDArray[Any]":
        if torch_state.is_tensor(x):
            from .._arrays import torch_tensors

            if cause := torch_tensors.why_valueless(x):
                raise refusals.UnusableArray(TypeError, cause)
            return torch_tensors.to_numpy(self.move_tensor(x.detach()))
        if adapt.is_foreign(x):
            array, dtype = adapt.download(x)
            return _widen_bfloat16(array) if dtype == "bfloat16" else array
        if not adapt.is_ndarray(x):
            x = adapt.from_values(x)
        result: NDArray[Any] = x.astype("float32") if x.dtype.name == "bfloat16" else x
        return result

    def explain(self, error: Exception, walk: nested.Walk) -> Exception:
        name = _origin.argument_source(core.current_stack(), self.function)
        item = (name or ("x" if self.function == "to_numpy" else "batch")) + walk.where
        action = f"move {item} to {self.target or 'the host'}"
        if isinstance(error, refusals.REFUSALS):
            # A library may fail to export an array only because the context is dead.
            if error.__cause__ and (fault := investigate.find("transfer")):
                fault.__cause__ = error.__cause__
                return fault
            return refusals.to_error(error, action)
        if isinstance(error, core.DriverError):
            return investigate.from_driver_error(error, "transfer")
        problem = self.explain_framework_error(error, action, walk.item)
        if problem is None:
            error.add_note(f"cudadbg was trying to {action}.")
            return error
        problem.__cause__ = error
        return problem

    def explain_framework_error(
        self, error: Exception, action: str, item: object
    ) -> Exception | None:
        if fault := investigate.find("transfer"):
            return fault
        # PyTorch's CPU build answers with an AssertionError.
        if not isinstance(error, RuntimeError | AssertionError) or not torch_state.is_loaded():
            return None
        from . import torch_moves

        device = self.ordinal()
        if device is None:
            return None
        if identity.is_bad_fork() and (device != core.ON_HOST or "CUDA" in str(error)):
            return GpuUnavailable(f"Cannot {action}. {error_codes.FORK_ADVICE}")
        if device == core.ON_HOST:
            return None
        if torch_moves.is_out_of_memory(error):
            return torch_moves.out_of_memory(_word_out_of_memory(action, item, device))
        visible = torch_moves.visible_devices()
        if 0 < visible <= device:
            there = "is one GPU, cuda:0" if visible == 1 else f"are cuda:0 to cuda:{visible - 1}"
            return GpuUnavailable(f"Cannot {action}: no such GPU. There {there}.")
        if torch_moves.can_use_a_gpu():
            return None
        advice = health_api.health(timeout=_SECONDS_TO_DIAGNOSE).advice
        return GpuUnavailable(layout.Message(f"Cannot {action}: no GPU can be used.").plus(advice))


def _widen_bfloat16(bits: "NDArray[Any]") -> "NDArray[Any]":
    wide = bits.astype("uint32")
    wide <<= 16
    return wide.view("float32")


@functools.lru_cache(maxsize=256)
def _takes_non_blocking(method: Callable[..., object]) -> bool:
    try:
        parameters = inspect.signature(method).parameters.values()
    except (TypeError, ValueError):
        return False
    return any(p.name == "non_blocking" or p.kind is p.VAR_KEYWORD for p in parameters)


def _word_out_of_memory(action: str, item: object, device: int) -> str:
    from . import torch_moves

    needed = sum(_size_of(array) for array in nested.arrays_within(item))
    try:
        free, total = core.probe(device), core.identity(device).total_memory
        room = (
            f"only {layout.size(free)} of {layout.size(total)} is free. This process's tensors "
            f"hold {layout.size(torch_moves.bytes_in_tensors(device))}"
        )
    except core.DriverError:
        room = "the GPU is too full even to say how much is free"
    return layout.text(
        f"CUDA out of memory: cannot {action}. It needs {layout.size(needed)}, and {room}.",
        "Use a smaller batch, or free tensors that you no longer need. `nvidia-smi` shows what "
        "other processes hold.",
        "The GPU is unharmed; no restart is needed.",
    )


def _size_of(array: Any) -> int:
    try:
        return int(array.nbytes)
    except (AttributeError, RuntimeError):  # sparse tensors have no nbytes
        return 0

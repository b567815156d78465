"""The failing batch: as its DataLoader gave it, or else as the program's variables hold it."""

import functools
from collections.abc import Iterator, Sequence
from types import FrameType

import torch

from ... import _origin
from ..._errors.types import CheckError
from ..._text import call_sites
from .. import live
from ..samples import history, sketches
from ..samples.alive import Alive
from .torch_owners import Item

_MOST_BATCHES = 16
_MOST_BYTES_OF_VARIABLES = 1 << 30
_SECONDS_TO_READ = 60.0


def _rebuilt(sketch: object, alive: Alive, lost: list[object]) -> object:
    """Makes the batch again. A field that was too large to copy must still be alive."""
    if isinstance(sketch, list):
        return [_rebuilt(part, alive, lost) for part in sketch]
    if isinstance(sketch, dict):
        return {key: _rebuilt(part, alive, lost) for key, part in sketch.items()}
    if type(sketch) is not tuple:
        lost += [sketch] * (sketch is ...)
        return sketch
    field = sketches.Field(*sketch)
    if (contents := alive.contents(field)) is None:
        lost.append(field)
        return ...
    if field.dtype == sketches.PYTHON_INTS:
        return contents.tolist()
    return torch.from_numpy(contents.copy()).to(getattr(torch, field.dtype))


def _variables(frame: FrameType) -> dict[str, torch.Tensor]:
    """Gives its tensors but for the weights, the smallest first, as far as there is room."""
    found = [
        (name, tensor)
        for name, tensor in live.tensors(live.variables(frame))
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    ]
    kept, room = {}, _MOST_BYTES_OF_VARIABLES
    for name, tensor in sorted(found, key=lambda item: item[1].nbytes):
        if (room := room - tensor.nbytes) >= 0 and not tensor.is_meta:
            kept[name] = tensor
    return kept


def _copies(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies them, since a slice would be saved with all of the data that it was cut from."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _frame_of_the_step(frames: Sequence[FrameType]) -> FrameType | None:
    """Finds the frame that has the model's inputs: the nearest one outside the running model."""
    forwards = [at for at, frame in enumerate(frames) if frame.f_code.co_name == "forward"]
    outside = frames[forwards[-1] + 1 :] if forwards else frames
    for frame in [*outside, *(frames[at] for at in forwards[-1:])]:
        place = _origin.Frame(frame.f_code.co_filename, 0, frame.f_code.co_name)
        if (_origin.own_frame([place]) or frame not in outside) and _variables(frame):
            return frame
    return None


def items(error: CheckError, frames: Sequence[FrameType]) -> Iterator[Item]:
    alive, lost = Alive(frames, seconds=_SECONDS_TO_READ), list[object]()
    kept, holds_the_value = history.failed_on.get(error, ([], False))
    kept = kept if len(kept) <= _MOST_BATCHES else []
    batches = [_rebuilt(batch.sketch, alive, lost) for batch in kept]
    if len(batches) == 1:
        loading = "batch = {}  # as the loader gave it" + "; probably the one" * (
            not holds_the_value
        )
        yield Item("batch", "the batch", lambda: batches[0], loading)
    elif batches:
        numbers = ", ".join(str(batch.number) for batch in kept)
        loading = f"batches = {{}}  # it probably failed on one of these: {numbers}"
        yield Item("batches", "the batches", lambda: batches, loading)
    if (lost or not (batches and holds_the_value)) and (frame := _frame_of_the_step(frames)):
        code = frame.f_code
        place = call_sites.place(_origin.Frame(code.co_filename, frame.f_lineno, code.co_name))
        file = "variables" if batches else "batch"
        loading = f"{file} = {{}}  # the tensors at {place}, by name"
        yield Item(file, f"the {file}", functools.partial(_copies, _variables(frame)), loading)

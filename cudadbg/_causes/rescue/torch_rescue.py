"""Saving the batch and the state of a run, and saying how to load them."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator

import torch

from ..._errors.types import CheckError
from ..._text import layout
from ..._torch.internals import private
from .. import live
from . import torch_batch, torch_owners
from .torch_plain import Plain, Unsavable


def _write(path: str, value: object, size: int) -> None:
    """Writes it whole or not at all."""
    # A disk that was filled here would fail the program's own logs and the other ranks.
    if size > shutil.disk_usage(os.path.dirname(path)).free:
        raise OSError(errno.ENOSPC, f"it needs {layout.size(size)}, which the disk does not have")
    draft = f"{path}.draft"
    try:
        with open(draft, "wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _reason(trouble: BaseException) -> str:
    if isinstance(trouble, KeyboardInterrupt):
        return "saving was interrupted"
    # torch.save hides the disk's error behind one of its own.
    causes = (trouble, trouble.__context__, trouble.__cause__)
    refusal = next((each.strerror for each in causes if isinstance(each, OSError)), None)
    return refusal or (str(trouble) if isinstance(trouble, Unsavable) else f"{trouble!r:.200}")


def save(error: CheckError, ending: BaseException, stem: str) -> list[str | layout.Code]:
    """Writes a file for each thing, at `stem` and its name. Gives the lines for the message."""
    frames = list(dict.fromkeys(live.frames(error) + live.frames(ending)))
    os.makedirs(os.path.dirname(stem), exist_ok=True)
    saved, notes, interruption = [], [], None
    with torch.no_grad(), private.no_subclass_function():
        items = [*torch_batch.items(error, frames), *torch_owners.items(frames)]
    for item in items:
        try:
            if interruption:
                raise interruption
            plain = Plain(item.get())
            _write(f"{stem}-{item.file}.pt", plain.value, plain.size)
        except (Exception, KeyboardInterrupt) as trouble:
            interruption = trouble if isinstance(trouble, KeyboardInterrupt) else None
            notes.append(f"Not saved: {item.title}, because {_reason(trouble).rstrip('.')}.")
        else:
            saved.append(item)
            notes += filter(None, [plain.what_was_left_out(item.title)])
    for kind in ("batch", "model"):
        if not any(item.file.startswith(kind) for item in items):
            notes.append(f"Not saved: the {kind}, because the program no longer holds one.")
    return [*_how_to_load(saved, stem), *notes]


def _how_to_load(saved: list[torch_owners.Item], stem: str) -> Iterator[str | layout.Code]:
    if not saved:
        return
    yield "The run was saved. To go on from here, build your objects as before, and then:"
    lines = [
        "def saved(name):",
        f"    path = {stem + '-'!r} + name",
        '    return torch.load(path, map_location="cpu", weights_only=True)',
        *(item.loading.replace("{}", f'saved("{item.file}.pt")', 1) for item in saved),
    ]
    yield layout.Code("\n".join(lines))

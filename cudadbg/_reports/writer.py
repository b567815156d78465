"""Report files: their names, and writing one whole or not at all."""

import contextlib
import json
import os
import re
import shlex
import threading
import time
from typing import Literal

from .membership import Process

Kind = Literal["fault", "check", "error", "crash", "peer", "terminated"]

FORMAT = "cudadbg-report"
VERSION = 1


def usable_folder(folder: object) -> str:
    """Gives its absolute path. This creates nothing, but finds now what would fail in the night."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"report_dir must be a folder's path or None, not {folder!r:.60}.")
    name = os.fsdecode(folder)
    if not name or "\0" in name:
        raise ValueError(f"report_dir must be a folder's path, not {name!r}.")
    path = nearest = os.path.abspath(os.path.expanduser(name))
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    refusal = f"Reports cannot be written to {path}, because {nearest} is"
    if not os.path.isdir(nearest):
        raise NotADirectoryError(f"{refusal} not a folder. Choose another place.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"{refusal} not writable. Choose another place.")
    return path


def path_for(folder: str, process: Process, suffix: str = "") -> str:
    started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(process.started))
    rank = "" if process.rank is None else f"rank{process.rank}-"
    host = re.sub(r"[^A-Za-z0-9.-]", "_", process.host)
    return os.path.join(folder, f"{started}-{rank}{host}-{process.pid}{suffix}.json")


def opening(process: Process) -> dict[str, object]:
    return {"format": FORMAT, "version": VERSION, **vars(process)}


def written_notice(folder: str) -> str:
    return f"left a report. To read it: cudadbg report {shlex.quote(folder)}"


def failure_notice(folder: str, reason: str = "") -> str:
    return f"could not write a report to {folder}{reason and f' ({reason})'}."


def write(path: str, report: dict[str, object]) -> None:
    draft = f"{path}.{threading.get_ident()}.draft"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(draft, "x", encoding="ascii") as file:
            file.write(json.dumps(report, indent=1, allow_nan=False) + "\n")
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)

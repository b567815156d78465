"""Reading report files, which may be damaged, foreign or from another release."""

import dataclasses
import json
import os
import stat
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

from .._errors.types import Certainty
from .._origin import Frame
from .membership import Process
from .writer import FORMAT, VERSION, Kind

KINDS = get_args(Kind)

_LARGEST_FILE = 8 * 2**20
_MOST_DEVICES = 64
_MOST_STRAYS = 4


class Unreadable(Exception):
    """Its text completes the sentence "This file ..."."""


class StoredLaunch(NamedTuple):
    name: str
    stack: tuple[Frame, ...]
    is_forward: bool = False  # the stack is that of a backward kernel's forward op
    strays: tuple[tuple[int, int], ...] = ()  # as in core.RecordedLaunch


@dataclasses.dataclass(frozen=True)
class Report(Process):
    time: float
    kind: Kind
    message: str | None
    place: Frame | None
    source: str | None  # of `place`
    stack: tuple[Frame, ...]
    signal: int | None
    thread: str | None
    gpu: Literal["dead", "alive", "unknown"] | None
    device: int | None
    other_devices: tuple[int, ...]
    code: int | None
    certainty: Certainty | None
    launches: tuple[StoredLaunch, ...]
    sources: tuple[StoredLaunch, ...] = ()
    has_more_sources: bool = False
    unseen_libraries: tuple[str, ...] = ()


_IS_SOUND: dict[str, Callable[[Any], bool]] = {
    "version": lambda version: version >= 1,
    "kind": lambda kind: kind in KINDS,
    "other_devices": lambda gpus: len(gpus) <= _MOST_DEVICES and {*map(type, gpus)} <= {int},
    "unseen_libraries": lambda paths: {*map(type, paths)} <= {str},
    **dict.fromkeys(("rank", "world_size"), lambda number: 0 <= number <= 2**31),
    **dict.fromkeys(("started", "time"), lambda seconds: 0 <= seconds <= 2**36),
}


def _optional(record: object, name: str, *types: type) -> Any:
    if not isinstance(record, dict):
        raise Unreadable(f'is damaged: the object that should hold "{name}" is something else')
    value = record.get(name)
    is_sound = _IS_SOUND.get(name, lambda _: True)
    if value is not None and not (type(value) in types and is_sound(value)):
        raise Unreadable(f'is damaged: "{name}" cannot be {value!r:.40}')
    return value


def _required(record: object, name: str, *types: type) -> Any:
    if (value := _optional(record, name, *types)) is None:
        raise Unreadable(f'is damaged: "{name}" is missing')
    return value


def _frame(record: object) -> Frame:
    return Frame(
        _required(record, "filename", str),
        _required(record, "lineno", int),
        _required(record, "function", str),
    )


def _stack(record: object) -> tuple[Frame, ...]:
    return tuple(map(_frame, _optional(record, "stack", list) or ()))


def _strays(launch: object) -> tuple[tuple[int, int], ...]:
    strays = (_optional(launch, "strays", list) or ())[:_MOST_STRAYS]
    return tuple((_required(each, "argument", int), _required(each, "on", int)) for each in strays)


def parse(data: bytes) -> Report:
    if not data.strip():
        raise Unreadable("is empty")
    try:
        return _report(json.loads(data))
    except RecursionError:
        raise Unreadable("is nested too deeply to be a report") from None
    except ValueError as error:
        raise Unreadable(f"is damaged or cut short: it is not JSON ({error!s:.120})") from None


def _report(record: object) -> Report:
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise Unreadable("is not a cudadbg report")
    if (version := _required(record, "version", int)) > VERSION:
        raise Unreadable(
            f"is a version {version!s:.20} report, and this cudadbg reads only up to version "
            f"{VERSION}. Upgrade it: pip install -U cudadbg"
        )
    # A guard's failure that was pending at a signal is the cause, unless a context had died.
    if (check := _optional(record, "check", dict)) and _required(record, "kind", str) != "fault":
        facts = {"message": _required(check, "message", str), "place": check.get("place")}
        record = {**record, **facts, "kind": "check"}
    place = _optional(record, "place", dict)
    return Report(
        kind=_required(record, "kind", str),
        host=_required(record, "host", str),
        pid=_required(record, "pid", int),
        launch=_required(record, "launch", str),
        **{name: _required(record, name, int, float) for name in ("started", "time")},
        **{name: _optional(record, name, str) for name in ("job", "message", "thread", "gpu")},
        **{name: _optional(record, name, int) for name in ("rank", "world_size", "signal")},
        **{name: _optional(record, name, int) for name in ("device", "code")},
        certainty=_optional(record, "certainty", str),
        worker=bool(_optional(record, "worker", bool)),
        place=None if place is None else _frame(place),
        source=_optional(place or {}, "source", str),
        stack=_stack(record),
        other_devices=tuple(_optional(record, "other_devices", list) or ()),
        launches=tuple(
            StoredLaunch(_required(launch, "name", str), _stack(launch), strays=_strays(launch))
            for launch in _optional(record, "launches", list) or ()
        ),
        sources=tuple(
            StoredLaunch(
                _optional(source, "name", str) or "",
                _stack(source),
                bool(_optional(source, "is_forward", bool)),
            )
            for source in _optional(record, "sources", list) or ()
        ),
        has_more_sources=bool(_optional(record, "has_more_sources", bool)),
        unseen_libraries=tuple(_optional(record, "unseen_libraries", list) or ()),
    )


def read(path: str) -> Report:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise Unreadable("is not a regular file")
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from None
    if len(data) > _LARGEST_FILE:
        raise Unreadable(f"is over {_LARGEST_FILE >> 20} MiB, too large to be a report")
    return parse(data)


def read_all(location: str) -> tuple[list[Report], list[str]]:
    """Reads a folder's reports, or one file, and gives a sentence on each that is unreadable."""
    paths = [location]
    if stat.S_ISDIR(os.stat(location).st_mode):
        names = (name for name in sorted(os.listdir(location)) if not name.startswith("."))
        paths = [os.path.join(location, name) for name in names if name.endswith(".json")]
    reports, problems = [], []
    for path in paths:
        try:
            reports.append(read(path))
        except Unreadable as error:
            problems.append(f"{path} {error}")
    return reports, problems

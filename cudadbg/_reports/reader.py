"""Reading report files, which may be damaged, foreign or from another release."""

import json
import os
import re
import stat
from dataclasses import dataclass
from typing import Any, NamedTuple

from .writer import FORMAT, VERSION

KINDS = ("fault", "check", "error", "crash", "peer", "terminated")

_LARGEST_FILE = 8 * 2**20
_MOST_DEVICES = 64
_DEEPEST_NESTING = 32
_LATEST_TIME = 2**36
# An unclosed string matches too, or each of its quotes would start another search to the end.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.S)


class Unreadable(Exception):
    """Its text completes the sentence "This file ..."."""


class Place(NamedTuple):
    filename: str
    lineno: int
    function: str
    source: str | None


class Launch(NamedTuple):
    name: str
    stack: tuple[Place, ...]


@dataclass(frozen=True)
class Report:
    host: str
    pid: int
    started: float
    launch: str
    job: str | None
    rank: int | None
    world_size: int | None
    worker: bool
    time: float
    kind: str
    message: str | None
    place: Place | None
    stack: tuple[Place, ...]
    signal: int | None
    thread: str | None
    gpu: str | None
    device: int | None
    other_devices: tuple[int, ...]
    code: int | None
    certainty: str | None
    launches: tuple[Launch, ...]


def _optional(record: object, name: str, *types: type) -> Any:
    if not isinstance(record, dict):
        raise Unreadable(f'is damaged: the object that should hold "{name}" is something else')
    value = record.get(name)
    if value is not None and type(value) not in types:
        raise Unreadable(f'is damaged: "{name}" cannot be {value!r:.40}')
    return value


def _required(record: object, name: str, *types: type) -> Any:
    if (value := _optional(record, name, *types)) is None:
        raise Unreadable(f'is damaged: "{name}" is missing')
    return value


def _within(record: object, name: str, limit: int, *types: type) -> Any:
    value = _optional(record, name, *types)
    if value is not None and not 0 <= value <= limit:
        raise Unreadable(f'is damaged: "{name}" cannot be {value!r:.40}')
    return value


def _time(record: object, name: str) -> float:
    _required(record, name, int, float)
    return float(_within(record, name, _LATEST_TIME, int, float))


def _place(record: object) -> Place:
    return Place(
        _required(record, "filename", str),
        _required(record, "lineno", int),
        _required(record, "function", str),
        _optional(record, "source", str),
    )


def _stack(record: object) -> tuple[Place, ...]:
    return tuple(map(_place, _optional(record, "stack", list) or ()))


def _decode(data: bytes) -> object:
    if not data.strip():
        raise Unreadable("is empty")
    try:
        text = data.decode(json.detect_encoding(data))
        depth = 0
        for token in _STRING_OR_BRACKET.finditer(text):
            letter = text[token.start()]
            depth += (letter in "[{") - (letter in "]}")
            if depth > _DEEPEST_NESTING:
                raise Unreadable("is nested too deeply to be a report")
        return json.loads(text)
    except ValueError as error:
        raise Unreadable(f"is damaged or cut short: it is not JSON ({error!s:.120})") from None


def _other_devices(record: object) -> tuple[int, ...]:
    devices = _optional(record, "other_devices", list) or []
    if len(devices) > _MOST_DEVICES or any(type(device) is not int for device in devices):
        raise Unreadable(f'is damaged: "other_devices" cannot be {devices!r:.40}')
    return tuple(devices)


def parse(data: bytes) -> Report:
    record = _decode(data)
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise Unreadable("is not a cudadbg report")
    version = _required(record, "version", int)
    if version > VERSION:
        raise Unreadable(
            f"is a version {version!s:.20} report, and this cudadbg reads only up to version "
            f"{VERSION}. Upgrade it: pip install -U cudadbg"
        )
    if version < 1:
        raise Unreadable(f'is damaged: "version" cannot be {version!s:.20}')
    if (kind := _required(record, "kind", str)) not in KINDS:
        raise Unreadable(f'is damaged: "kind" cannot be {kind!r:.40}')
    place = _optional(record, "place", dict)
    return Report(
        host=_required(record, "host", str),
        pid=_required(record, "pid", int),
        started=_time(record, "started"),
        launch=_required(record, "launch", str),
        job=_optional(record, "job", str),
        rank=_within(record, "rank", 2**31, int),
        world_size=_within(record, "world_size", 2**31, int),
        worker=bool(_optional(record, "worker", bool)),
        time=_time(record, "time"),
        kind=kind,
        message=_optional(record, "message", str),
        place=None if place is None else _place(place),
        stack=_stack(record),
        signal=_optional(record, "signal", int),
        thread=_optional(record, "thread", str),
        gpu=_optional(record, "gpu", str),
        device=_optional(record, "device", int),
        other_devices=_other_devices(record),
        code=_optional(record, "code", int),
        certainty=_optional(record, "certainty", str),
        launches=tuple(
            Launch(_required(launch, "name", str), _stack(launch))
            for launch in _optional(record, "launches", list) or ()
        ),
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
    """The reports in a folder, or in one file, and a sentence on each that cannot be read."""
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

"""The recorder's snapshot -> which launch faulted, and how sure that is."""

import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import _origin
from .._native import core
from .._origin import Origin

# Whether markers can land after the launch before them has faulted is not known, so this many
# earlier launches stay under suspicion.
_EARLIER_LAUNCHES = 3


class Launch(NamedTuple):
    track: int
    number: int
    raw_name: bytes | None
    flags: int
    stack: tuple[Any, ...]
    backward_stacks: tuple[tuple[Any, ...], ...]

    def has(self, flag: int) -> bool:
        return bool(self.flags & flag)

    @property
    def name(self) -> str:
        return (self.raw_name or b"").decode(errors="replace")

    @property
    def was_refused(self) -> bool:
        return self.has(core.LAUNCH_MET_FAULT) and not self.has(core.LAUNCH_ACCEPTED)

    def origins(self) -> list[Origin]:
        """More than one if several threads were in backward() at once."""
        callers = [stack for stack in self.backward_stacks if stack] or [()]
        return list(filter(None, (_origin.from_stack(stack + self.stack) for stack in callers)))


@dataclass
class Evidence:
    certainty: str = "unknown"
    suspects: list[Launch] = field(default_factory=list)
    # Newest first. With no suspects, these are the last launches that are known to have finished.
    earlier: list[Launch] = field(default_factory=list)
    elsewhere: list[Launch] = field(default_factory=list)  # the last to finish on other streams
    first_refused: Launch | None = None
    unmarked: bool = False
    overwritten: bool = False

    @property
    def culprit(self) -> Launch | None:
        return self.suspects[0] if self.certainty in ("exact", "likely") else None

    def candidates(self) -> tuple[Origin, ...]:
        launches = self.suspects
        if self.certainty != "exact":
            launches = launches + self.earlier + self.elsewhere
        places = {
            (id(launch.stack), *map(id, launch.backward_stacks)): launch for launch in launches
        }
        return tuple(dict.fromkeys(o for launch in places.values() for o in launch.origins()))


def gather(device: int) -> Evidence:
    """It makes no CUDA call."""
    tracks, entries = core.snapshot(device)
    log = [Launch(*entry) for entry in entries]
    evidence = Evidence()
    for launch in reversed(log):
        if not launch.has(core.LAUNCH_MET_FAULT):
            break
        evidence.first_refused = launch
        if launch.has(core.LAUNCH_PROVEN):
            evidence.suspects = [launch]
    if evidence.suspects:
        evidence.certainty = "exact" if len(evidence.suspects[0].origins()) <= 1 else "window"
        return evidence

    # Under launch blocking, the launch that faults is itself refused.
    blocking = evidence.first_refused if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1" else None
    streams: dict[int, list[Launch]] = {}
    for launch in reversed(log):
        if launch.number and (not launch.was_refused or launch is blocking):
            streams.setdefault(launch.track, []).append(launch)
    for track, launches in streams.items():
        launches.sort(key=lambda launch: launch.number)
        _weigh_stream(evidence, launches, *tracks[track][2:])
    for track, (ordinal, launched, progress, _) in enumerate(tracks):
        # A refused call takes a number too, so only a stream that has left the ring is judged so.
        gone = ordinal == device and all(launch.track != track for launch in log)
        evidence.overwritten |= gone and progress < 2 * launched

    if not evidence.suspects:
        evidence.earlier, evidence.elsewhere = _split(evidence.elsewhere)
    if streams:
        is_clear = not (evidence.unmarked or evidence.overwritten)
        is_alone = len(evidence.suspects) == 1 and len(evidence.suspects[0].origins()) <= 1
        evidence.certainty = "likely" if is_clear and is_alone else "window"
    return evidence


def _split(launches: list[Launch]) -> tuple[list[Launch], list[Launch]]:
    return launches[:_EARLIER_LAUNCHES], launches[_EARLIER_LAUNCHES:]


def _weigh_stream(evidence: Evidence, launches: list[Launch], progress: int, way: int) -> None:
    finished = sum(2 * launch.number <= progress for launch in launches)
    first, last = finished, min(finished + 1, len(launches))
    if way == core.MARK_NOT_AT_ALL:
        evidence.unmarked |= finished < len(launches)
        last = len(launches)
    elif any(launch.has(core.LAUNCH_RACED) for launch in launches[max(first - 1, 0) : last + 1]):
        first, last = _widen_over_races(launches, first, last)
    elif first < last and _never_started(launches[first], progress):
        last = first
    if finished == 0 and launches[0].number > progress // 2 + 1 and first < last:
        evidence.overwritten = True

    suspects = launches[first:last]
    before = launches[max(first - _EARLIER_LAUNCHES, 0) : first][::-1]
    evidence.suspects += suspects
    (evidence.earlier if suspects else evidence.elsewhere).extend(before)


def _never_started(launch: Launch, progress: int) -> bool:
    return launch.has(core.LAUNCH_START_MARKED) and progress == 2 * launch.number - 2


def _widen_over_races(launches: list[Launch], first: int, last: int) -> tuple[int, int]:
    """Launches that overlapped on the host may have entered the stream in any order."""
    first = max(first - 1, 0)
    while first > 0 and launches[first].has(core.LAUNCH_RACED):
        first -= 1
    while last < len(launches) and launches[last].has(core.LAUNCH_RACED):
        last += 1
    return first, last

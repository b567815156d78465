"""Which GPU a fault came from. One fault ends every GPU of the process, so all of them show it."""

from collections.abc import Sequence
from typing import NamedTuple

from .._errors import latest
from .._native import core
from .._recorder import suspects


class Choice(NamedTuple):
    device: int
    evidence: suspects.Evidence
    rivals: tuple[int, ...]  # other GPUs that it may have come from


def is_cause(bad_value: core.BadValue, device: int) -> bool:
    """Whether a failed check can explain a fault. One that replaced its bad values cannot."""
    return bad_value.device == device and not bad_value.replaced


def choose(dead: Sequence[int]) -> Choice:
    """Picks by a proven launch, then unfinished launches, then a failed check. It never waits."""
    core.collect()
    found = {device: suspects.gather(device) for device in dead}
    likeliest = core.likeliest_device(sum(1 << device for device in found))

    def signs(device: int) -> tuple[bool, bool, bool]:
        has_check = any(is_cause(bad_value, device) for bad_value in latest.pending())
        is_unfinished = bool(found[device].suspects) or found[device].overwritten
        return found[device].certainty == "exact", is_unfinished, has_check

    device = max(found, key=lambda device: (signs(device), device == likeliest))
    evidence = found[device]
    suspected = [other for other in found if any(signs(other))] or dead
    rivals = tuple(other for other in suspected if other != device and not signs(device)[0])
    for other in rivals:
        if found[other].suspects or found[other].overwritten:
            evidence.certainty = "window"
            evidence.suspects += found[other].suspects
    refusals = (other.first_refused for other in (evidence, *found.values()))
    evidence.first_refused = next(filter(None, refusals), None)
    return Choice(device, evidence, rivals)


def doubt(rivals: Sequence[int]) -> str | None:
    """The sentence that admits to other possible GPUs, if there are any."""
    if not rivals:
        return None
    others = " or ".join(f"cuda:{device}" for device in rivals)
    return f"One fault stops every GPU that a process uses, so it may have come from {others}."

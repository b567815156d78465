"""The launches that the core blames for a fault, as lines of the program."""

from collections.abc import Sequence

from .. import _origin
from .._native import core
from .._origin import Origin


def attribute(dead: Sequence[int]) -> core.Attribution:
    """Finds the guilty GPU and launch. The first of `dead` is where the fault was noticed."""
    core.collect()
    devices = sum(1 << device for device in dead)
    return core.attribute(devices, core.devices_with_failed_checks(), dead[0])


def culprit(found: core.Attribution) -> core.RecordedLaunch | None:
    return found.suspects[0] if found.certainty in ("exact", "likely") else None


def origins(launch: core.RecordedLaunch | None) -> list[Origin]:
    """Gives its line, or two if several threads were in backward() at once."""
    if launch is None:
        return []
    callers = list(filter(None, (launch.backward_call, launch.other_backward_call))) or [()]
    return list(filter(None, (_origin.from_stack(stack + launch.stack) for stack in callers)))


def candidates(found: core.Attribution) -> tuple[Origin, ...]:
    launches = found.suspects
    if found.certainty != "exact":
        launches += found.earlier + found.elsewhere
    # Thousands of launches share a few stacks.
    places = {(id(x.stack), id(x.backward_call), id(x.other_backward_call)): x for x in launches}
    return tuple(dict.fromkeys(origin for launch in places.values() for origin in origins(launch)))

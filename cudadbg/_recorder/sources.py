"""The lines that wrote the suspect work, where other lines launched it."""

import functools
import os
from collections.abc import Iterable

from .._native import core
from .._origin import Origin, RawStack
from .._process import lifecycle, notices
from . import fused, suspects


@functools.lru_cache(maxsize=4096)
def _fused_from(name: str, stack: RawStack) -> tuple[Origin, ...]:
    try:
        return fused.sources(name, stack)
    except Exception as error:  # it reads PyTorch's insides, and the report must not depend on them
        if os.environ.get("CUDADBG_BUGS_ARE_FATAL"):
            raise
        notices.say_once(f"a compiled kernel's source lines could not be found ({error!r:.200}).")
        return ()


lifecycle.on_reset.append(_fused_from.cache_clear)


def fused_from(launch: core.RecordedLaunch) -> tuple[Origin, ...]:
    """Gives the lines that torch.compile made this launch from, if it did."""
    return _fused_from(launch.name, launch.stack)


def of_op(stack: RawStack) -> Origin | None:
    """Gives the line of an op that Inductor's code calls whole, without those of its operands."""
    lines = _fused_from("", stack)
    return lines[0] if len(lines) == 1 else None


def distinct(launches: Iterable[core.RecordedLaunch]) -> list[core.RecordedLaunch]:
    """Drops the repeats. Thousands of launches share a few stacks and kernels."""
    return list({(id(x.stack), id(x.backward_call), x.name): x for x in launches}.values())


def of(found: core.Attribution) -> tuple[Origin, ...]:
    """Gives DeviceFault.sources, the likeliest first."""
    graph = found.graph
    captured = distinct(graph.suspects + graph.nearby) if graph else []
    lines = [line for launch in captured + distinct(found.suspects) for line in fused_from(launch)]
    lines += [line for launch in captured for line in suspects.origins(launch)]
    launching = {(x.user_frame, x.frame) for x in suspects.origins(suspects.culprit(found))}
    by_line: dict[object, Origin] = {}
    for line in lines:
        by_line.setdefault((line.user_frame, line.frame), line)
    return tuple(line for key, line in by_line.items() if key not in launching)

"""The text of a DeviceFault, whose wording follows its certainty, and of GpuUnavailable."""

from collections.abc import Iterable, Sequence

from .. import _origin
from .._catalog import asserts, error_codes
from .._errors.types import Certainty, CheckError, DeviceFault, GpuUnavailable
from .._native import core
from .._origin import Frame, Origin
from .._recorder import sources, suspects, unseen
from .._text import call_sites, layout
from .._text.layout import Code, Part
from . import sources_message

_MOST_SUSPECTS_SHOWN = 6
_OR_UNSEEN = (
    "If that looks innocent, suspect what ran just before it, which may have gone unrecorded. "
    "watch(sync=True) makes sure."
)
_TOO_OLD = "The faulting launch may be older than the recorder's memory."
_IN_A_GRAPH = (
    "One of the graph's tensors may now hold an index that is out of range. Or it may have been "
    "freed since the capture, as a graph keeps only the addresses of its tensors."
)
_PIN_IT_DOWN = "To pin it down, run it again inside `with cudadbg.watch(sync=True):`."


def _line(launch: core.RecordedLaunch) -> Frame | None:
    """Gives the line that stands for it in a list."""
    frames = [line.frame for line in sources.written_at(launch)]
    return next(iter(frames + [origin.user_frame for origin in suspects.origins(launch)]), None)


def _brief(launch: core.RecordedLaunch) -> str:
    place = call_sites.place(line) if (line := _line(launch)) else "native code"
    place = f"backward of {place}" if sources.forward_line(launch) else place
    return f"{place} ({sources_message.what(launch).partition('<')[0]})"


def _in_full(launch: core.RecordedLaunch) -> Code:
    origins = suspects.origins(launch)
    sites = [call_sites.call_site(origin).text for origin in origins]
    what = f"{'kernel' if launch.is_kernel else 'call'} {sources_message.what(launch)}"
    if launch.in_backward:
        what += ", in the backward pass"
        caller = _origin.from_stack(launch.backward_call)
        if caller and len(origins) == 1 and caller.user_frame != origins[0].user_frame:
            what += f" started at {call_sites.place_and_source(caller)}"
    nowhere = (
        f"a thread that was running {'none of your own' if launch.stack else 'no Python'} code"
    )
    return Code("\n".join([*(sites or [nowhere]), what]))


def _lines_of(launches: Iterable[core.RecordedLaunch]) -> set[Frame]:
    origins = [origin for launch in launches for origin in suspects.origins(launch)]
    return {frame for origin in origins for frame in (origin.frame, origin.user_frame)}


def _briefs(launches: Iterable[core.RecordedLaunch]) -> str:
    briefs = list(map(_brief, launches))
    return ("; " if any(", " in brief for brief in briefs) else ", ").join(briefs)


def _several(found: core.Attribution) -> list[Part]:
    if found.unmarked:
        lead = "This driver gives no progress markers, so any launch since the last wait may be it:"
    elif len(found.suspects) == 1 and not found.suspects[0].other_backward_call:
        lead = "This launch was unfinished, and may be it:"
    else:
        lead = "These launches were all unfinished, and any of them may be it:"
    by_place = {_brief(launch): launch for launch in found.suspects}
    shown = list(by_place.values())[:_MOST_SUSPECTS_SHOWN]
    more = len(by_place) - len(shown)
    parts: list[Part] = [lead]
    named = _lines_of(shown)
    for launch in shown:
        parts += [_in_full(launch), *sources_message.lines_behind(launch, named)]
        named |= {line.frame for line in sources.fused_from(launch)}
    return [*parts, Code(f"and {more} more; see this error's .candidates") if more else None]


def _before(found: core.Attribution) -> str | None:
    if len(found.suspects) != 1:
        return None
    earlier = found.earlier
    # These reports list lines of their own, and a loop would bring the same ones again.
    if (fused := sources.fused_from(found.suspects[0])) or found.graph:
        named = _lines_of(found.suspects) | {line.frame for line in fused}
        by_line = {_line(launch): launch for launch in reversed(earlier)}
        earlier = tuple(x for x in earlier if by_line[_line(x)] is x and _line(x) not in named)
    return f"Launched just before it: {_briefs(earlier)}" if earlier else None


def _one(found: core.Attribution, culprit: core.RecordedLaunch) -> list[Part]:
    lead = "Launched by:" if found.certainty == "exact" else "Most likely launched by:"
    return [
        lead,
        _in_full(culprit),
        *sources_message.lines_behind(culprit, _lines_of([culprit])),
    ]


def unseen_libraries(names: Sequence[str], suspect: str = "any of those") -> str:
    have, their = ("has", "its") if len(names) == 1 else ("have", "their")
    return (
        f"{', '.join(names)} {have} also used the GPU. The recorder cannot see {their} launches, "
        f"and {suspect} may be it."
    )


def _unseen(found: core.Attribution) -> str | None:
    is_proven = found.certainty == "exact"
    # A graph may hold such launches too.
    if is_proven and (not found.graph or sources_message.only_launch(found.graph)):
        return None
    return unseen_libraries(unseen.at_work()) if found.has_unseen_library else None


def _beside_a_started_launch(found: core.Attribution) -> str:
    if not found.has_unseen_library:
        return _OR_UNSEEN
    libraries = unseen_libraries(unseen.at_work(), "one on another stream")
    return f"{libraries} watch(sync=True) makes sure."


def _around_a_graph(found: core.Attribution, graph: core.GraphWindow) -> list[Part]:
    parts: list[Part] = []
    if culprit := suspects.culprit(found):
        parts = [*_one(found, culprit), _before(found)]
    elif found.overwritten:
        parts = [_TOO_OLD]
    elif found.suspects:
        parts = [*_several(found), _before(found)]
    if graph.has_unseen_replay:
        parts.append("A CUDA graph was running, and the line that replayed it was not recorded.")
    named = set() if found.overwritten else _lines_of(found.suspects[:_MOST_SUSPECTS_SHOWN])
    return [*parts, *sources_message.in_graph(graph, named), _unseen(found)]


def _blame(found: core.Attribution, alive_at: Origin | None) -> list[Part]:
    if found.graph:
        return _around_a_graph(found, found.graph)
    if culprit := suspects.culprit(found):
        is_likely = found.certainty == "likely"
        doubts = [_before(found), _beside_a_started_launch(found)] if is_likely else []
        return [*_one(found, culprit), *doubts]
    if found.overwritten:
        return [_TOO_OLD, _unseen(found), _PIN_IT_DOWN]
    if found.suspects:
        return [*_several(found), _before(found), _unseen(found), _PIN_IT_DOWN]
    if earlier := _briefs(found.earlier):
        return [
            "No recorded launch was running, so the fault probably came from one that the recorder "
            "did not see: a library that links CUDA statically, or work outside watch().",
            _unseen(found),
            f"The last launches that finished: {earlier}",
        ]
    since = "at some point since this process started using the GPU"
    if alive_at:
        since = f"after {call_sites.place_and_source(alive_at)}, where the GPU still worked"
    return [
        f"It happened {since}.",
        _unseen(found),
        "To get the line that launched it, call cudadbg.watch() at the start of the next run.",
    ]


def blame(found: core.Attribution, alive_at: Origin | None, *, is_explained: bool) -> list[Part]:
    """Once the fault is explained, it leaves out the innocent neighbours and the ways to search."""
    parts = _blame(found, alive_at)
    searching = (_before(found), _OR_UNSEEN, _PIN_IT_DOWN, *sources_message.NEXT_STEPS)
    return [part for part in parts if not (is_explained and part in searching)]


def meaning(code: int, found: core.Attribution) -> str:
    """Says what such a fault usually means, for the guilty kernel if that is known."""
    culprit = suspects.culprit(found)
    if found.graph and found.graph.launch_count:
        inner = sources_message.only_launch(found.graph) if culprit else None
        advice = asserts.kernel_advice(core.demangle(inner.name), code) if inner else None
        if code in (error_codes.ILLEGAL_ADDRESS, error_codes.ASSERT):
            return advice or _IN_A_GRAPH
    advice = asserts.kernel_advice(core.demangle(culprit.name), code) if culprit else None
    return advice or error_codes.fatal(code).meaning


def launched_by(origin: Origin, certainty: Certainty) -> str:
    lead = "Launched by" if certainty == "exact" else "Most likely launched by"
    return f"{lead} {call_sites.place_and_source(origin)}."


def in_brief(fault: DeviceFault, relation: str) -> str:
    """Names the fault and its line, for a reminder. `relation` is as in "launched by"."""
    title = error_codes.fatal(fault.code or 0).title
    if fault.origin:
        doubt = "" if fault.certainty == "exact" else "most likely "
        return f"{title}, {doubt}{relation} {call_sites.place(fault.origin.user_frame)}"
    if fault.noticed_at:
        return f"{title}, noticed at {call_sites.place(fault.noticed_at.user_frame)}"
    return title


def failed_check(check: CheckError | None) -> list[Part]:
    if check and check.op:
        lead = "A guard had already found a bad value, which probably explains it:"
        return [lead, Code(str(check)), "Inside a CUDA graph, this op's guard can only report."]
    lead = "A deferred check had already failed, which probably explains it:"
    advice = "A deferred check only reports. safe_targets and safe_indices also protect the GPU."
    return [lead, Code(str(check)), advice] if check else []


def noticing(first: Origin | None, culprit: Origin | None, noticer: str | None) -> list[Part]:
    here = _origin.here() if noticer else None
    lines: list[Part] = []
    if first and first != culprit and not (here and first.frame == here.frame):
        lines.append(f"Noticed later at {call_sites.place_and_source(first)}.")
    if noticer:
        at = f" at {call_sites.place_and_source(here)}" if here else ""
        lines.append(f"This {noticer}{at} only noticed the fault: it came from earlier GPU work.")
    return lines


def gpu_unavailable(error: core.DriverError, noticer: str) -> GpuUnavailable:
    if error.call == "dlopen":
        return GpuUnavailable(
            "This array says that it is on a GPU, but no NVIDIA driver (libcuda.so.1) was found."
        )
    failure = f"{error.call} returned {core.error_name(error.code) or 'an error'} ({error.code})"
    advice = error_codes.DRIVER_ADVICE.get(error.code, error_codes.UNKNOWN_DRIVER_ADVICE)
    if error.code == error_codes.NOT_INITIALIZED:
        advice = (
            "CUDA has not been started in this process. If it was forked from one that used the "
            "GPU, start it with multiprocessing's 'spawn' method instead."
        )
    text = layout.Message(f"The {noticer} could not use cuda:{error.device}: {failure}", (advice,))
    return GpuUnavailable(text, origin=_origin.here(), code=error.code)

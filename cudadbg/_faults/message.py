"""The text of a DeviceFault, whose wording follows its certainty, and of GpuUnavailable."""

from .. import _origin
from .._catalog import asserts, error_codes
from .._errors.types import Certainty, CheckError, DeviceFault, GpuUnavailable
from .._native import core
from .._origin import Origin
from .._recorder import suspects
from .._text import call_sites, kernel_names, layout
from .._text.layout import Code, Part

_MOST_SUSPECTS_SHOWN = 6
_OR_UNSEEN = (
    "If that looks innocent, suspect what ran just before it, which may have gone unrecorded. "
    "watch(sync=True) makes sure."
)
_PIN_IT_DOWN = "To pin it down, run it again inside `with cudadbg.watch(sync=True):`."


def _what(launch: core.RecordedLaunch) -> str:
    if not launch.is_kernel:
        return launch.name
    return kernel_names.shorten(launch.name) if launch.name else "(name not known)"


def _brief(launch: core.RecordedLaunch) -> str:
    origins = suspects.origins(launch)
    place = call_sites.place(origins[0].user_frame) if origins else "native code"
    return f"{place} ({_what(launch).partition('<')[0]})"


def _in_full(launch: core.RecordedLaunch) -> Code:
    origins = suspects.origins(launch)
    sites = [call_sites.call_site(origin).text for origin in origins]
    what = f"{'kernel' if launch.is_kernel else 'call'} {_what(launch)}"
    if launch.in_backward:
        what += ", in the backward pass"
        caller = _origin.from_stack(launch.backward_call)
        if caller and len(origins) == 1 and caller.user_frame != origins[0].user_frame:
            what += f" started at {call_sites.place_and_source(caller)}"
    return Code("\n".join([*(sites or ["a thread that was running no Python code"]), what]))


def _several(found: core.Attribution) -> list[Part]:
    if found.unmarked:
        lead = "This driver gives no progress markers, so any launch since the last wait may be it:"
    else:
        lead = "These launches were all unfinished, and any of them may be it:"
    by_place = {_brief(launch): launch for launch in found.suspects}
    shown = list(by_place.values())[:_MOST_SUSPECTS_SHOWN]
    more = len(by_place) - len(shown)
    rest = Code(f"and {more} more; see this error's .candidates") if more else None
    return [lead, *map(_in_full, shown), rest, _PIN_IT_DOWN]


def blame(found: core.Attribution, alive_at: Origin | None) -> list[Part]:
    briefs = list(map(_brief, found.earlier))
    earlier = ("; " if any(", " in brief for brief in briefs) else ", ").join(briefs)
    if culprit := suspects.culprit(found):
        if found.certainty == "exact":
            return ["Launched by:", _in_full(culprit)]
        before = earlier and f"Launched just before it: {earlier}"
        return ["Most likely launched by:", _in_full(culprit), before, _OR_UNSEEN]
    if found.overwritten:
        return ["The faulting launch may be older than the recorder's memory.", _PIN_IT_DOWN]
    if found.suspects:
        return _several(found)
    if earlier:
        return [
            "No recorded launch was running, so the fault probably came from one that the recorder "
            "did not see: a library that links CUDA statically, or work outside watch().",
            f"The last launches that finished: {earlier}",
        ]
    since = "at some point since this process started using the GPU"
    if alive_at:
        since = f"after {call_sites.place_and_source(alive_at)}, where the GPU still worked"
    return [
        f"It happened {since}.",
        "To get the line that launched it, call cudadbg.watch() at the start of the next run.",
    ]


def meaning(code: int, found: core.Attribution) -> str:
    """Says what such a fault usually means, for the guilty kernel if that is known."""
    culprit = suspects.culprit(found)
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

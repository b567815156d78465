"""The text of a DeviceFault. Its wording follows the certainty."""

from .. import _origin
from .._catalog import asserts, error_codes
from .._errors.types import CheckError
from .._native import core
from .._origin import Origin
from .._recorder.suspects import Evidence, Launch
from .._text import kernel_names, layout

_MOST_SUSPECTS_SHOWN = 6
_OR_UNSEEN = (
    "If that looks innocent, suspect what ran just before it, which may have gone unrecorded. "
    "watch(sync=True) makes sure."
)
_PIN_IT_DOWN = "To pin it down, run it again inside `with cudadbg.watch(sync=True):`."


def _what(launch: Launch) -> str:
    if not launch.has(core.LAUNCH_IS_KERNEL):
        return launch.name
    return kernel_names.shorten(launch.name) if launch.name else "(name not known)"


def _brief(launch: Launch) -> str:
    origins = launch.origins()
    place = layout.place(origins[0].user_frame) if origins else "native code"
    return f"{place} ({_what(launch).partition('<')[0]})"


def _in_full(launch: Launch) -> str:
    origins = launch.origins()
    sites = [layout.call_site(origin) for origin in origins]
    lines = sites or ["  a thread that was running no Python code"]
    kind = "kernel" if launch.has(core.LAUNCH_IS_KERNEL) else "call"
    lines.append(f"  {kind} {_what(launch)}")
    if launch.has(core.LAUNCH_IN_BACKWARD):
        lines[-1] += ", in the backward pass"
        caller = _origin.from_stack(launch.backward_stacks[0])
        if caller and len(origins) == 1 and caller.user_frame != origins[0].user_frame:
            lines[-1] += f" started at {layout.place_and_source(caller)}"
    return "\n".join(lines)


def _several(evidence: Evidence) -> list[str | None]:
    if evidence.unmarked:
        lead = "This driver gives no progress markers, so any launch since the last wait may be it:"
    else:
        lead = "These launches were all unfinished, and any of them may be it:"
    by_place = {_brief(launch): launch for launch in evidence.suspects}
    shown = list(by_place.values())[:_MOST_SUSPECTS_SHOWN]
    more = len(by_place) - len(shown)
    rest = f"  and {more} more; see this error's .candidates" if more else None
    return [lead, *map(_in_full, shown), rest, _PIN_IT_DOWN]


def _blame(evidence: Evidence, alive_at: Origin | None) -> list[str | None]:
    briefs = list(map(_brief, evidence.earlier))
    earlier = ("; " if any(", " in brief for brief in briefs) else ", ").join(briefs)
    if culprit := evidence.culprit:
        if evidence.certainty == "exact":
            return ["Launched by:", _in_full(culprit)]
        before = earlier and f"Launched just before it: {earlier}"
        return ["Most likely launched by:", _in_full(culprit), before, _OR_UNSEEN]
    if evidence.overwritten:
        return ["The faulting launch may be older than the recorder's memory.", _PIN_IT_DOWN]
    if evidence.suspects:
        return _several(evidence)
    if earlier:
        return [
            "No recorded launch was running, so the fault probably came from one that the recorder "
            "did not see: a library that links CUDA statically, or work outside watch().",
            f"The last launches that finished: {earlier}",
        ]
    since = "at some point since this process started using the GPU"
    if alive_at:
        since = f"after {layout.place_and_source(alive_at)}, where the GPU still worked"
    return [
        f"It happened {since}.",
        "To get the line that launched it, call cudadbg.watch() at the start of the next run.",
    ]


def cause(code: int, evidence: Evidence, alive_at: Origin | None) -> list[str | None]:
    """Where the fault came from. The last line says what that usually means."""
    culprit = evidence.culprit
    meaning = culprit and asserts.kernel_advice(kernel_names.demangle(culprit.name), code)
    return [*_blame(evidence, alive_at), meaning or error_codes.sticky(code).meaning]


def failed_check(check: CheckError) -> list[str | None]:
    return [
        "A deferred check had already failed, which probably explains it:",
        layout.indent(str(check)),
        "A deferred check only reports. safe_targets and safe_indices also protect the GPU.",
    ]


def noticing(first: Origin | None, culprit: Origin | None, noticer: str | None) -> list[str | None]:
    here = _origin.here() if noticer else None
    lines: list[str | None] = []
    if first and first != culprit and not (here and first.frame == here.frame):
        lines.append(f"Noticed later at {layout.place_and_source(first)}.")
    if noticer:
        at = f" at {layout.place_and_source(here)}" if here else ""
        lines.append(f"This {noticer}{at} only noticed the fault: it came from earlier GPU work.")
    return lines

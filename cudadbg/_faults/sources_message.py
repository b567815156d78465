"""The part of a DeviceFault's text that looks inside a graph, a fused kernel or backward."""

import re
from collections.abc import Iterable

from .. import _origin
from .._catalog import asserts
from .._native import core
from .._origin import Frame, Origin
from .._recorder import sources, suspects
from .._text import call_sites, kernel_names
from .._text.layout import Code, Part

_MOST_LINES = 8
_MOST_KERNELS_A_LINE = 2
_INSTALLED_IN = re.compile(r".*/(site|dist)-packages/")
_INSIDE = "Inside the replayed CUDA graph"
_BACKWARD_OF = "It belongs to the backward pass of:"
_NARROW_IT = (
    "To narrow it to one kernel, run again with cudadbg.watch(sync=True) called before the graph "
    "is captured."
)
_ASK_THE_DRIVER = (
    "To have the driver print the kernel's name, run again with these variables set:",
    Code(
        "CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1 CUDA_COREDUMP_SHOW_PROGRESS=1 "
        "CUDA_COREDUMP_GENERATION_FLAGS=skip_global_memory"
    ),
)
NEXT_STEPS = (_NARROW_IT, *_ASK_THE_DRIVER)


def what(launch: core.RecordedLaunch) -> str:
    """Names the kernel, or the library's function."""
    if not launch.is_kernel:
        return launch.name
    return kernel_names.shorten(launch.name) if launch.name else "(name not known)"


def _place(frame: Frame) -> str:
    """Starts a library's path at its package, as a list would repeat the rest on every row."""
    return _INSTALLED_IN.sub("", call_sites.place(frame))


def _quoted(frame: Frame | None) -> str:
    if frame is None:
        return "native code"
    return f"{_place(frame)}, `{frame.source}`" if frame.source else _place(frame)


def _listing(rows: list[str]) -> Code | None:
    shown = rows if len(rows) == _MOST_LINES + 1 else rows[:_MOST_LINES]
    if more := len(rows) - len(shown):
        shown.append(f"and {more} more lines; see this error's .sources")
    return Code("\n".join(shown)) if shown else None


def _writers(launch: core.RecordedLaunch) -> tuple[Origin, ...]:
    return sources.written_at(launch) or tuple(suspects.origins(launch))


def _kernels_by_line(launches: Iterable[core.RecordedLaunch]) -> dict[Frame | None, list[str]]:
    """A fused kernel is named only beside the first of its lines."""
    found: dict[Frame | None, list[str]] = {}
    for launch in sources.distinct(launches):
        first, *rest = [line.frame for line in _writers(launch)] or (None,)
        names, name = found.setdefault(first, []), what(launch).partition("<")[0]
        name += " in backward" * bool(sources.forward_line(launch))
        names += [name] * (name not in names)
        found.update({frame: [] for frame in rest if frame not in found})
    return found


def _takes_no_index(launch: core.RecordedLaunch) -> bool:
    return not (launch.is_kernel and asserts.cause_by_kernel(core.demangle(launch.name)))


def _row(frame: Frame | None, names: list[str]) -> str:
    shown = names[:_MOST_KERNELS_A_LINE] + ["..."] * (len(names) > _MOST_KERNELS_A_LINE)
    return f"{_quoted(frame)} ({', '.join(shown)})" if names else _quoted(frame)


def lines_behind(launch: core.RecordedLaunch, named: set[Frame]) -> list[Part]:
    """Lists the lines behind a compiled or backward launch, but for those in `named`."""
    if forward := sources.forward_line(launch):
        site = call_sites.call_site(forward)
        is_repeated = site in map(call_sites.call_site, suspects.origins(launch))
        return [] if is_repeated else [_BACKWARD_OF, site]
    frames = dict.fromkeys(line.frame for line in sources.fused_from(launch))
    is_replay = "GraphLaunch" in launch.name  # its lines are listed with the graph
    if not frames and not is_replay and _origin.generated_caller(_origin.frames_of(launch.stack)):
        return ["torch.compile made it, but its source lines could not be told for certain."]
    listing = _listing([_quoted(frame) for frame in frames if frame not in named])
    also = " also" if named & frames.keys() else ""
    return [f"torch.compile{also} made it from:", listing] if listing else []


def only_launch(graph: core.GraphWindow | None) -> core.RecordedLaunch | None:
    is_known = graph and len(graph.suspects) == 1 and not (graph.nearby or graph.has_gaps)
    return graph.suspects[0] if graph and is_known else None


def _lead(graph: core.GraphWindow) -> str:
    count = len(graph.suspects)
    if not count:
        return "no recorded launch was running. It had stopped beside the work of:"
    if count == 1:
        [launch] = graph.suspects
        claim = "it was most likely" if only_launch(graph) else "it may be"
        relation = "in the backward pass of" if sources.forward_line(launch) else "from"
        return f"{claim} the {'kernel' if launch.is_kernel else 'call'} {what(launch)}, {relation}:"
    if count < graph.launch_count:
        return f"any of {count} of the {graph.launch_count} launches may be it, from:"
    return f"any of the {count} launches may be it, from:"


def _window(graph: core.GraphWindow, named: set[Frame]) -> list[Part]:
    launches = sources.distinct(graph.suspects or graph.nearby)
    by_line = _kernels_by_line(launches)
    if len(by_line) > _MOST_LINES:  # the list will be cut
        by_line = _kernels_by_line(sorted(launches, key=_takes_no_index))
    rows = [
        _row(frame, [] if len(graph.suspects) == 1 else names)
        for frame, names in by_line.items()
        if frame not in named
    ]
    rows += ["the line above"] * bool(named & by_line.keys())
    before = [
        _place(frame)
        for frame, names in _kernels_by_line(graph.nearby).items()
        if frame and names and frame not in by_line and frame not in named
    ]
    # In a library's model, the rows show none of the user's own lines.
    callers = {line.user_frame for launch in launches for line in _writers(launch)}
    outer = [_quoted(frame) for frame in callers if frame not in by_line and frame not in named]
    return [
        f"{_INSIDE}, {_lead(graph)}",
        _listing(rows),
        f"That code was called from {outer[0]}." if len(outer) == 1 else None,
        f"Captured just before: {', '.join(before)}" if before else None,
    ]


def in_graph(graph: core.GraphWindow, named: set[Frame]) -> list[Part]:
    """Gives the window, its doubts and the next step. It repeats no line that is in `named`."""
    if not graph.launch_count:
        return [
            "The graph's capture was not recorded. To see inside the graph, call cudadbg.watch() "
            "before it is captured. If you did, a library that the recorder cannot see filled it."
        ]
    parts = _window(graph, named)
    if graph.has_gaps:
        parts.append("The graph also holds work that was not recorded, and that may be it.")
    if graph.has_unusable_markers:
        parts.append(
            "How far the replay got is not known: copies of the graph may have run at once, or it "
            "was used to update a graph that was captured with other settings."
        )
    if only_launch(graph):
        return parts
    return [*parts, _NARROW_IT] if graph.can_be_narrowed else [*parts, *_ASK_THE_DRIVER]

"""The part of a DeviceFault's text that looks inside a graph or a fused kernel."""

from collections.abc import Iterable

from .._native import core
from .._origin import Frame, Origin
from .._recorder import sources, suspects
from .._text import call_sites, kernel_names
from .._text.layout import Code, Part

_MOST_LINES = 8
_MOST_KERNELS_A_LINE = 3
_INSIDE = "Inside the replayed CUDA graph"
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


def what(launch: core.RecordedLaunch) -> str:
    """Names the kernel, or the library's function."""
    if not launch.is_kernel:
        return launch.name
    return kernel_names.shorten(launch.name) if launch.name else "(name not known)"


def _quoted(frame: Frame | None) -> str:
    if frame is None:
        return "native code"
    return (
        f"{call_sites.place(frame)}, `{frame.source}`" if frame.source else call_sites.place(frame)
    )


def _listing(rows: list[str]) -> Code | None:
    shown = rows if len(rows) == _MOST_LINES + 1 else rows[:_MOST_LINES]
    if more := len(rows) - len(shown):
        shown.append(f"and {more} more lines; see this error's .sources")
    return Code("\n".join(shown)) if shown else None


def _writers(launch: core.RecordedLaunch) -> tuple[Origin, ...]:
    return sources.fused_from(launch) or tuple(suspects.origins(launch))


def _kernels_by_line(launches: Iterable[core.RecordedLaunch]) -> dict[Frame | None, list[str]]:
    found: dict[Frame | None, list[str]] = {}
    for launch in sources.distinct(launches):
        name = what(launch).partition("<")[0]
        frames: list[Frame | None] = [line.frame for line in _writers(launch)]
        for frame in frames or [None]:
            names = found.setdefault(frame, [])
            names += [name] * (name not in names)
    return found


def _row(frame: Frame | None, names: list[str]) -> str:
    shown = names[:_MOST_KERNELS_A_LINE] + ["..."] * (len(names) > _MOST_KERNELS_A_LINE)
    return f"{_quoted(frame)} ({', '.join(shown)})"


def in_fused_kernel(launch: core.RecordedLaunch, named: set[Frame]) -> list[Part]:
    """Lists the lines behind a compiled launch, but for those in `named`."""
    frames = dict.fromkeys(line.frame for line in sources.fused_from(launch))
    listing = _listing([_quoted(frame) for frame in frames if frame not in named])
    also = " also" if named & frames.keys() else ""
    return [f"torch.compile{also} made it from:", listing] if listing else []


def only_launch(graph: core.GraphWindow | None) -> core.RecordedLaunch | None:
    is_known = graph and len(graph.suspects) == 1 and not (graph.nearby or graph.has_gaps)
    return graph.suspects[0] if graph and is_known else None


def _window(graph: core.GraphWindow, named: set[Frame]) -> list[Part]:
    launches = graph.suspects or graph.nearby
    if not graph.suspects:
        lead = "no recorded launch was running. It had stopped beside the work of:"
    elif launch := only_launch(graph):
        kind = "kernel" if launch.is_kernel else "call"
        lead = f"it was most likely the {kind} {what(launch)}, from:"
    elif len(launches) < graph.launch_count:
        lead = f"any of {len(launches)} of the {graph.launch_count} launches may be it, from:"
    else:
        lead = f"any of the {len(launches)} launches may be it, from:"
    by_line = _kernels_by_line(launches)
    rows = [
        _quoted(frame) if only_launch(graph) else _row(frame, names)
        for frame, names in by_line.items()
        if frame not in named
    ]
    if same := [name for frame in named for name in by_line.get(frame, ())]:
        rows.append("the line above" + ("" if only_launch(graph) else f" ({', '.join(same)})"))
    before = [
        call_sites.place(frame)
        for frame in _kernels_by_line(graph.nearby)
        if frame and frame not in by_line and frame not in named
    ]
    # In a library's model, the rows show none of the user's own lines.
    callers = {
        line.user_frame for launch in sources.distinct(launches) for line in _writers(launch)
    }
    outer = sorted(map(_quoted, callers - by_line.keys() - named))
    return [
        f"{_INSIDE}, {lead}",
        _listing(rows),
        f"That code was called from {outer[0]}." if len(outer) == 1 else None,
        f"Captured just before: {', '.join(before)}" if before else None,
    ]


def in_graph(graph: core.GraphWindow, named: set[Frame]) -> list[Part]:
    """Gives the window, its doubts and the next step. It repeats no line that is in `named`."""
    if not graph.launch_count:
        return [
            "The graph's capture was not recorded. To see inside the graph, call cudadbg.watch() "
            "before it is captured."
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

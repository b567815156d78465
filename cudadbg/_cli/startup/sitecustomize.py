"""Starts watch() in each Python process below `cudadbg run`.

Any Python that the program starts runs this file, so it keeps to syntax that all of them know, and
does nothing in one that has no cudadbg.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_ABOVE_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def _run_hidden_sitecustomize(later):
    # type: (list[str]) -> None
    """Runs the sitecustomize that this one hides, as Python runs only the first on its path."""
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        module = module_from_spec(spec)
        if getattr(sys.modules.get("sitecustomize"), "__dict__", None) is globals():
            sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


def _watch():
    # type: () -> None
    from importlib.machinery import PathFinder
    from importlib.util import find_spec, module_from_spec

    if "cudadbg" not in sys.modules and os.environ.get("CUDADBG_RUN_PREFIX") == sys.prefix:
        # The launcher's own copy, which it may have found in a folder that is not on this path.
        spec = PathFinder.find_spec("cudadbg", [_ABOVE_PACKAGE])
        if spec is not None and spec.loader is not None:
            sys.modules["cudadbg"] = module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules["cudadbg"])
            except BaseException:
                del sys.modules["cudadbg"]
                raise
    if "cudadbg" in sys.modules or find_spec("cudadbg") is not None:
        from cudadbg._watch.inherited import watch_as_told

        watch_as_told()


def _say(text):
    # type: (str) -> None
    """Writes past sys.stderr's buffer, where text that a full disk refused would fail the exit."""
    try:  # noqa: SIM105  # contextlib is slow to import
        os.write(2, text.encode("ascii", "backslashreplace"))
    except OSError:
        pass


def _start():
    # type: () -> None
    ours = [entry for entry in sys.path if os.path.abspath(entry) == _HERE]
    later = sys.path[sys.path.index(ours[0]) :] if ours else []
    sys.path[:] = [entry for entry in sys.path if entry not in ours]
    try:
        _run_hidden_sitecustomize([entry for entry in later if entry not in ours])
    finally:
        try:
            _watch()
        except Exception as error:
            _say("cudadbg: this Python process is not watched: " + repr(error) + "\n")


if sys.version_info[0] >= 3:  # noqa: UP036  # any Python may run this
    _start()

"""Every change that cudadbg makes to other modules. docs/internals/patches.md shows this table."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Literal

from .._torch import internals
from . import notices
from .lifecycle import Action

# The first four end when watch() no longer needs them.
Lifetime = Literal["watching", "guarding", "recording", "reporting", "for good", "in isolated()"]

ALL: "list[Patch]" = []


class Patch:
    """One change to `target`, which is "module:attribute". Making it twice does nothing."""

    def __init__(self, target: str, lifetime: Lifetime, purpose: str) -> None:
        self.target, self.lifetime, self.purpose = target, lifetime, purpose
        self.is_installed = False
        self.is_wanted = False  # differs while it must stay in someone else's chain of wrappers
        self.remove: Action | None = None
        ALL.append(self)

    def install(self, add: Action, remove: Action | None = None) -> None:
        """Calls `add`, and says so if the target has gone. `remove` gives False if it must stay."""
        self.is_wanted = True
        if not self.is_installed:
            self.is_installed = True
            with self._saying_if_gone():
                add()
                self.remove = remove

    def wrap(self, wrapper: Callable[..., object], owner: object = None) -> None:
        """Replaces the target by a call of wrapper(original, ...), if its module is loaded."""
        module, _, path = self.target.partition(":")
        *holders, name = path.split(".")
        self.is_wanted = True
        if self.is_installed or (owner is None and sys.modules.get(module) is None):
            return
        with self._saying_if_gone():
            if owner is None:
                owner = functools.reduce(getattr, holders, sys.modules[module])
            original = getattr(owner, name)
            ours: Callable[..., object] = functools.partial(wrapper, original)
            if isinstance(owner, type):  # only a function becomes a method
                ours = functools.wraps(original)(lambda *args, **kw: wrapper(original, *args, **kw))

            def remove() -> bool:
                if is_outermost := getattr(owner, name) is ours:  # or it stays in another's chain
                    setattr(owner, name, original)
                return is_outermost

            self.install(lambda: setattr(owner, name, ours), remove)

    @contextlib.contextmanager
    def _saying_if_gone(self) -> Iterator[None]:
        try:
            yield
        except AttributeError as error:
            notices.say_once(f"cannot {self.purpose}, as {self.target} has changed ({error}).")


def undo(lifetime: Lifetime) -> None:
    for patch in (patch for patch in ALL if patch.lifetime == lifetime):
        patch.is_wanted = False
        if patch.remove and patch.remove() is not False:
            patch.is_installed, patch.remove = False, None


MAIN_EXCEPTHOOK = Patch("sys:excepthook", "watching", "explain an uncaught error")
THREAD_EXCEPTHOOK = Patch("threading:excepthook", "watching", "explain a thread's uncaught error")
AFTER_CELL = Patch("IPython:InteractiveShell.events", "watching", "show a cell's error as a card")
CELL_TRACEBACK = Patch("IPython:InteractiveShell._showtraceback", "watching", "shorten a traceback")
EXTENSION_LOAD = Patch("_imp:create_dynamic", "recording", "record a new extension's launches")
CTYPES_LOAD = Patch("ctypes:_dlopen", "recording", "record a new library's launches")
BACKWARD = Patch(internals.RUN_BACKWARD, "recording", "tie a launch to its backward() call")
TRITON_LAUNCH = Patch("triton:knobs.runtime", "recording", "record Triton's kernels")
SET_SIGNAL = Patch("_signal:signal", "reporting", "report a signal that the program handles")
SET_GROUP = Patch(internals.SET_DEFAULT_GROUP, "reporting", "learn this process's rank")
CHILD_START = Patch("multiprocessing.process:BaseProcess._bootstrap", "reporting", "report a child")
ATEN_KERNELS = Patch("torch:ops.aten", "guarding", "guard the ops")
FIND_KERNEL = Patch(
    internals.FIND_KERNEL, "guarding", "keep a guard that an override falls back on"
)
REGISTER_KERNEL = Patch(internals.REGISTER_KERNEL, "guarding", "make room for another override")
COMPILE_START = Patch(internals.DYNAMO, "for good", "say that compiled kernels go unguarded")
NEW_OPTIMIZER = Patch(internals.SET_UP_OPTIMIZER, "for good", "learn that the program trains")
OPTIMIZER_STEP = Patch("torch.optim:Optimizer.step", "for good", "stop a step after a bad value")
SCALER_UNSCALE = Patch("torch.amp:GradScaler.unscale_", "for good", "stop a scaled step in time")
SCALER_STEP = Patch("torch.amp:GradScaler.step", "for good", "stop a scaled step in time")
GRAPH_END = Patch("torch.cuda:CUDAGraph.capture_end", "for good", "learn what a graph holds")
GRAPH_REPLAY = Patch(internals.GRAPH_REPLAY, "for good", "raise a replay's failure")
IMMEDIATE_EXIT = Patch("os:_exit", "for good", "report a failed check that nobody collected")
WORKER_PICKLES = Patch(
    "multiprocessing.reduction:ForkingPickler", "in isolated()", "pickle a cell's code"
)
PROGRESS_BARS = Patch("tqdm.notebook:tqdm", "in isolated()", "draw progress bars as text")

"""Finding the module behind a failed guard. Nothing is tracked until then, so this may be slow."""

import gc
import inspect
import sys
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from torch.nn import Embedding, EmbeddingBag, Module

from .._native import core
from .._origin import RawStack
from .._torch import internals


class Paths(NamedTuple):
    """Paths as named_modules() gives them. The outermost module goes by the name of its class."""

    module: str | None = None
    tensor: str | None = None  # the parameter or buffer that was asked for, if the module has it


def _is_built_module(candidate: object) -> bool:
    # isinstance() would consult __class__, which on a proxy can run any code.
    return issubclass(type(candidate), Module) and all(
        table in vars(candidate) for table in internals.MODULE_TABLES
    )


def _attribute(module: Module, tensor_id: int) -> str | None:
    held = [
        *Module.named_parameters(module, recurse=False),
        *Module.named_buffers(module, recurse=False),
    ]
    return next((name for name, tensor in held if id(tensor) == tensor_id), None)


def _paths(module: Module, roots: Iterable[Module], tensor_id: int) -> Paths:
    """Names the module under the first of `roots` that holds it."""
    paths = (path for root in roots for path, part in root.named_modules() if part is module)
    path = next(paths, "") or type(module).__name__
    attribute = _attribute(module, tensor_id)
    return Paths(path, attribute and f"{path}.{attribute}")


def running(tensor_id: int) -> Paths:
    """Names the innermost module whose method is running in this thread."""
    chain: list[Module] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            candidate = frame.f_locals.get("self")
            if _is_built_module(candidate):
                chain.append(candidate)  # type: ignore[arg-type]
        frame = frame.f_back
    return _paths(chain[0], reversed(chain), tensor_id) if chain else Paths()


def _runs_at(module: Module, frame: core.StackFrame) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or code.co_filename != frame.filename:
        return False
    return any(number == frame.lineno for _, _, number in code.co_lines())


def search(tensor_id: int, stack: RawStack) -> Paths:
    """Names the module of a deferred check, whose frames are gone.

    It is the live one that holds the tensor, or else the one whose forward() is innermost on the
    stack, if all of those have one path.
    """
    forwards = [frame for frame in stack if frame.function == "forward"]
    if not forwards:
        return Paths()
    alive: list[Module] = list(filter(_is_built_module, gc.get_objects()))
    running = [module for module in alive if _runs_at(module, forwards[-1])]
    # A tied weight has several holders. One whose code was running comes first, then a table.
    holders = [module for module in running + alive if _attribute(module, tensor_id)]
    holders.sort(key=lambda m: (m not in running, not isinstance(m, Embedding | EmbeddingBag)))
    children = {id(child) for module in alive for child in Module.children(module)}
    roots = [module for module in alive if id(module) not in children]
    # Of several models that share the module, prefer the one that was called.
    roots.sort(key=lambda root: not _runs_at(root, forwards[0]))
    found = (_paths(module, roots, tensor_id) for module in holders[:1] or running)
    first = next(found, Paths())
    return first if all(paths == first for paths in found) else Paths()

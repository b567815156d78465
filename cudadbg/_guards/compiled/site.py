"""What a check in compiled code knows of its op. As text, it is part of the code that is cached."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._checks.compiled_calls import Call
from ..._native import core
from ..._origin import RawStack
from ..._recorder.inductor_files import parse_trace


class Site(NamedTuple):
    op: str  # CheckError.op
    called: str  # the function that the program called
    trace: list[tuple[str, int, str]]  # outermost first
    modules: list[tuple[str, str]]  # how the traced function reaches each, and its class
    dim: int = 0
    low: int | None = 0  # None if negatives wrap
    exempt: int | None = None
    text: str = ""  # of an assert
    changes_inputs: bool = False  # the graph has tensors of the program's to update in place

    def encode(self) -> str:
        return json.dumps(self)


def describe(op: str, meta: dict[str, Any]) -> Site:
    """Reads an FX node's metadata. A node in backward has that of its forward op."""
    calls = meta.get("source_fn_stack") or meta.get("fwd_source_fn_stack") or [("", None)]
    modules = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
    return Site(
        op,
        re.sub(r"_\d+$", "", calls[-1][0]),
        [place[:3] for place in parse_trace(meta.get("stack_trace"))],
        [(path, getattr(kind, "__name__", "")) for path, kind in modules.values()],
    )


@functools.lru_cache(maxsize=4096)
def decode(text: str) -> tuple[Site, RawStack]:
    site = Site(*json.loads(text))
    return site, tuple(core.StackFrame((*frame, -1, -1, -1)) for frame in site.trace)


class Facts(NamedTuple):
    """CheckSpec.facts, for a guard in compiled code. It holds no tensor."""

    site: Site
    sizes: Sequence[int]  # of what sets the bound
    owner: int  # the id() of that
    passed: Sequence[int]  # the operand's shape, as the program passed it
    row: int  # its rows' length, if they were checked without their padding, or else 0
    call: Call | None  # the one that waits for this check
    stops_the_call: bool

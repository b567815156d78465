"""An autograd graph as a list of forward ops, with the values that can still be seen in it."""

import functools
import heapq
import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._origin import Origin
from ..._recorder import forward_lines
from ..._torch import internals
from . import reads
from .torch_values import Reader, history

# PyTorch 2.14 frees nodes by recursion once Python has seen them. A longer chain can crash it.
DEEPEST = 10_000

# What ops call their operands. The other tensors that a node saves are results and scratch space.
_OPERANDS = re.compile(
    r"self|other|input\d?|mat\d?|vec\d?|batch\d|tensors?\d?|x\d|(pos_)?weight|bias|target|exponent"
    r"|query|key|value|attn_(bias|mask)|grid|src|source|[hc]x|log_probs|end|running_(mean|var)"
)
_WRITERS = re.compile("CopySlices|Index(Put|Fill)|(Masked)?Fill|Where|Scatter|Cat")


class Op:
    """One node. An op refers only to earlier ops, so that no cycle keeps a tensor alive."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.edges = node.next_functions  # first: it raises for a node that has gone
        self.kind: str = re.sub(r"Backward\w*$", "", type(node).__name__)
        self.is_custom = isinstance(node, internals.private.function_context)
        self.leaf: Tensor | None = node.variable if self.kind == "AccumulateGrad" else None
        self.number = -1 if self.leaf is not None else internals.sequence_number(node)
        self.inputs: list[Value] = []  # those that autograd follows
        self.saved: dict[str, Tensor] = {}
        self.untracked: list[tuple[str, Tensor]] = []  # saved operands that it does not follow
        self.has_lost_tensors = False

    @functools.cached_property
    def origin(self) -> Origin | None:
        return forward_lines.origin_of(self.node)

    @functools.cached_property
    def outputs(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        try:
            return internals.outputs_of_node(self.node) or [((), torch.float32)]
        except RuntimeError:  # a nested tensor has no shape
            return [((), torch.float32)]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs[0][0]

    @property
    def dtype(self) -> torch.dtype:
        return self.outputs[0][1]

    @functools.cached_property
    def line(self) -> str:
        """Gives the source of the innermost line that ran it, if that is known."""
        return self.origin.stack[-1].source if self.origin and self.origin.stack else ""

    @functools.cached_property
    def added_number(self) -> float | None:
        """Bounds the number that a sum took. Only its line shows that this was no tensor."""
        is_sum = self.kind in ("Add", "Sub", "Rsub") and len(self.inputs) == 1
        return reads.largest_added_number(self.line) if is_sum else None

    @functools.cached_property
    def writes_non_finite(self) -> bool:
        """Whether it takes a value that autograd does not keep, and its line has NaN or +inf."""
        is_sum = self.kind in ("Add", "Sub", "Rsub") and len(self.inputs) == 1
        return (is_sum or bool(_WRITERS.fullmatch(self.kind))) and reads.spells_non_finite(
            self.line
        )

    @property
    def has_unseen_operand(self) -> bool:
        """Whether it took what may be a tensor that autograd neither follows nor has kept."""
        is_missing = len(self.edges) - len(self.inputs) > len(self.untracked)
        return is_missing and self.added_number is None and not self.writes_non_finite

    @property
    def is_many(self) -> bool:
        """Whether it stands for a whole stretch of the program."""
        return self.kind in ("CompiledFunction", "CheckpointFunction") or "Graph" in self.kind

    def setting(self, name: str) -> Any:
        return None if self.is_custom else internals.saved_setting(self.node, name)


Value = tuple[Op, int]  # an op, and which of its results


def size_of(value: Value) -> int:
    outputs = value[0].outputs
    return math.prod(outputs[min(value[1], len(outputs) - 1)][0])


class Graph:
    def __init__(self, result: Tensor, live: Iterable[Tensor], reader: Reader) -> None:
        """Takes in what `result` was computed from. The `live` tensors may show more values."""
        last = Op(history(result))
        self._ops, self.result = {id(last.node): last}, (last, result.output_nr)
        self.ops: list[Op] = []  # as they ran
        self.values: dict[Value, Tensor] = {}
        self.leaves: list[Tensor] = []
        # The newest op comes next, so that its depth is that of the longest way to it.
        waiting, depths = [(-last.number, id(last), last)], {last: 0}
        while waiting and depths[waiting[0][-1]] < DEEPEST and not reader.is_half_time():
            self.ops.append(op := heapq.heappop(waiting)[-1])
            for node, place in (edge for edge in op.edges if edge[0] is not None):
                if (source := self._ops.get(id(node))) is None:
                    self._ops[id(node)] = source = Op(node)
                    if source.leaf is None:
                        heapq.heappush(waiting, (-source.number, id(source), source))
                    else:
                        self.leaves.append(self.values.setdefault((source, 0), source.leaf))
                depths[source] = max(depths.get(source, 0), depths[op] + 1)
                op.inputs.append((source, place))
            self._take_saved(op)
        self.ops.reverse()
        self.left_out = {op for *_, op in waiting}  # with all that came before them
        for tensor in (*live, result):
            self._note(tensor)

    @property
    def is_spent(self) -> bool:
        """Whether backward seems to have run, which frees what was saved."""
        return any(op.has_lost_tensors for op in self.ops) and not any(op.saved for op in self.ops)

    def _note(self, tensor: Tensor) -> None:
        if op := self._ops.get(id(history(tensor))):
            self.values.setdefault((op, tensor.output_nr), tensor)

    def _take_saved(self, op: Op) -> None:
        saved, is_all = internals.saved_tensors(op.node)
        op.saved, op.has_lost_tensors = dict(saved), not is_all
        for name, tensor in saved:
            if tensor.requires_grad:
                self._note(tensor)
            # In training, a batch norm writes its running statistics and does not read them.
            elif name.startswith("running_") and op.setting("training"):
                continue
            elif not op.is_custom and _OPERANDS.fullmatch(name):
                op.untracked.append((name, tensor))

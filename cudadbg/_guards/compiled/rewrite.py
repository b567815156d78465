"""The pass, which guards one of Inductor's graphs after PyTorch has broken its ops up.

Each index gets a clamp, which Inductor fuses into the kernel that reads it, and a check that only
reports. A write that can reach the program's own tensors does nothing if its index is bad.
"""

import operator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..._torch import internals
from .. import outcomes, table
from . import indices, nodes, operands, ops, site, uses
from .nodes import Builder, value
from .operands import Operand
from .uses import Use

aten = torch.ops.aten

_OPS = {
    overload.partition(".")[0].strip("_"): guard.op
    for guard in table.GUARDS
    for overload in guard.overloads.split()
} | {"embedding_dense_backward": "embedding"}
# PyTorch breaks these up before it notes which op a node came from.
_KNOWN_BY_CALL = ("multi_margin_loss", "multilabel_margin_loss")


class Role(NamedTuple):
    """What the graph itself does not show."""

    is_backward: bool
    written_back: int  # this many of its first outputs are copied into the program's tensors
    may_be_captured: bool


def _op_of(node: Node) -> str | None:
    """Names the table's op that the node is part of. Any other op makes its own indices."""
    called = site.describe("", node.meta).called
    if called in _KNOWN_BY_CALL:
        return called
    return _OPS.get(nodes.op_name(node.meta.get("original_aten") or node.target).strip("_"))


def _feeding_inputs(graph: Graph, role: Role) -> set[Node]:
    """Finds the nodes whose results end up in a tensor that the program passed in."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    (outputs,) = graph.output_node().args
    listed = outputs if isinstance(outputs, list | tuple) else [outputs]
    written = [each for each in listed[: role.written_back] if isinstance(each, Node)]
    return nodes.ancestors([*copies, *written])


class _Rewriter:
    def __init__(self, graph: Graph, role: Role) -> None:
        self._role = role
        self._feeding_inputs = _feeding_inputs(graph, role)
        self._checks: dict[object, Node] = {}
        inputs = graph.find_nodes(op="placeholder")
        self._on_gpu = [each for each in inputs if getattr(value(each), "is_cuda", False)]

    def guard(self, node: Node) -> None:
        if nodes.name(node) == "_assert_async":
            self._replace_assert(node)
        elif (found := uses.of(node)) and (op := _op_of(node)):
            self._guard_uses(node, op, found)

    def _replace_assert(self, node: Node) -> None:
        if value(node.args[0]).is_cuda:
            builder = Builder(node)
            self._check(builder, operands.of_assert(builder))
            node.graph.erase_node(node)

    def _guard_uses(self, node: Node, op: str, found: list[Use]) -> None:
        builder, clamped = Builder(node), []
        feeds_inputs = node in self._feeding_inputs
        for use in found:
            size = operands.extent(value(node.args[0]), use.dim)
            if operands.always_fits(node, use, size):
                continue
            limit = size if isinstance(size, int) else builder.size(node.args[0], use.dim)  # type: ignore[arg-type]
            low = builder.compute(operator.neg, limit) if use.wraps else 0
            high = builder.compute(operator.sub, limit, 1)
            index = use.index
            if self._is_worth_checking(node, use):
                # Were the call to go on, it would store what it made of a replaced value.
                at_once = feeds_inputs and not uses.writes(node) and not self._role.may_be_captured
                operand = operands.of_use(builder, op, use, limit)
                check = self._check(builder, operand, at_once=at_once)
                if check.target is ops.check_at_once:
                    after = builder.call(aten.mul.Tensor, check, 0)
                    index = builder.call(aten.add.Tensor, index, after)
            floored = builder.call(aten.clamp_min.default, index, low)
            safe = builder.call(aten.clamp_max.default, floored, high)
            _replace_index(node, use, safe)
            clamped.append((use.index, safe))
        if clamped and feeds_inputs and uses.writes(node):
            _write_only_if(builder, _are_all_equal(builder, clamped))

    def _is_worth_checking(self, node: Node, use: Use) -> bool:
        """Autograd's own backward uses an index that forward has checked, or that PyTorch made."""
        is_recomputed = node.meta.get("partitioner_tag") == "is_forward"
        if not self._role.is_backward or ("source_fn_stack" in node.meta and not is_recomputed):
            return True
        labels = indices.labels(use.index)
        source = indices.unshaped(labels[0] if labels else use.index)
        if is_recomputed or indices.is_ranking(source):
            return False
        if not use.wraps and internals.lowering_wraps("gather"):
            return True  # forward may have wrapped a negative, which its scatter cannot
        # A saved tensor of the program's may have been overwritten since.
        return source.op == "placeholder" and indices.made_by(source) != "arange"

    def _check(self, builder: Builder, operand: Operand, *, at_once: bool = False) -> Node:
        """Adds the check, unless the same values have had it."""
        values, place = indices.stored(operand.values), operand.site
        key = (values, str(value(operand.size)), place.low, place.exempt)
        if key not in self._checks or (at_once and self._checks[key].target is ops.check):
            text = place._replace(changes_inputs=bool(self._feeding_inputs)).encode()
            source = operand.source
            owner = source if source and source.op == "placeholder" else None
            sizes = builder.shape(source) if source else []
            values, row = indices.unpadded(values, place.exempt, builder) or (values, 0)
            rule = (operand.size, owner, sizes, builder.shape(operand.values), row, text)
            device = value(builder.node.args[0]).device
            anchor = next((each for each in self._on_gpu if value(each).device == device), None)
            if anchor and place.exempt is None and (steps := indices.as_steps(values, builder)):
                self._checks[key] = builder.call(ops.check_steps, anchor, *steps, *rule)
            else:
                op = ops.check_at_once if at_once else ops.check
                self._checks[key] = builder.call(op, values, *rule)
        return self._checks[key]


def _replace_index(node: Node, use: Use, safe: Node) -> None:
    if use.item is None:
        node.update_arg(use.place, safe)
    else:
        listed = list(node.args[use.place])  # type: ignore[arg-type]
        listed[use.item] = safe
        node.update_arg(use.place, listed)


def _are_all_equal(builder: Builder, pairs: list[tuple[Node, Node]]) -> Node:
    """Gives a scalar. For all but a few values, it takes a small kernel of its own."""
    differs = None
    for first, second in pairs:
        here = builder.call(aten.any.default, builder.call(aten.ne.Tensor, first, second))
        differs = here if differs is None else builder.call(aten.logical_or.default, differs, here)
    return builder.call(aten.logical_not.default, differs)


def _write_only_if(builder: Builder, is_good: Node) -> None:
    """A clamp alone would send the write to the first or last row."""
    node, target = builder.node, builder.node.args[0]
    if nodes.name(node) not in uses.SUBSCRIPT_WRITES:
        # Inductor does these on a copy, and the choice is fused into copying that back.
        write = builder.call(node.target, *node.args, **node.kwargs)  # type: ignore[arg-type]
        node.replace_all_uses_with(builder.call(aten.where.self, is_good, write, target))
        node.graph.erase_node(node)
        return
    _, subscripts, new, *_ = node.args
    kind = {"dtype": value(target).dtype, "device": value(target).device}
    if value(new).device != kind["device"]:  # as a number is, in x[index] = 1
        new = operands.on_device(builder, new, kind["device"])  # type: ignore[arg-type]
    if nodes.argument(node, 3, "accumulate"):
        old = builder.call(aten.full.default, [], 0, **kind)
    else:
        old = builder.call(internals.private.unsafe_index, target, subscripts)
    # For a type that Triton lacks, Inductor runs PyTorch's own ops in place of its lowerings.
    choose = aten.where.self if internals.private.runs_in_aten(node) else ops.new_or_old
    node.update_arg(2, builder.call(choose, is_good, new, old))


def guard(graph: Graph, role: Role) -> None:
    rewriter = _Rewriter(graph, role)
    for node in list(graph.nodes):
        arguments = node.args
        try:
            rewriter.guard(node)
        except Exception as error:  # it must not stop a program from compiling
            node.args = arguments
            outcomes.announce_bug(f"{node.target} in compiled code", repr(error))

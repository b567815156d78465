"""Reading and adding the nodes of an FX graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._torch.internals import private

Size = int | torch.SymInt

# What a new node takes from the one that it serves, so that it has that node's line and stream.
_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "from_node",
    "original_aten",
    "custom",
)


def value(argument: Any) -> Any:
    """Gives a node's fake tensor or symbolic number. A constant is its own value."""
    return argument.meta.get("val") if isinstance(argument, Node) else argument


def op_name(op: object) -> str:
    """Gives an op's name without its namespace or overload, or "" for anything else."""
    return getattr(getattr(op, "overloadpacket", None), "__name__", "")


def name(node: Node) -> str:
    """Names the op, if it is one of PyTorch's own."""
    if node.target is torch.ops.aten.view.dtype:
        return "view_dtype"  # unlike any other view, it changes the values
    is_pytorchs = getattr(node.target, "namespace", None) in ("aten", "prims")
    return op_name(node.target) if is_pytorchs else ""


def argument(node: Node, place: int, keyword: str, default: object = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(keyword, default)


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def stream_of(node: Node) -> object:
    return node.meta.get("custom", {}).get("stream")


def is_certain(claim: bool | torch.SymBool) -> bool:
    """Whether it holds for every size. Asking in any other way would make the code recompile."""
    return statically_known_true(claim)


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """Gives the nodes, and all that they are computed from."""
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _evaluate(node: Node) -> None:
    assert callable(node.target)
    args, kwargs = torch.fx.map_arg(node.args, value), torch.fx.map_arg(node.kwargs, value)
    with private.inductor_state.fake_mode, private.python_dispatcher():
        node.meta["val"] = node.target(*args, **kwargs)


def move_to_gpu(graph: Graph) -> None:
    """Runs Inductor's next pass early, which moves a host arange to the GPU that uses it."""
    before = {node: node.kwargs.get("device") for node in graph.nodes}
    private.sort_graph(graph)
    private.move_constructors(graph)
    moved: set[Node] = set()
    for node in graph.nodes:
        is_affected = node.kwargs.get("device") != before.get(node) or moved & {
            *node.all_input_nodes
        }
        if is_affected and getattr(value(node), "is_cpu", False):
            _evaluate(node)
            moved.add(node)


class Builder:
    """Adds nodes just before `node`, on its behalf."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.graph: Graph = node.graph

    def call(self, target: Callable[..., object], *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(self.node):
            new = self.graph.call_function(target, args, kwargs)
        new.meta.update({key: self.node.meta[key] for key in _INHERITED if key in self.node.meta})
        _evaluate(new)
        return new

    def compute(self, operation: Callable[..., Any], *numbers: Node | int) -> Node | int:
        """Does arithmetic on sizes: now if they are constants, and otherwise when the code runs."""
        is_constant = not any(isinstance(number, Node) for number in numbers)
        return operation(*numbers) if is_constant else self.call(operation, *numbers)

    def size(self, tensor: Node, dim: int) -> Node | int:
        size = value(tensor).shape[dim]
        if isinstance(size, int):
            return size
        # Any further use of a computed tensor can make Inductor store it, so an input is better.
        for node in self.graph.find_nodes(op="placeholder"):
            if isinstance(given := value(node), torch.SymInt) and is_certain(given == size):
                return node  # type: ignore[no-any-return]
        return self.call(torch.ops.aten.sym_size.int, tensor, dim)

    def shape(self, tensor: Node) -> list[Node | int]:
        return [self.size(tensor, dim) for dim in range(value(tensor).dim())]

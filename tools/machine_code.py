"""Assembles PTX for one GPU, and finds the loops in the machine code."""

import dataclasses
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import toolkit

_RESOURCES = re.compile(
    r"Function properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
    r".*?Used (\d+) registers",
    re.S,
)
_LABEL_OR_INSTRUCTION = re.compile(r"^(\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", re.M)


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    stack_bytes: int
    spilled_bytes: int
    loops: list[list[str]]
    """The instructions of each outermost loop, on every path through it."""


def assemble(ptx: str, gpu: str) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernels.ptx"), Path(folder, "kernels.cubin")
        source.write_text(ptx)
        report = _run("ptxas", "-v", f"-arch={gpu}", source, "-o", cubin)
        listing = _run("nvdisasm", "--print-code", cubin)
    sections = dict(re.findall(r"^\.text\.(\w+):(.*?)(?=^\.text\.|\Z)", listing, re.M | re.S))
    return [
        Kernel(name, int(registers), int(stack), int(spilled), _loops(sections[name]))
        for name, stack, spilled, registers in _RESOURCES.findall(report)
    ]


def opcode(instruction: str) -> str:
    """The instruction's name with its modifiers, such as LDG.E.128."""
    return next(word for word in instruction.split() if not word.startswith("@"))


def calls_a_function(instruction: str) -> bool:
    """For some GPUs, ptxas also leaves a long loop by a CALL, to a label."""
    return opcode(instruction).startswith("CALL") and "`(.L" not in instruction


def _run(tool: str, *arguments: str | Path) -> str:
    path = (
        toolkit.in_packages(f"nvidia/cu*/bin/{tool}")
        or toolkit.in_toolkit(f"bin/{tool}")
        or toolkit.in_packages(f"triton/backends/nvidia/bin/{tool}")
        or shutil.which(tool)
    )
    if path is None:
        raise SystemExit(f"{tool} was not found: install the test requirements, or a CUDA Toolkit.")
    done = subprocess.run([path, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{path} failed:\n{done.stderr}")
    return done.stdout + done.stderr


def _loops(section: str) -> list[list[str]]:
    """Follows the branches, since ptxas may place part of a loop far from the rest."""
    instructions: list[str] = []
    labels = {}
    for label, instruction in _LABEL_OR_INSTRUCTION.findall(section):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(instruction)
    successors = {i: _successors(i, text, labels) for i, text in enumerate(instructions)}
    predecessors: dict[int, list[int]] = {}
    for i, targets in successors.items():
        for target in targets:
            predecessors.setdefault(target, []).append(i)

    loops: list[set[int]] = []
    for i in sorted(_reachable(0, successors)):
        jumps_back = any(target <= i for target in successors[i])
        if jumps_back and not any(i in loop for loop in loops):
            loops.append(_reachable(i, successors) & _reachable(i, predecessors))
    return [[instructions[i] for i in sorted(loop)] for loop in loops if loop]


def _successors(index: int, instruction: str, labels: Mapping[str, int]) -> list[int]:
    name = opcode(instruction).split(".")[0]
    if name not in ("BRA", "CALL", "EXIT", "RET") or calls_a_function(instruction):
        return [index + 1]
    targets = [labels[label] for label in re.findall(r"`\((\.L\w+)\)", instruction)]
    is_conditional = instruction.startswith("@") or "," in instruction or ".DIV" in instruction
    return [*targets, index + 1] if is_conditional else targets


def _reachable(start: int, edges: Mapping[int, list[int]]) -> set[int]:
    """Holds `start` only if a path leads back to it."""
    seen: set[int] = set()
    waiting = list(edges.get(start, ()))
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting += edges.get(node, ())
    return seen

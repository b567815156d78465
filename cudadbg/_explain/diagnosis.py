"""Which of the errors in a log is the cause."""

import itertools
import os
import re
from typing import NamedTuple

from .._catalog import asserts
from .._text import kernel_names
from . import decode, known_messages, search
from .known_messages import ASSERT, ASSERT_LINE, OWN_REPORTS, SANITIZER, Sign, Weight
from .result import Explanation
from .search import Hit

_MOST_OTHERS = 5
_FAULT_KINDS = ("device_assert", "illegal_access")
_USUAL_OPS = ("cross_entropy", "nll_loss", "embedding", "index", "gather", "scatter")

_FILE_NAME = re.compile(r"\S{1,4096}\.(log|txt|out|err|ipynb)")
_SOURCE = re.compile(r"([\w.-]{1,80}\.(?:cuh?|h|hpp|cpp|py)):\d+:")
_CONDITION = re.compile(r"Assertion ?(.{0,400}?) ?failed")
_SANITIZED_KERNEL = re.compile(r"=\s*at (?:0x\w+ in )?(\S.{0,300}?)(?:\+0x|===|$)")
_REPORTED_KERNEL = re.compile(r"aunched by:.*? (?:kernel|call) (\w+)")

_FIND_THE_LINE = (
    "To get the line and the value, run it again with `cudadbg.watch()` at the top, or as "
    "`cudadbg run script.py`."
)
_FIND_THE_SAMPLE = "To find the sample with no GPU: `cudadbg.scan_targets(dataset, n_classes)`."
_FIND_THE_KERNEL = (
    "To get the line, run it again with `cudadbg.watch()` at the top, or as `cudadbg run "
    "script.py`. NVIDIA's `compute-sanitizer python script.py` names the exact access."
)
_NO_ASSERT_LINE = (
    "The kernel's own `Assertion ... failed` line would name the op, but it is not here. It goes "
    "to stderr: in Colab, Runtime > View runtime logs; in Jupyter, the server's terminal."
)
_CAPTURE_STDERR = "Errors go to stderr, so save both streams: `python train.py > log.txt 2>&1`."


class _Found(NamedTuple):
    sign: Sign
    hit: Hit


class _Detail(NamedTuple):
    """What the log says of the kernel itself."""

    cause: asserts.Cause | None
    evidence: str


def diagnose(log: decode.Log) -> Explanation:
    pieces = decode.pieces(log)
    first = next(filter(bytes.strip, pieces), None)
    if first is None:
        return Explanation("unknown", "The log is empty.", _CAPTURE_STDERR)
    hits = search.first_hits(itertools.chain([first], pieces), known_messages.PHRASES)
    ordered = sorted(hits, key=lambda hit: (hit.start, -hit.end, hit.which))
    found = [_Found(known_messages.SIGNS[hit.which], hit) for hit in ordered]
    return _explain(_without_overlaps(found)) if found else _nothing_known(log)


def _nothing_known(log: decode.Log) -> Explanation:
    if isinstance(log, str) and (_FILE_NAME.fullmatch(log) or os.path.isfile(log[:4096])):
        advice = f"To read the file, call `cudadbg.explain(pathlib.Path({log!a}))`."
        return Explanation("unknown", "This looks like a file's name, not a log.", advice)
    advice = (
        f"Give the whole log, from before the first error. {_CAPTURE_STDERR}\n"
        "`python -m cudadbg health` says whether the GPU works."
    )
    return Explanation("unknown", "No known CUDA error is in this log.", advice)


def _without_overlaps(found: list[_Found]) -> list[_Found]:
    """Drops a phrase that is only the end of a longer one."""
    kept, end = [], 0
    for each in found:
        if each.sign is ASSERT_LINE:
            kept.append(each)
        elif each.hit.end > end:
            kept.append(each)
            end = each.hit.end
    return kept


def _choose(found: list[_Found]) -> _Found:
    first = min(found, key=lambda each: each.sign.meaning.weight)
    # No error that leaves the GPU working can lead to an assert, so the program got past it.
    if first.sign.meaning.needs_restart is False:
        return next((each for each in found if each.sign.meaning is ASSERT), first)
    return first


def _assert_detail(found: list[_Found]) -> _Detail | None:
    line = next((each.hit for each in found if each.sign is ASSERT_LINE), None)
    known = next((each for each in found if each.sign.cause), None)
    if known and (line is None or known.hit.start < line.end):
        return _Detail(known.sign.cause, f"Assertion {known.sign.text} failed")
    if line is None:
        return None
    condition = _CONDITION.search(line.after)
    quoted = _printable(condition[1]) if condition else "..."
    evidence = f"Assertion {quoted} failed" if quoted else ASSERT_LINE.text
    before = line.before.rpartition("failed")[2]
    *_, source = None, *_SOURCE.finditer(before)
    if source is None:
        return _Detail(None, evidence)
    # An extension's kernel may be named like one of PyTorch's and check something else.
    is_pytorch = "aten" in before[: source.start()].lower()
    cause = asserts.cause_by_kernel(before[source.start() :]) if is_pytorch else None
    return _Detail(cause, f"{source[1]}: {evidence}")


def _kernel_detail(found: list[_Found]) -> _Detail | None:
    """Finds the kernel in compute-sanitizer's or cudadbg's report. Others name the wrong one."""
    for sign, hit in found:
        if sign is SANITIZER or sign in OWN_REPORTS:
            pattern = _SANITIZED_KERNEL if sign is SANITIZER else _REPORTED_KERNEL
            if kernel := pattern.search(hit.after):
                name = kernel_names.shorten(_printable(kernel[1]))
                return _Detail(asserts.cause_by_kernel(kernel[1]), f"kernel {name}")
    return None


def _printable(text: str) -> str:
    return " ".join(re.sub(r"[^ -~]|`", "", text).split())


def _explain(found: list[_Found]) -> Explanation:
    chosen = _choose(found)
    meaning = chosen.sign.meaning
    same = [each for each in found if each.sign.meaning == meaning]
    messages = [
        s.text for s, _ in same if s is not ASSERT_LINE and not (meaning is ASSERT and s.cause)
    ]
    evidence, ops, advice = messages[:1], meaning.ops, [meaning.advice]
    trusted, cause = meaning.traceback_trusted, chosen.sign.cause

    if meaning.kind in _FAULT_KINDS:
        detail = _assert_detail(same) or _kernel_detail(same)
        cause = detail.cause if detail else None
        if detail:
            evidence.insert(0, detail.evidence)
        if cause:
            ops, advice = cause.ops, [cause.advice]
        elif meaning is ASSERT and not detail:
            ops = _USUAL_OPS
            advice.append(_NO_ASSERT_LINE)
        if any(sign in OWN_REPORTS and "aunched by:" in hit.after for sign, hit in same):
            trusted = None
            advice.append("cudadbg's report in this log names the line that launched the kernel.")
        else:
            advice.append(_FIND_THE_LINE if meaning is ASSERT else _FIND_THE_KERNEL)
    if cause and cause.is_bad_label:
        advice.append(_FIND_THE_SAMPLE)

    others = [sign for sign, _ in found if sign.meaning != meaning]
    fatal = [s for s in others if s.meaning.needs_restart and s.meaning.weight <= Weight.VAGUE]
    if fatal and not meaning.needs_restart:
        advice.append("The log also has an error that ends the use of the GPU. Fix this one first.")
    also = dict.fromkeys(sign.text for sign in [*fatal, *others] if sign is not ASSERT_LINE)
    # An assert's own line has no rank, but the library call that then fails has.
    disguises = [each for each in found if each.sign.meaning.weight is Weight.DISGUISE]
    witnesses = same + disguises if meaning.kind in _FAULT_KINDS else same
    return Explanation(
        kind=meaning.kind,
        summary=meaning.headline,
        advice="\n".join(advice),
        ops=ops,
        needs_restart=True if fatal else meaning.needs_restart,
        traceback_trusted=trusted,
        rank=next((hit.rank for _, hit in witnesses if hit.rank is not None), None),
        evidence=tuple(evidence),
        also=tuple(also)[:_MOST_OTHERS],
    )

"""The wording of a failure in compiled code, which is that of the same failure in eager code."""

from ..._bad_values import pending
from ..._bad_values.spec import Wording, stack_of
from ..._checks import compiled_calls
from ..._native import core
from .. import message, module_paths, reasons, table
from ..rows import Range, Subject
from .site import Facts

_RAN_ON = (
    "The rest of the compiled code ran all the same. Its results are wrong, and so may be the "
    "tensors that it updates in place."
)
# For the ops that have no plain row.
_SUBJECTS = {
    "one_hot": Subject("input", reasons.one_hot),
    "masked_scatter": Subject("mask", reasons.source_size),
    "multilabel_margin_loss": Subject("target", reasons.label_lists),
}


def _row(op: str) -> Range:
    return next(guard.ranges[0] for guard in table.GUARDS if guard.op == op)


def _as_eager(bad_value: core.BadValue, facts: Facts) -> core.BadValue:
    """Gives it the op's own bounds, which may be tighter than its compiled kernel's."""
    spec, op = bad_value.spec, facts.site.op
    if op in _SUBJECTS:
        subject, low = _SUBJECTS[op], spec.low
    else:
        row = _row(op)
        subject, low = Subject(row.operand, row.reason), spec.low if row.wraps is True else 0
    eager = core.OperandFacts((subject, facts.sizes, facts.site.dim, 0, None, None, False, False))
    position = bad_value.position
    if facts.row:
        position += position // bad_value.shape[-1] * (facts.row - bad_value.shape[-1])
    changes = {
        "position": position,
        "shape": tuple(facts.passed),
        "spec": core.CheckSpec(spec.kinds, low, spec.high, spec.exempt, op, *[None] * 3, eager),
    }
    fields = zip(bad_value.__match_args__, bad_value, strict=True)
    return core.BadValue(tuple(changes.get(name, field) for name, field in fields))


def word(bad_value: core.BadValue) -> Wording:
    facts = bad_value.spec.facts
    assert isinstance(facts, Facts)
    site, awaiter = facts.site, pending.awaiter_of(bad_value)
    is_running = awaiter and awaiter.is_awaited and compiled_calls.current()
    stack = stack_of(bad_value.spec, bad_value.stack)
    filename = site.trace[0][0] if is_running and site.trace else None
    paths = module_paths.traced(facts.owner, site.modules, stack, filename)
    if site.op == "assert":
        text = f"an assert needs it to be true: {site.text}"
        wording = Wording("condition", text, None, 1, 1, "false", site.op, paths.module)
    else:
        wording = message.describe(_as_eager(bad_value, facts), paths, site.called)
    has_run_on = site.changes_inputs and not (facts.stops_the_call and bad_value.graph is None)
    return wording._replace(aftermath=_RAN_ON if has_run_on else None)

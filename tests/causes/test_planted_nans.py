"""A NaN that is planted in a training step is found, or else lies in the window that is given."""

import collections
import re

import pytest

import cudadbg
from support import planted_nans, versions
from support.errors import failure

pytestmark = [pytest.mark.gpu, versions.needs_guards]


def holds(outer, inner):
    return outer in ("Transformer", "Cnn") or f"{inner}.".startswith(f"{outer}.")


def window_holds_the_truth(step, error):
    """Whether the planted op runs between the two places that the message gives."""
    text = str(error)
    ends = re.findall(r"(?:between|and) [^,\n]+?(?:, in (\S+),)? at:\n.*, line (\d+),", text)
    (first, last) = ((int(line), module or error.born_in) for module, line in ends)
    places = step.places()
    start = places.index(first)
    return (step.line, step.module) in places[start : len(places) - places[::-1].index(last)]


@pytest.mark.slow
def test_the_line_or_the_window_holds_the_true_one():
    tally = collections.Counter()
    with cudadbg.watch():
        for seed in range(planted_nans.COUNT):
            step = planted_nans.make(seed)
            error = failure(cudadbg.CheckError, cudadbg.check_finite, step.loss())
            if step.kind == "input":
                assert f"came in with the input data: step.inputs[{step.row}, " in str(error)
                assert (error.born_at, error.born_in) == (None, None)
            elif step.kind == "weight":
                assert "The weights were already NaN" in str(error)
                assert (error.born_at, error.born_in) == (None, step.module)
            elif error.born_at:
                assert error.born_at.filename == planted_nans.__file__
                assert (error.born_at.lineno, error.born_in) == (step.line, step.module), step
            else:
                assert window_holds_the_truth(step, error), (step, str(error))
                assert holds(error.born_in, step.module), (step, str(error))
            assert ("float16" in str(error)) == (step.kind == "float16 overflow"), str(error)
            assert ("trace_nan" in str(error)) == bool(step.line and not error.born_at), str(error)
            tally[step.kind, "line" if error.born_at else "window" if step.line else "named"] += 1
            tally["exact module"] += bool(step.line) and error.born_in == step.module
    print(tally)
    assert tally["log", "line"] and not tally["log", "window"]


@pytest.mark.slow
def test_after_backward_the_window_is_wider_but_still_true():
    with cudadbg.watch():
        for seed in range(planted_nans.COUNT // 2):
            step = planted_nans.make(seed)
            loss = step.loss()
            loss.backward()
            error = failure(cudadbg.CheckError, cudadbg.check_finite, loss)
            if step.line:
                assert error.born_at is None and "trace_nan" in str(error)
                assert window_holds_the_truth(step, error), (step, str(error))
            elif step.kind == "weight":
                assert error.born_in == step.module
            else:
                assert "input data" in str(error) and "step.inputs[" in str(error)

"""The line that plain watch(checks=False) blames for a fault deep in a busy queue."""

import time

import pytest

from hardware import blame, processes
from support import SIMULATED


@pytest.mark.gpu
@pytest.mark.child
@pytest.mark.parametrize("kind", blame.KINDS)
def test_the_guilty_line_is_a_candidate(kind):
    from hardware import blame_trials

    facts = blame_trials.trial(kind)
    report = facts.get("report")
    assert facts["verdict"] != "no fault"
    assert facts["code"] == (710 if kind.startswith("bad_") else 700), report
    assert facts["among_candidates"] and facts["certainty"] != "exact", report
    if SIMULATED:  # whether a real GPU lets markers through is what tools/hardware measures
        assert (facts["verdict"], facts["certainty"]) == ("right", "likely"), report


@pytest.mark.simulator
@pytest.mark.usefixtures("late_faults")
def test_the_measurement_shows_a_wrong_line_when_markers_overshoot():
    import cudasim

    env = cudasim.environment(overshoot=2)
    env["PYTHONPATH"] += f":{processes.environment()['PYTHONPATH']}"
    kinds, result = ("bad_label", "absent", "far_write"), {}
    for addition in blame.run(kinds, 2, env, time.monotonic() + 300):
        result |= addition
    assert (result["status"], result["trials_cut"]) == ("failed", 0), result
    assert result["tally"]["all"]["verdict"] == {"wrong": 4, "failed": 2}, result
    assert result["tally"]["absent"] == {"verdict": {"failed": 2}}
    for trial in result["trials"]:
        if trial["kind"] == "bad_label":
            assert "F.cross_entropy" in trial["guilty"] and trial["guilty"] in trial["candidates"]
            assert trial["reported"].endswith("y = y * 0.5") and trial["certainty"] == "likely"

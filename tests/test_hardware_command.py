"""The hardware command and its experiments, against a simulator whose answers are known."""

import io
import json
import os
import time

import pytest

from hardware import command, experiments, outcomes
from support import ROOT, children, faults

EXPERIMENTS = {each.trial: each for each in experiments.EXPERIMENTS}


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    """measure(trial, *variants, **simulator_settings) -> each variant's summary, of one trial."""
    import cudasim

    files = experiments.prepare(tmp_path_factory.mktemp("kernels"), 90)

    def measure(trial, *variants, **settings):
        experiment = EXPERIMENTS[trial]
        experiment = experiment._replace(variants=variants or experiment.variants)
        env = children.environment(cudasim.environment(capability=90, **settings), **files)
        result = experiments.run(experiment, env, time.monotonic() + 120, trials=1)
        assert result["trials_cut"] == result["trials_failed"] == 0, result
        return result["results"]

    return measure


@pytest.mark.simulator
def test_the_first_experiment_measures_the_overshoot(measure):
    results = measure("fault", overshoot=2)
    assert results.keys() == faults.CODES.keys()
    for kind, result in results.items():
        assert result["overshoot"] == {"2": 1}
        assert result["error"] == result["idle_query_after_wait"] == {str(faults.CODES[kind]): 1}
        assert result["marker_before_fault_visible"] == {"True": 1}
        assert result["registered_memory_intact"] == {"True": 1}
        assert result["allocated_memory_intact"] == {"True": 1}
    assert measure("fault", "bad_store")["bad_store"]["overshoot"] == {"0": 1}


@pytest.mark.simulator
def test_experiments_tell_their_variants_apart(measure):
    def true_for(trial, fact):
        return {name for name, result in measure(trial).items() if result[fact] == {"True": 1}}

    relaxed = {"relaxed same-thread", "relaxed other-thread"}
    assert true_for("probe_in_capture", "capture_intact") == relaxed
    assert true_for("launch_blocking", "blocking") == {"at-start=1", "after-load=1"}
    assert measure("stream_writes")["all"]["landed_in_second_replay"] == {"True": 1}
    assert measure("stream_writes", stream_writes=False)["all"]["write"] == {"801": 1}
    assert measure("jit")["all"]["load_checks"] == {"0": 1}


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("trial", "variants", "last_fact"),
    [
        ("marker_cost", (), "device_us_stream_write"),
        ("stall", (), "kernel_had_ended"),
        ("assert_text", (), "text_after_wait"),
        ("xid", ("bad_store",), "nvml_wait"),
        ("other_stream", ("bad_store",), "steps_after_fault"),
    ],
)
def test_the_other_experiments_run_through(measure, trial, variants, last_fact):
    assert all(last_fact in result for result in measure(trial, *variants).values())


def test_trials_that_are_cut_or_fail_are_counted():
    fault = EXPERIMENTS["fault"]
    assert experiments.run(fault, os.environ, time.monotonic())["trials_cut"] == 6 * 20
    broken = experiments.run(experiments.Experiment("absent", ()), None, time.monotonic() + 60)
    assert (broken["trials_cut"], broken["trials_failed"]) == (0, 1)


def test_a_stage_is_stopped_at_its_deadline():
    stage = command.execute(["-c", "import time; time.sleep(600)"], time.monotonic() + 0.1)
    assert stage["status"] == command.CUT


def test_a_test_without_an_outcome_is_recorded_as_cut():
    entries = [
        {"collected": ["a", "b", "c"]},
        {"test": "a", "outcome": "passed"},
        {"test": "b", "outcome": "passed"},
        {"test": "b", "outcome": "failed", "detail": "in teardown"},
    ]
    log = io.StringIO("".join(json.dumps(entry) + "\n" for entry in entries) + '{"test": "c", "ou')
    summary = outcomes.summarise(log)
    assert (summary["passed"], summary["cut"]) == (1, ["c"])
    assert summary["failed"] == {"b": "in teardown"}


@pytest.mark.simulator
def test_a_rehearsal_is_labelled_simulated(tmp_path):
    test = f"{__file__}::{test_a_test_without_an_outcome_is_recorded_as_cut.__name__}"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    # Building would replace the extension under the other tests.
    skips = ["--skip=build", "--skip=experiments", "--skip=benchmarks"]
    done = children.python(ROOT / "tools/hardware", *skips, test, env=env | {"OUT": str(tmp_path)})
    assert done.returncode == 0, done.stdout + done.stderr
    assert os.listdir(tmp_path) == ["hardware-results.json"]
    results = json.loads((tmp_path / "hardware-results.json").read_text())
    assert results["label"] == "simulated"
    assert (results["tests"]["collected"], results["tests"]["passed"]) == (1, 1)
    assert results["build"]["status"] == "skipped on request"

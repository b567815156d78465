"""The hardware command's experiments, against a simulator whose answers are known."""

import time
import types

import pytest

from hardware import experiments, processes
from support import children, faults

EXPERIMENTS = {each.trial: each for each in experiments.EXPERIMENTS}


def soon_enough():
    return time.monotonic() + children.TIMEOUT


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    """measure(trial, *variants, **simulator_settings) -> each variant's summary, of one trial."""
    import cudasim

    files = experiments.prepare(tmp_path_factory.mktemp("kernels"), 90, soon_enough())

    def measure(trial, *variants, **settings):
        experiment = EXPERIMENTS[trial]
        experiment = experiment._replace(variants=variants or experiment.variants)
        env = children.environment(cudasim.environment(capability=90, **settings), **files)
        *_, result = experiments.run(experiment, env, soon_enough(), trials=1)
        assert result["trials_cut"] == result["trials_failed"] == 0, result
        return result["results"]

    return measure


@pytest.mark.simulator
@pytest.mark.usefixtures("late_faults")
def test_the_first_experiment_measures_the_overshoot(measure):
    results = measure("fault", overshoot=2)
    assert results.keys() == faults.CODES.keys()
    for kind, result in results.items():
        assert result["overshoot"] == {"2": 1}
        assert result["error"] == result["idle_query_after_wait"] == {str(faults.CODES[kind]): 1}
        assert result["marker_before_fault_visible"] == {"True": 1}
        assert result["registered_memory_intact"] == {"True": 1}
        assert result["allocated_memory_intact"] == {"True": 1}
    on_an_older_driver = measure("fault", "bad_store", driver_version=12080)
    assert on_an_older_driver["bad_store"]["overshoot"] == {"0": 1}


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
def test_a_dead_context_refuses_some_calls_and_not_others(measure):
    result = measure("dead_context", "bad_assert")["bad_assert"]
    assert (result["cuCtxGetId"], result["cuStreamQuery"]) == ({"0": 1}, {"710": 1})


@pytest.mark.simulator
@pytest.mark.parametrize(("early_faults", "code"), [(False, "0"), (True, "700")])
def test_a_launch_is_seen_to_notice_a_fault_or_not(measure, early_faults, code):
    (result,) = measure(
        "first_call", "bad_store cuLaunchKernel", early_faults=early_faults
    ).values()
    assert (result["code"], result["error"]) == ({code: 1}, {"700": 1})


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
    env = processes.environment()
    (cut,) = experiments.run(EXPERIMENTS["fault"], env, time.monotonic())
    assert (cut["trials_cut"], cut["trials"]) == (6 * 20, [])
    *_, broken = experiments.run(experiments.Experiment("absent", ()), env, soon_enough())
    assert (broken["trials_cut"], broken["trials_failed"]) == (0, 1)


@pytest.mark.simulator
def test_an_experiment_that_hangs_costs_only_itself():
    hanging = experiments.Experiment("hold_open", (), ("600",), share=0, least=0.2)
    options = types.SimpleNamespace(capability=80, trials=1)
    result = {}
    for addition in experiments.stage(
        [hanging, EXPERIMENTS["stream_writes"]], options, soon_enough()
    ):
        result |= addition
    assert result["status"] == processes.CUT
    assert result["experiments"]["hold_open"]["trials_cut"] == 1
    assert result["experiments"]["stream_writes"]["results"]["all"]["landed"] == {"True": 1}

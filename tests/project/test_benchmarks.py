"""The benchmark harness. Nothing here judges a time."""

import json
import sys

import pytest

from benchmarks import _runner
from benchmarks._harness import Figure, best_samples
from support import ROOT, children, versions


@pytest.mark.parametrize(
    ("figure", "met"),
    [
        (Figure("", 11, "peer", 10, at_most=1.1), True),
        (Figure("", 12, "peer", 10, at_most=1.1), False),
        (Figure("", 8, "peer", 10, at_least=0.9), False),
        (Figure("", 1, "peer", 0, at_most=2), False),
        (Figure("", 0, at_most=0), True),
        (Figure("", 1, at_most=0), False),
        (Figure("", 1, "peer", 10), None),
    ],
)
def test_a_target_is_judged(figure, met):
    assert figure.met is met


def test_samplers_take_turns_and_keep_their_best():
    order = []

    def sampler(name, *samples):
        remaining = iter(samples)
        return lambda: order.append(name) or next(remaining)

    assert best_samples(sampler("a", 5, 2, 9), sampler("b", 7, 8, 3), seconds=0, rounds=3) == [2, 3]
    assert "".join(order) == "abbaab"


def test_a_topic_that_runs_out_of_time_says_so():
    assert _runner.run("import_time", timeout=0)["status"].startswith("cut")


@pytest.mark.simulator
def test_the_command_labels_figures_and_measures_no_gpu_on_the_simulator():
    done = children.python("-m", "benchmarks", "--json", "launches", "gpu_checks", cwd=ROOT)
    assert done.returncode == 0, done.stderr
    launches, gpu = json.loads(done.stdout)["topics"]
    assert launches["where"] == "simulated"
    counts = {figure["name"]: figure["value"] for figure in launches["figures"]}
    assert (counts["check_targets, launches"], counts["check_targets, copies"]) == (1, 0)
    assert (gpu["status"], gpu["figures"]) == ("not measured: no GPU", [])


@pytest.mark.gpu
@pytest.mark.child
def test_the_topic_for_real_gpus_runs_through():
    from benchmarks import gpu_checks

    latency, *bandwidths = gpu_checks.measure(large_bytes=2**14, seconds=0)
    assert latency.unit == "s"
    assert all(figure.unit == "GB/s" and figure.value > 0 for figure in bandwidths)
    calls = ["check_targets", "safe_targets", "safe_targets of a slice"]
    assert [(figure.name.split(",")[0], figure.name.split()[-1]) for figure in bandwidths] == [
        (call, f"int{bits}") for bits in (64, 32, 16, 8) for call in calls
    ]


@pytest.mark.gpu
@pytest.mark.child
@versions.needs_guards
def test_a_model_whose_package_is_missing_does_not_cost_the_others():
    from benchmarks import guards_model

    sys.modules.update(dict.fromkeys(["transformers", "torchvision", "torchvision.models"]))
    names = []
    with pytest.raises(ExceptionGroup) as caught:
        names.extend(figure.name for figure in guards_model.measure(batch=1, side=4, seconds=0))
    assert names == ["launch-bound LSTM, watch()", "launch-bound LSTM, watch(defer=True)"]
    assert [type(error) for error in caught.value.exceptions] == [ModuleNotFoundError] * 2

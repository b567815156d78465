"""Builds cudadbg offline, then runs the tests, the experiments and the benchmarks on a real GPU.

Writes hardware-results.json, in $OUT if that is set.
"""

import argparse
import contextlib
import datetime
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

from benchmarks import _runner as benchmarks
from support import ROOT, SIMULATED

from . import experiments, outcomes

# The share of the budget by which each stage must end. Time that one leaves goes to the next.
ENDS = {"build": 0.25, "tests": 0.5, "experiments": 0.78, "benchmarks": 0.96}
GIVE_UP = 0.99
CUT = "cut: out of time"


def execute(arguments, deadline, env=None):
    """Runs Python, and leaves nothing that it started behind. Returns a stage's status and log."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=env, stdout=log, stderr=log, process_group=0
        )
        try:
            code = child.wait(max(deadline - time.monotonic(), 0))
            status = f"failed with status {code}" if code else "done"
        except subprocess.TimeoutExpired:
            status = CUT
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        log.seek(0)
        return {"status": status, "log": log.read()[-3000:]}


def verdict(failed, cut):
    return "failed" if failed else CUT if cut else "done"


class Run:
    """Each stage fills in its part of the results as it goes."""

    def __init__(self, path, options):
        self.path, self.options = path, options
        self.start = time.monotonic()
        self.saving = threading.Lock()
        self.results = {
            "label": "simulated" if SIMULATED else "real GPU",
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "budget_seconds": options.seconds,
            **{stage: {"status": "not reached"} for stage in ENDS},
        }

    def save(self):
        with self.saving:
            self.results["seconds"] = round(time.monotonic() - self.start, 1)
            draft = self.path.with_suffix(".draft")
            draft.write_text(json.dumps(self.results, indent=1) + "\n")
            draft.replace(self.path)

    def give_up(self):
        """A process that is stuck in the driver cannot be killed, and waiting for it never ends."""
        self.results["gave_up"] = "a stage did not stop when its time was up"
        self.save()
        os._exit(1)

    def build(self, result, deadline):
        result.update(execute(["setup.py", "--quiet", "build_ext", "--inplace"], deadline))

    def tests(self, result, deadline):
        arguments = ["-m", "pytest", "-q", "-p", "hardware.outcomes", *self.options.pytest]
        arguments.append("--continue-on-collection-errors")
        if importlib.util.find_spec("xdist"):
            workers = min(len(os.sched_getaffinity(0)), 12)
            # Small batches, so that the GPU's tests are spread over every worker.
            arguments += [f"--numprocesses={workers}", "--maxschedchunk=2"]
        with tempfile.NamedTemporaryFile("r") as log:
            env = {**os.environ, "HARDWARE_OUTCOMES": log.name, "OMP_NUM_THREADS": "1"}
            env.pop("CUDADBG_REQUIRE_SIMULATOR", None)
            paths = [env.get("PYTHONPATH"), str(ROOT / "tests")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
            result.update(execute(arguments, deadline, env))
            result.update(outcomes.summarise(log))
        if result["failed"]:
            result["status"] = "failed"

    def experiments(self, result, deadline):
        result["not_run"] = experiments.NOT_RUN
        done = result["experiments"] = {}
        with tempfile.TemporaryDirectory() as folder:
            capability = self.results["gpu"]["capability"]
            env = os.environ | experiments.prepare(folder, capability, deadline - time.monotonic())
            for each in experiments.EXPERIMENTS:
                done[each.trial] = experiments.run(each, env, deadline, self.options.trials)
                self.save()
        result["status"] = verdict(
            failed=any(each["trials_failed"] for each in done.values()),
            cut=any(each["trials_cut"] for each in done.values()),
        )

    def benchmarks(self, result, deadline):
        needs = benchmarks.topics()
        order = ["real gpu", "gpu", "host", "simulator"]
        done = result["topics"] = []
        for topic in sorted(needs, key=lambda topic: order.index(needs[topic])):
            done.append(benchmarks.run(topic, max(deadline - time.monotonic(), 0)))
            self.save()
        statuses = [topic["status"] for topic in done]
        result["status"] = verdict(any(s.startswith("failed") for s in statuses), CUT in statuses)

    def stage(self, name):
        result, began = self.results[name], time.monotonic()
        result["status"] = "running"
        self.save()
        try:
            getattr(self, name)(result, self.start + ENDS[name] * self.options.seconds)
        except subprocess.TimeoutExpired:
            result["status"] = CUT
        except Exception:  # later stages may still work, and time on a GPU is scarce
            result.update(status="failed", log=traceback.format_exc())
        result["seconds"] = round(time.monotonic() - began, 1)
        self.save()
        print(f"{name}: {result['status']} ({result['seconds']} s)", flush=True)
        return result["status"]


def _parser():
    parser = argparse.ArgumentParser(prog="tools/hardware", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="the time budget (default 300)")
    parser.add_argument(
        "--trials", type=int, default=experiments.TRIALS_PER_FAULT, help="for each kind of fault"
    )
    parser.add_argument(
        "--skip", action="append", default=[], choices=list(ENDS), help="leave a stage out"
    )
    parser.add_argument("pytest", nargs="*", help="arguments for pytest, after --")
    return parser


def main():
    """Fails if a stage does. What is only cut is recorded, and is no failure."""
    options = _parser().parse_args()
    folder = Path(os.environ.get("OUT") or ROOT).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    run = Run(folder / "hardware-results.json", options)
    watchdog = threading.Timer(GIVE_UP * options.seconds, run.give_up)
    watchdog.daemon = True
    watchdog.start()

    gpu = experiments.run_trial("device")
    if "failure" in gpu:
        return (
            f"No GPU answered ({gpu['failure']}).\n"
            "To rehearse on the simulator: python tests/sim/run.py tools/hardware"
        )
    run.results.update(gpu=gpu, machine=benchmarks.machine())
    print(f"{gpu['name']} [{run.results['label']}]", flush=True)
    for name in ENDS:
        if name in options.skip:
            run.results[name]["status"] = "skipped on request"
        elif run.stage(name) != "done" and name == "build":
            return f"{run.results[name]['log']}\nThe build did not finish. Results: {run.path}"
    run.save()
    print(f"Results: {run.path}")
    return any(run.results[name]["status"].startswith("failed") for name in ENDS)

"""Runs the experiments, the tests and the benchmarks on a real GPU, the most valuable first.

It needs no network. Each result is saved as it arrives in hardware-results.json, in $OUT if that
is set.
"""

import argparse
import contextlib
import datetime
import json
import os
import signal
import time
import traceback
from pathlib import Path

from benchmarks import _runner as benchmarks
from support import ROOT, SIMULATED

from . import budget, experiments, packages, processes
from .processes import CUT, DONE, NOT_REACHED, RUNNING, Child
from .stages import STAGES

MOST_SECONDS = 570
# The rest of the budget is for stopping the last stage.
_USABLE = 0.98
_START_SECONDS = 60
# On a fresh machine, a first import reads a cold disk and may compile every module. This does so
# while the first stage, which needs none of them, runs.
_WARM_UP = "import torch._dynamo, pytest, torchvision, transformers.models.gpt2.modeling_gpt2"
_DESCRIBE_BUILD = """
from cudadbg import _core
from hardware.processes import record
record(ptx=[line for line in _core.ptx()[0].splitlines()[:20] if line.strip("/ ")][:7])
"""


class Stopped(BaseException):
    """A signal has ended the run."""


class Run:
    """The results, which are on disk whenever a stage has added to them."""

    def __init__(self, path, options, stages=STAGES):
        self.path, self.options, self.stages = path, options, stages
        self.start = time.monotonic()
        self.deadline = self.start + _USABLE * options.seconds
        self.results = {
            "label": "simulated" if SIMULATED else "real GPU",
            "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "budget_seconds": options.seconds,
            **dict.fromkeys(("seconds", "gpu", "machine", "packages", "extension")),
            **{stage.name: {"status": NOT_REACHED} for stage in stages},
        }

    def save(self):
        self.results["seconds"] = round(time.monotonic() - self.start, 1)
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self.results, indent=1) + "\n")
        draft.replace(self.path)

    def has_extension(self):
        """Whether cudadbg imports. It may, from an earlier build, even if this one has failed."""
        if self.results["extension"] is None:
            child = Child("-c", _DESCRIBE_BUILD, seconds=_START_SECONDS)
            processes.finish(child, self.deadline)
            self.results["extension"] = {"status": child.status, **experiments.facts_of(child)}
        return self.results["extension"]["status"] == DONE

    def run_stage(self, stage, deadline):
        result, began = self.results[stage.name], time.monotonic()
        if stage.needs_build and not self.has_extension():
            result["status"] = f"not run: importing cudadbg {self.results['extension']['status']}"
            return
        result.update(status=RUNNING, cap_seconds=round(deadline - began, 1))
        self.save()
        try:
            with contextlib.closing(stage.run(self.options, deadline)) as additions:
                for addition in additions:
                    result.update(addition)
                    self.save()
        except TimeoutError:
            result["status"] = CUT
        except Exception:  # later stages may still work, and time on a GPU is scarce
            result.update(status="failed", log=traceback.format_exc())
        result["seconds"] = round(time.monotonic() - began, 1)

    def run_stages(self):
        """Returns whether any failed, or could not run."""
        wanted = [
            stage for stage in self.stages if not {stage.name, stage.kind} & self.options.skip
        ]
        for stage in set(self.stages) - set(wanted):
            self.results[stage.name]["status"] = "skipped on request"
        for stage, deadline in budget.share_out(wanted, self.deadline):
            if time.monotonic() < self.deadline:
                self.run_stage(stage, deadline)
                self.save()
            print(f"{stage.name}: {self.results[stage.name]['status']}", flush=True)
        statuses = [self.results[stage.name]["status"] for stage in wanted]
        return any(status.startswith(("failed", "not run")) for status in statuses)

    def run(self):
        """Returns the exit status, or a message."""
        self.results["packages"] = packages.survey()
        self.save()
        device = experiments.trial("device", seconds=_START_SECONDS)
        gpu = self.results["gpu"] = experiments.facts_of(processes.finish(device, self.deadline))
        if device.status != DONE:
            return (
                f"No GPU answered ({gpu.get('failure', device.status)}).\n"
                "To rehearse on the simulator: python tests/sim/run.py tools/hardware"
            )
        self.options.capability = gpu["capability"]
        self.results["machine"] = benchmarks.machine()
        print(f"{gpu['name']} [{self.results['label']}]", flush=True)
        if missing := self.results["packages"]["missing"]:
            print(f"Not installed: {', '.join(missing)}", flush=True)
        return self.run_stages()


def parse(arguments=None):
    names = sorted({name for stage in STAGES for name in (stage.name, stage.kind)})
    parser = argparse.ArgumentParser(prog="tools/hardware", description=__doc__)
    parser.add_argument(
        "--seconds",
        type=float,
        default=300,
        help=f"the time budget (default 300, at most {MOST_SECONDS})",
    )
    parser.add_argument(
        "--trials", type=int, default=experiments.TRIALS_PER_FAULT, help="for each kind of fault"
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=names,
        metavar="STAGE",
        help=f"leave out a stage, or every stage of a kind: {', '.join(names)}",
    )
    parser.add_argument("pytest", nargs="*", help="arguments for pytest, after --")
    options = parser.parse_args(arguments)
    if not 0 < options.seconds <= MOST_SECONDS:
        parser.error(
            f"--seconds must be above 0 and at most {MOST_SECONDS}, not {options.seconds:g}, so "
            "that a run ends within ten minutes. For more, run it again with --skip."
        )
    if options.trials < 1:
        parser.error(f"--trials must be at least 1, not {options.trials}.")
    options.skip = set(options.skip)
    return options


def _stop(number, frame):
    raise Stopped("the budget ran out" if number == signal.SIGALRM else signal.strsignal(number))


def main():
    """Fails if a stage does. What is only cut is recorded, and is no failure."""
    options = parse()
    folder = Path(os.environ.get("OUT") or ROOT).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    run = Run(folder / "hardware-results.json", options)
    # Children have process groups of their own, so only unwinding stops them.
    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    signal.setitimer(signal.ITIMER_REAL, options.seconds)
    background = [experiments.trial("hold_open", str(options.seconds)), Child("-c", _WARM_UP)]
    try:
        for child in background:
            child.start()
        return run.run()
    except Stopped as reason:
        run.results["stopped"] = str(reason)
        return f"Stopped: {reason}."
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        run.save()
        print(f"Results: {run.path}", flush=True)
        processes.stop(background)

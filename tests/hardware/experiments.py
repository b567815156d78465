"""Which trials answer which question; running them against a deadline; adding them up."""

import collections
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from support import ROOT, faults

TRIALS_PER_FAULT = 20
TRIAL_SECONDS = 20
KINDS = tuple(faults.CODES)


class Experiment(NamedTuple):
    trial: str  # a function in trials.py
    questions: tuple[str, ...]
    variants: tuple[str, ...] = ("",)
    repeated: bool = False  # TRIALS_PER_FAULT times
    side_by_side: bool = True  # False if another trial's start-up would spoil it


# Most important first, except that the long other_stream must not starve the short ones.
EXPERIMENTS = (
    Experiment(
        "fault",
        (
            "How many markers land after the faulting kernel? (overshoot)",
            "Do both kinds of pinned memory stay readable? (*_memory_intact)",
            "Is the marker just before the fault always visible? (marker_before_fault_visible)",
            "Does an idle stream's query see an unobserved fault, and how soon? (idle_query_*)",
        ),
        KINDS,
        repeated=True,
    ),
    Experiment(
        "probe_in_capture",
        ("Does a probe in relaxed mode leave a capture intact?",),
        tuple(f"{m} {t}-thread" for m in ("relaxed", "global") for t in ("same", "other")),
    ),
    Experiment(
        "marker_cost",
        ("What does each kind of marker cost, on the host and on the device?",),
        ("plain", "dependent"),
        side_by_side=False,
    ),
    Experiment("stream_writes", ("Do stream writes work here, and under capture?",)),
    Experiment("jit", ("Does this driver compile the PTX, and how fast?",), side_by_side=False),
    Experiment(
        "stall",
        ("Do loading a module and pinning memory wait for a running kernel?",),
        ("load", "register", "allocate-pinned"),
        side_by_side=False,
    ),
    Experiment(
        "launch_blocking",
        ("When is CUDA_LAUNCH_BLOCKING read, and which values count?",),
        (
            *(f"at-start={value}" for value in ("1", "0", "", "2", "01", "true")),
            *(f"{moment}=1" for moment in ("after-load", "after-init", "after-context")),
        ),
    ),
    Experiment("assert_text", ("Does a query flush an assert's text?",)),
    Experiment(
        "xid", ("Do Xid events reach this process?",), ("bad_store", "bad_trap"), side_by_side=False
    ),
    Experiment("other_stream", ("How far does another stream run after a fault?",), KINDS, True),
)

NOT_RUN = {
    "markers after a fault, with core dumps on": "a dump's size and time cannot be bounded",
    "pinned memory after a reset": "it needs a device reset",
    "stream writes on other GPUs, WSL2, vGPU, MIG and MPS": "run this command on each",
    "compiling the PTX on older and newer drivers": "run this command on each",
    "where Colab shows an assert's text": "it needs Colab",
    "Xid events in an unprivileged container": "answered by xid only if this is one",
    "stream writes inside a CUPTI callback": "cudadbg does not use CUPTI",
}


def run_trial(name, variant="", *, env=None, timeout=TRIAL_SECONDS):
    """The trial's facts. "failure" says why, if it did not reach its end."""
    env = dict(os.environ if env is None else env)
    # A user's debugging settings would change the answers, and a dump could fill the disk.
    for setting in ("CUDA_LAUNCH_BLOCKING", "CUDA_ENABLE_COREDUMP_ON_EXCEPTION"):
        env.pop(setting, None)
    if variant.startswith("at-start="):
        env["CUDA_LAUNCH_BLOCKING"] = variant.removeprefix("at-start=")
    command = [sys.executable, "-m", "hardware.trials", name, *([variant] if variant else [])]
    try:
        done = subprocess.run(
            command, cwd=ROOT / "tests", env=env, capture_output=True, timeout=timeout
        )
        output = done.stdout
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        facts = {"failure": f"status {done.returncode}: {last_words}"} if done.returncode else {}
    except subprocess.TimeoutExpired as expired:
        output, facts = expired.stdout or b"", {"failure": "timed out"}
    for line in output.splitlines():
        with contextlib.suppress(ValueError):  # the driver prints too
            facts.update(json.loads(line))
    return facts


def prepare(folder, capability, timeout=60):
    """Compiles once what every trial loads. Returns what to add to their environment."""
    from cudadbg import _core

    for name, ptx in zip(("checks", "small"), _core.ptx(), strict=True):
        Path(folder, f"{name}.ptx").write_text(ptx)
    command = [faults.tool("nvcc"), "-cubin", f"-arch=sm_{capability}", "-o", "bad_kernels.cubin"]
    command.append(ROOT / "tests/support/bad_kernels.cu")
    subprocess.run(command, cwd=folder, check=True, timeout=timeout)
    return {"HARDWARE_FILES": str(folder)}


def summarise(trials):
    """For each fact, the spread of a time, or how often each value was seen."""
    columns = collections.defaultdict(list)
    for facts in trials:
        for name, value in facts.items():
            if value is not None:
                columns[name].append(value)
    summary = {"trials": len(trials)}
    for name, values in columns.items():
        if isinstance(values[0], float) and len(values) == 1:
            summary[name] = round(values[0], 3)
        elif isinstance(values[0], float):
            spread = (min, statistics.median, max)
            summary[name] = {measure.__name__: round(measure(values), 3) for measure in spread}
        else:
            summary[name] = {str(v): n for v, n in sorted(collections.Counter(values).items())}
    return summary


def run(experiment, env, deadline, trials=TRIALS_PER_FAULT):
    """`deadline` is on time.monotonic(). Variants take turns, so that they share a cut."""

    def attempt(variant):
        left = deadline - time.monotonic()
        if left <= 0:
            return None
        facts = run_trial(experiment.trial, variant, env=env, timeout=min(left, TRIAL_SECONDS))
        was_cut = facts.get("failure") == "timed out" and left < TRIAL_SECONDS
        return None if was_cut else facts

    plan = experiment.variants * (trials if experiment.repeated else 1)
    finished = {variant: [] for variant in experiment.variants}
    with ThreadPoolExecutor(8 if experiment.side_by_side else 1) as pool:
        for variant, facts in zip(plan, pool.map(attempt, plan), strict=True):
            if facts is not None:
                finished[variant].append(facts)
    return {
        "questions": experiment.questions,
        "trials_cut": len(plan) - sum(map(len, finished.values())),
        "trials_failed": sum("failure" in facts for each in finished.values() for facts in each),
        "results": {variant or "all": summarise(each) for variant, each in finished.items()},
    }

"""Which trials answer which question; running them against a deadline; adding them up."""

import collections
import statistics
import tempfile
from typing import NamedTuple

from support import faults

from . import budget, processes
from .processes import CUT, DONE, NOT_REACHED, RUNNING, Child

TRIALS_PER_FAULT = 20
TRIAL_SECONDS = 30
KINDS = tuple(faults.CODES)


class Experiment(NamedTuple):
    trial: str  # a function in trials.py
    questions: tuple[str, ...]
    variants: tuple[str, ...] = ("",)
    repeated: bool = False  # TRIALS_PER_FAULT times
    side_by_side: bool = True  # False if another trial's start-up would spoil it
    share: float = 1  # see budget.py
    least: float = 2


# Most important first, except that the long other_stream gets what the short ones leave.
ON_MARKERS = (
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
        share=8,
    ),
    Experiment("stream_writes", ("Do stream writes work here, and under capture?",)),
    Experiment(
        "marker_cost",
        ("What does each kind of marker cost, on the host and on the device?",),
        ("plain", "dependent"),
        side_by_side=False,
    ),
    Experiment(
        "other_stream",
        ("How far does another stream run after a fault?",),
        KINDS,
        repeated=True,
        share=2,
    ),
)
_FIRST_CALLS = ("cuLaunchKernel", "cuStreamWriteValue32_v2", "cuStreamQuery", "cuMemGetInfo_v2")
ON_THE_DRIVER = (
    Experiment(
        "dead_context", ("Which calls still work after a fault?",), ("bad_store", "bad_assert")
    ),
    Experiment(
        "first_call",
        ("Which calls notice a fault that nothing has waited for, and how soon?",),
        tuple(f"{kind} {call}" for kind in ("bad_store", "bad_assert") for call in _FIRST_CALLS),
        share=2,
    ),
    Experiment(
        "probe_in_capture",
        ("Does a probe in relaxed mode leave a capture intact?",),
        tuple(f"{m} {t}-thread" for m in ("relaxed", "global") for t in ("same", "other")),
    ),
    Experiment("assert_text", ("Does a query flush an assert's text?",)),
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
    Experiment(
        "xid", ("Do Xid events reach this process?",), ("bad_store", "bad_trap"), side_by_side=False
    ),
)
EXPERIMENTS = ON_MARKERS + ON_THE_DRIVER

NOT_RUN = {
    "markers after a fault, with core dumps on": "a dump's size and time cannot be bounded",
    "pinned memory after a reset": "it needs a device reset",
    "stream writes on other GPUs, WSL2, vGPU, MIG and MPS": "run this command on each",
    "compiling the PTX on older and newer drivers": "run this command on each",
    "where Colab shows an assert's text": "it needs Colab",
    "Xid events in an unprivileged container": "answered by xid only if this is one",
    "stream writes inside a CUPTI callback": "cudadbg does not use CUPTI",
}


def trial(name, variant="", env=None, seconds=TRIAL_SECONDS):
    env = env or processes.environment()
    if variant.startswith("at-start="):
        env = env | {"CUDA_LAUNCH_BLOCKING": variant.removeprefix("at-start=")}
    arguments = [name, variant] if variant else [name]
    return Child("-m", "hardware.trials", *arguments, env=env, seconds=seconds)


def facts_of(child):
    """A trial's facts so far. "failure" says why, if it failed."""
    facts = {name: value for record in child.records for name, value in record.items()}
    if child.status.startswith("failed"):
        last_line = child.log.strip().rpartition("\n")[2]
        facts["failure"] = f"{child.status}: {last_line}"
    return facts


def prepare(folder, capability, deadline):
    """Compiles once what every trial loads. Returns what to add to their environment."""
    child = processes.finish(Child("-m", "hardware.kernels", folder, str(capability)), deadline)
    if child.status in (CUT, NOT_REACHED):
        raise TimeoutError
    if child.status != DONE:
        raise RuntimeError(f"the trials' kernels did not compile: {child.log}")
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
    """Yields the result so far, as each fact arrives. Variants take turns, and so share a cut."""
    variants = experiment.variants * (trials if experiment.repeated else 1)
    plan = [(variant or "all", trial(experiment.trial, variant, env)) for variant in variants]
    width = 8 if experiment.side_by_side else 1
    for _ in processes.follow([child for _, child in plan], deadline, width):
        ended = {name: [] for name, _ in plan}
        for name, child in plan:
            if child.status not in (CUT, NOT_REACHED, RUNNING):
                ended[name].append(facts_of(child))
        yield {
            "questions": experiment.questions,
            "trials_cut": len(plan) - sum(map(len, ended.values())),
            "trials_failed": sum("failure" in facts for each in ended.values() for facts in each),
            "results": {name: summarise(each) for name, each in ended.items()},
            "trials": [
                {"variant": name, "status": child.status, **facts_of(child)}
                for name, child in plan
                if child.status != NOT_REACHED
            ],
        }


def stage(experiments, options, deadline):
    """Runs each experiment under its own cap, so that one which hangs costs only itself."""
    done = {}
    yield {"not_run": NOT_RUN, "experiments": done}
    with tempfile.TemporaryDirectory() as folder:
        env = processes.environment(**prepare(folder, options.capability, deadline))
        for experiment, cap in budget.share_out(experiments, deadline):
            for result in run(experiment, env, cap, options.trials):
                done[experiment.trial] = result
                yield {"experiments": done}
    failed = any(each["trials_failed"] for each in done.values())
    was_cut = any(each["trials_cut"] for each in done.values())
    yield {"status": "failed" if failed else CUT if was_cut else DONE}

"""The stage that sets the line which the recorder reports beside the line that is guilty."""

import collections
import tempfile

from . import processes

# Functions in blame_trials.py. The last two need nvcc.
KINDS = (
    "bad_label",
    "bad_id",
    "bad_index",
    "far_read",
    "far_write",
    "extension_load",
    "extension_store",
)
# The same inside a graph, which is captured with the default settings or with sync=True.
GRAPH_KINDS = ("graph:bad_id", "graph:far_write", "sync_graph:bad_id", "sync_graph:far_write")
# Functions in operand_trials.py. Their answers do not depend on timing, so two trials are enough.
OPERAND_KINDS = ("operands:host", "operands:freed", "operands:other_gpu", "operands:pinned")
_FACTS = ("verdict", "certainty", "code", "among_candidates", "among_sources", "queued_in_time")


def tally(trials):
    """For each kind of fault, and for all together, how often each answer was seen."""
    counts = collections.defaultdict(lambda: collections.defaultdict(collections.Counter))
    for trial in trials:
        for group in ("all", trial["kind"]):
            for fact in _FACTS:
                if fact in trial:
                    counts[group][fact][str(trial[fact])] += 1
    return counts


def run(kinds, trials, env, deadline):
    """Yields the result so far, as each trial ends."""
    with tempfile.TemporaryDirectory() as folder:
        env = env | {"HARDWARE_FILES": folder, "OMP_NUM_THREADS": "1"}
        child = processes.Child("-m", "hardware.blame_trials", str(trials), *kinds, env=env)
        for _ in processes.follow([child], deadline):
            yield {
                "tally": tally(child.records),
                "trials_cut": len(kinds) * trials - len(child.records),
                "trials": child.records,
            }
    # A wrong line is an answer. Only a trial that gave none is a failure.
    failed = any(trial["verdict"] in ("failed", "no fault") for trial in child.records)
    yield {"status": "failed" if failed else child.status, "log": child.log}


def stage(options, deadline):
    return run(KINDS, options.trials, processes.environment(), deadline)


def graphs_stage(options, deadline):
    return run(GRAPH_KINDS, options.trials, processes.environment(), deadline)


def operands_stage(options, deadline):
    return run(OPERAND_KINDS, min(options.trials, 2), processes.environment(), deadline)

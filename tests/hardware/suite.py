"""The stages that run the test suite, in the parts that outcomes.py tells apart."""

import collections
import importlib.util
import os

from . import processes

_SLOW_SECONDS = 5
_NO_TESTS_STATUS = 5  # pytest's; its arguments may choose nothing from this part


def summarise(records):
    """`cut` has every test with no outcome, and `unfinished` those of them that had begun."""
    collected = [test for record in records for test in record.get("collected", ())]
    last = {record["test"]: record for record in records if "test" in record}
    by_outcome = collections.defaultdict(dict)
    for test, record in last.items():
        by_outcome[record["outcome"]][test] = record.get("detail")
    unfinished = by_outcome["unfinished"]
    return {
        "collected": len(collected),
        "passed": len(by_outcome["passed"]),
        "failed": by_outcome["failed"],
        "skipped": collections.Counter(by_outcome["skipped"].values()),
        "unfinished": list(unfinished),
        "cut": [test for test in collected if test not in last or test in unfinished],
        "passed_tests": list(by_outcome["passed"]),
        "slow_seconds": {t: s for t, s in by_outcome["passed"].items() if s and s >= _SLOW_SECONDS},
    }


def stage(part, options, deadline):
    arguments = ["-m", "pytest", "-q", "-p", "hardware.outcomes", "-p", "no:cacheprovider"]
    arguments.append("--continue-on-collection-errors")
    if importlib.util.find_spec("xdist"):
        workers = min(len(os.sched_getaffinity(0)), 12)
        # Small batches, so that the order is kept and a test that hangs holds few others up.
        arguments += [f"--numprocesses={workers}", "--maxschedchunk=2"]
    env = processes.environment(HARDWARE_PART=part, OMP_NUM_THREADS="1", CUDADBG_HAS_GPU="1")
    env["HF_HUB_OFFLINE"] = "1"  # or a test would wait for a model that it cannot download
    env.pop("CUDADBG_REQUIRE_SIMULATOR", None)
    child = processes.Child(*arguments, *options.pytest, env=env)
    for _ in processes.follow([child], deadline):
        summary = summarise(child.records)
        yield summary
    status = processes.DONE if child.exit_code == _NO_TESTS_STATUS else child.status
    yield {"status": "failed" if summary["failed"] else status, "log": child.log}

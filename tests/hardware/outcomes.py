"""A pytest plugin that logs each outcome as it comes, so that a run which is cut still counts."""

import collections
import json
import os


def _log(**entry):
    with open(os.environ["HARDWARE_OUTCOMES"], "a") as log:
        print(json.dumps(entry), file=log)


def _log_report(report):
    # A worker's reports are passed on to the controller, which logs them.
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
        _log(test=report.nodeid, outcome="skipped", detail=reason)
    elif report.failed:
        _log(test=report.nodeid, outcome="failed", detail=report.longreprtext[-3000:])
    elif report.when == "call":
        _log(test=report.nodeid, outcome="passed")


pytest_collectreport = pytest_runtest_logreport = _log_report


def pytest_collection_modifyitems(items):
    # If time runs out, lose the tests that any machine can run.
    items.sort(key=lambda item: not item.get_closest_marker("gpu"))


def pytest_collection_finish(session):
    if os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
        _log(collected=[item.nodeid for item in session.items])


def summarise(log):
    entries = [json.loads(line) for line in log if line.endswith("\n")]
    collected = [test for entry in entries for test in entry.get("collected", ())]
    last = {entry["test"]: entry for entry in entries if "test" in entry}
    by_outcome = collections.defaultdict(dict)
    for test, entry in last.items():
        by_outcome[entry["outcome"]][test] = entry.get("detail")
    return {
        "collected": len(collected),
        "passed": len(by_outcome["passed"]),
        "failed": by_outcome["failed"],
        "skipped": collections.Counter(by_outcome["skipped"].values()),
        "cut": [test for test in collected if test not in last],
    }

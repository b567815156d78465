"""A pytest plugin that runs one part of the suite, and records each outcome as it comes."""

import collections
import os

import pytest

from .processes import record

_RECORDER_FILES = "test_recorder"


def _part_of(item):
    on_gpu = item.get_closest_marker("gpu") or item.get_closest_marker("real_gpu")
    if not on_gpu or item.get_closest_marker("simulator"):
        return "other"
    return "recorder" if item.path.name.startswith(_RECORDER_FILES) else "gpu"


def pytest_ignore_collect(collection_path):
    """Spares the recorder's part the time of importing every other file."""
    is_unwanted = collection_path.match("test_*.py") and os.environ["HARDWARE_PART"] == "recorder"
    return (is_unwanted and not collection_path.name.startswith(_RECORDER_FILES)) or None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Tests that no simulator can run go first. Then files take turns, and so share a cut."""
    taken, turns = collections.Counter(), {}
    for item in items:
        if _part_of(item) == os.environ["HARDWARE_PART"]:
            taken[item.path] += 1
            turns[item] = 0 if item.get_closest_marker("real_gpu") else taken[item.path]
    items[:] = sorted(turns, key=turns.get)


def pytest_collection_finish(session):
    if os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0":
        record(collected=[item.nodeid for item in session.items])


def _record_once(**facts):
    # A worker's reports are passed on to the controller, which records them.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        record(**facts)


def pytest_runtest_logstart(nodeid):
    _record_once(test=nodeid, outcome="unfinished")


def _ends(text, size=4000):
    """A child's traceback comes before its variables, and pytest's own puts the error last."""
    return text if len(text) <= 2 * size else f"{text[:size]}\n...\n{text[-size:]}"


def _record_report(report):
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
        _record_once(test=report.nodeid, outcome="skipped", detail=reason)
    elif report.failed:
        _record_once(test=report.nodeid, outcome="failed", detail=_ends(report.longreprtext))
    elif report.when == "call":
        _record_once(test=report.nodeid, outcome="passed", detail=round(report.duration, 1))


pytest_collectreport = pytest_runtest_logreport = _record_report

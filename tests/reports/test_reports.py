"""Reading reports: the format, the order of blame, and files that are not what they should be."""

import itertools
import json
import os
import random
import shutil

import pytest

from cudadbg import _cli
from cudadbg._reports import reader, runs
from cudadbg._reports import summary as view
from support import ROOT

# Written by the first release, on the simulator. Every later one must open them: never edit them.
VERSION_1 = ROOT / "tests" / "data" / "reports_v1"
START = 1_800_000_000


@pytest.fixture
def report(capsys):
    def run(*arguments):
        status = _cli.main(["report", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def record(rank, kind, after, **more):
    return {
        "format": "cudadbg-report",
        "version": 1,
        "host": "a",
        "pid": 100 + rank,
        "started": START,
        "launch": "first",
        "job": "MASTER_PORT=29500",
        "rank": rank,
        "world_size": 2,
        "time": more.get("started", START) + after,
        "kind": kind,
        "signal": {"crash": 6, "terminated": 15}.get(kind),
        "stack": [{"filename": "train.py", "lineno": 10 + rank, "function": "step"}],
        **more,
    }


@pytest.fixture
def summary(tmp_path, report):
    def run(*records, flags=()):
        for number, each in enumerate(records):
            (tmp_path / f"{number}.json").write_text(json.dumps(each))
        status, out, err = report(*flags, tmp_path)
        assert (status, err) == (0, "")
        return out

    return run


def test_version_1_still_opens(report):
    status, out, err = report(VERSION_1)
    assert (status, err) == (0, "")
    assert out.startswith("Rank 2 failed first, most likely at /job/train.py:11, `faults.")
    assert "rank 1: lost another process or timed out, at /job/train.py:21" in out
    assert "rank 3: stopped by SIGTERM, at /job/train.py:19\n" in out
    _, alone, _ = report(VERSION_1 / "rank2-signal.json")
    assert "Most likely launched by:\n      /job/train.py:11 (bad_store)" in alone


ORDER = ["check", "error", "crash", "peer", "terminated"]


@pytest.mark.parametrize(("better", "worse"), list(itertools.pairwise(ORDER)))
def test_evidence_counts_before_time(better, worse):
    records = [record(0, worse, 1), record(1, better, 9)]
    [run] = runs.split(reader.parse(json.dumps(r).encode()) for r in records)
    assert [each.rank for each in run] == [1, 0]


def test_time_decides_between_equals(summary):
    text = summary(record(0, "error", 2, message="KeyError: 3"), record(1, "error", 1))
    assert text.startswith("Rank 1 failed first, at train.py:11")
    assert "Also failed:\n  rank 0: KeyError: 3, at train.py:10" in text
    assert "Not certain" not in text


def test_an_earlier_failure_that_was_passed_over_is_mentioned(summary):
    text = summary(record(0, "error", 1), record(1, "check", 3))
    assert "Not certain:\n  Rank 0 reported 2.000 s earlier" in text


def test_two_hosts_clocks_leave_doubt(summary):
    text = summary(record(0, "error", 5), record(1, "error", 5.5, host="b", launch="other"))
    assert text.startswith("Rank 0 failed first")
    assert "Rank 1 failed 0.500 s later by the clock of b" in text


def test_a_silent_rank_is_suspected(summary):
    text = summary(*(record(rank, "peer", 1, world_size=8) for rank in (0, 1, 3, 4, 5)))
    assert text.startswith("No process reported a failure of its own.\n  Suspect ranks 2, 6, 7,")
    assert "Ranks 2, 6, 7 left no report" in text


def test_a_job_that_was_only_stopped_blames_nobody(summary):
    text = summary(record(0, "terminated", 1), record(1, "terminated", 1))
    assert "stopped from outside" in text
    assert "failed first" not in text


@pytest.mark.parametrize(
    "later",
    [
        {"started": START + 3, "launch": "second"},
        {"started": START + 600, "launch": "second", "host": "b"},
        {"started": START + 1, "launch": "second", "job": "MASTER_PORT=29501"},
    ],
)
def test_an_earlier_run_is_kept_apart(summary, later):
    records = [record(0, "check", 2), record(1, "error", 2, **later)]
    text = summary(*records)
    assert text.startswith("Rank 1 failed first")
    assert "train.py:10" not in text
    assert "the latest of 2 runs" in text
    assert "An earlier run ---\n\nRank 0 failed first" in summary(*records, flags=["--all"])


def test_jobs_that_one_program_started_in_turn_are_kept_apart(summary):
    text = summary(record(0, "check", 2), record(0, "error", 2, started=START + 5, pid=7))
    assert "process 7," in text
    assert "Also failed" not in text


@pytest.mark.parametrize("job", ["", "MASTER_PORT=29500", "SLURM_JOB_ID={}"])
def test_the_work_grows_only_in_step_with_the_number_of_runs(monkeypatch, job):
    comparisons, goes_with = [], runs._Run.goes_with
    monkeypatch.setattr(
        runs._Run, "goes_with", lambda *two: comparisons.append(1) or goes_with(*two)
    )
    records = (
        record(0, "error", 1, pid=n, launch=str(n), job=job.format(n) or None) for n in range(1000)
    )
    assert len(runs.split(reader.parse(json.dumps(r).encode()) for r in records)) == 1000
    assert len(comparisons) < 100 * 1000


def test_a_failure_that_was_pending_at_a_signal_is_the_cause(summary):
    place = {"filename": "model.py", "lineno": 3, "function": "forward", "source": "table(ids)"}
    check = {"message": "cudadbg.CheckError: ids[0] = 9", "place": place}
    text = summary(record(0, "error", 1), record(1, "terminated", 2, check=check))
    assert text.startswith(
        "Rank 1 failed first, at model.py:3, `table(ids)`\n  cudadbg.CheckError: ids[0] = 9\n"
        "  The process got SIGTERM while Python was at train.py:11."
    )


def test_source_is_not_quoted_from_a_file_that_has_changed(summary, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("step()\n")
    stack = [{"filename": str(script), "lineno": 1, "function": "<module>"}]
    crash = record(0, "crash", 1, host=os.uname().nodename, stack=stack)
    os.utime(script, (START - 1, START - 1))
    assert "`step()`" in summary(crash)
    os.utime(script, (START + 1, START + 1))
    assert "`step()`" not in summary(crash)


def test_a_report_cannot_drive_the_terminal(summary):
    assert "?[2J?" in summary(record(0, "error", 1, message="\x1b[2J\ud800"))


def test_a_missing_or_empty_folder_is_explained(tmp_path, report):
    status, out, err = report(tmp_path / "absent")
    assert (status, out) == (2, "")
    assert "absent: No such file or directory. The folder is made only when" in err
    (tmp_path / "half.json.draft").write_text("{")
    status, out, err = report(tmp_path)
    assert (status, out) == (1, "")
    assert "there are no reports in" in err


GOOD = json.dumps(record(0, "error", 1))
BAD = {
    "is empty": "",
    "is damaged or cut short": GOOD[:-20],
    "is not a cudadbg report": "[1]",
    "is a version 2 report, and this cudadbg reads only up to version 1. Upgrade": (
        '{"format": "cudadbg-report", "version": 2}'
    ),
    'is damaged: "rank" cannot be -1': json.dumps(record(-1, "error", 1)),
    'is damaged: "time" cannot be nan': json.dumps(record(0, "error", float("nan"))),
    'is damaged: "host" is missing': GOOD.replace("host", "guest"),
    'is damaged: "other_devices" cannot be': GOOD[:-1] + ', "other_devices": ["0"]}',
    'is damaged: "message" is missing': GOOD[:-1] + ', "check": {"place": null}}',
    "is nested too deeply": "[" * 100_000,
    "is over 8 MiB": " " * 2**23 + GOOD,
}


@pytest.mark.parametrize("said", BAD)
def test_a_bad_file_is_named_and_does_not_hide_the_rest(tmp_path, report, said):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    (tmp_path / "bad.json").write_text(BAD[said])
    status, out, err = report(tmp_path)
    assert status == 1
    assert out.startswith("Rank 2 failed first")
    assert err.startswith(f"cudadbg report: {tmp_path / 'bad.json'} {said}")


def test_a_pipe_is_not_opened(tmp_path, report):
    os.mkfifo(tmp_path / "pipe.json")
    assert "is not a regular file" in report(tmp_path)[2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_an_editor_saved_again_reads_the_same(encoding):
    text = (VERSION_1 / "rank2.json").read_text()
    saved = text.replace("\n", "\r\n").encode(encoding)
    assert reader.parse(saved) == reader.parse(text.encode())


ODD = [None, True, -1, 0, 2**31, 10**400, 1e308, float("inf"), "", "\0", "\ud800", [], [[]], {}]


def _spoil_value(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = _spoil_value(value[key], chance)
        return value
    return chance.choice([*ODD, *reader.KINDS])


def _spoil(data, chance):
    if chance.random() < 0.6:
        return json.dumps(_spoil_value(json.loads(data), chance)).encode()
    at = chance.randrange(len(data))
    return data[:at] + chance.randbytes(chance.randrange(3)) + data[at + chance.randrange(9) :]


def test_fuzz_a_file_is_either_refused_or_summarised():
    chance = random.Random(5)
    samples = [path.read_bytes() for path in sorted(VERSION_1.iterdir())]
    sound = list(map(reader.parse, samples))
    refused = 0
    for _ in range(3000):
        try:
            spoilt = reader.parse(_spoil(chance.choice(samples), chance))
        except reader.Unreadable:
            refused += 1
            continue
        for run in runs.split([spoilt, *chance.sample(sound, chance.randrange(3))]):
            assert view.summary(run)
    assert 300 < refused < 2700

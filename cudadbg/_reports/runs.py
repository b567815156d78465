"""Which reports belong to one run, and which of them is the cause."""

import collections
import dataclasses
import re
from collections.abc import Iterable

from .reader import Report

# From the best evidence of being the cause to the least.
GPU_FAILURE, OWN_ERROR, UNEXPLAINED_ABORT, GAVE_UP_WAITING, STOPPED = range(5)

_SIGABRT = 6
_NCCL_WATCHDOG = re.compile(r"pt_nccl_(watchdg|heartbt)")
_CLOCK_ALLOWANCE = 60.0  # seconds by which two hosts' clocks may differ
_MOST_RUNS_AT_ONCE = 64  # at one rendezvous; a launch is compared with no more than these


def standing(report: Report) -> int:
    if report.kind == "crash" and report.signal == _SIGABRT:
        # NCCL's watchdog aborts for a fault and for a timeout. A live context tells which.
        timed_out = report.gpu == "alive" and _NCCL_WATCHDOG.match(report.thread or "")
        return GAVE_UP_WAITING if timed_out else UNEXPLAINED_ABORT
    by_kind = {"fault": GPU_FAILURE, "check": GPU_FAILURE, "peer": GAVE_UP_WAITING}
    return STOPPED if report.kind == "terminated" else by_kind.get(report.kind, OWN_ERROR)


def _one_per_process(reports: Iterable[Report]) -> list[Report]:
    """Merges a process's two reports: one from a signal handler, and one from Python."""
    processes: dict[object, list[Report]] = {}
    for report in sorted(reports, key=lambda report: report.time):
        processes.setdefault((report.host, report.pid, report.started), []).append(report)
    merged = []
    for first, *later in processes.values():
        # An ordinary error after a signal is only the signal's effect.
        on_gpu = [each for each in (first, *later) if standing(each) == GPU_FAILURE]
        best = next((each for each in on_gpu if each.message), on_gpu[0] if on_gpu else first)
        if best is not first and (first.kind == "fault" or first.signal):
            when = first.time if first.kind == "fault" else best.time
            best = dataclasses.replace(best, time=when, signal=first.signal, stack=first.stack)
        merged.append(best)
    return merged


@dataclasses.dataclass(eq=False)
class _Run:
    reports: list[Report]

    def __post_init__(self) -> None:
        self.jobs = {each.job for each in self.reports if each.job is not None}
        self.hosts = {each.host for each in self.reports}
        self.ranks = {each.rank for each in self.reports if not each.worker} - {None}
        self.start = min(each.started for each in self.reports)
        self.end = max(each.time for each in self.reports)

    def goes_with(self, other: "_Run") -> bool:
        """Launches of one job, as on several hosts, run at one time and share no rank."""
        if not self.ranks.isdisjoint(other.ranks):
            return False
        allowance = _CLOCK_ALLOWANCE if self.hosts.isdisjoint(other.hosts) else 0.0
        return max(self.start, other.start) <= min(self.end, other.end) + allowance

    def absorb(self, other: "_Run") -> None:
        self.reports += other.reports
        self.hosts |= other.hosts
        self.ranks |= other.ranks
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)


def _launches(reports: list[Report]) -> list[_Run]:
    """Groups by launch. A rank that appears again begins another job of the same program."""
    launches: dict[object, list[list[Report]]] = {}
    ranks: dict[object, set[int]] = {}
    for report in sorted(reports, key=lambda report: report.started):
        key = (report.host, report.launch)
        rounds, seen = launches.setdefault(key, [[]]), ranks.setdefault(key, set())
        if report.rank is not None and not report.worker:
            if report.rank in seen:
                rounds.append([])
                seen.clear()
            seen.add(report.rank)
        rounds[-1].append(report)
    return [_Run(each) for rounds in launches.values() for each in rounds]


def split(reports: Iterable[Report]) -> list[list[Report]]:
    """Groups them into runs, latest first. In each, the likeliest cause comes first."""
    runs: list[_Run] = []
    # Each job's runs, those that began nearest to the launch in hand first.
    nearest: dict[str, collections.deque[_Run]] = collections.defaultdict(
        lambda: collections.deque(maxlen=_MOST_RUNS_AT_ONCE)
    )
    for launch in sorted(_launches(_one_per_process(reports)), key=lambda run: -run.start):
        candidates = (run for job in sorted(launch.jobs) for run in nearest[job])
        if run := next((run for run in candidates if run.goes_with(launch)), None):
            run.absorb(launch)
        else:
            runs.append(run := launch)
        for job in launch.jobs:
            if run not in nearest[job]:
                nearest[job].appendleft(run)
    runs.sort(key=lambda run: -run.end)
    return [sorted(run.reports, key=lambda each: (standing(each), each.time)) for run in runs]

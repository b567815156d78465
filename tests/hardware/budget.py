"""Dividing time among jobs that run one after another."""

import time


def share_out(jobs, deadline, clock=time.monotonic):
    """Yields each job with its own deadline, which is worked out when the job is asked for.

    A job gets its `share` of the time left, so what one leaves goes to the others. It gets at
    `least` that many seconds while they last, since start-up does not shrink with the budget.
    """
    jobs = list(jobs)
    for place, job in enumerate(jobs):
        now = clock()
        fair = (deadline - now) * job.share / sum(later.share for later in jobs[place:])
        yield job, min(now + max(fair, job.least), deadline)

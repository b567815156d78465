"""Training steps with the recorder, beside a plain run and CUDA_LAUNCH_BLOCKING=1.

CUDA reads that variable once, so the blocking run is a child process of this one. It comes last,
since it takes longest and says least about cudadbg.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator

from ._harness import Figure
from ._models import LAUNCH_BOUND, for_each_model, plain, step_times, watched

NEEDS = "real gpu"

_ANSWER = "blocking: "


def _blocking_times(names: list[str], *size: float) -> Iterator[tuple[str, float]]:
    command = [sys.executable, "-m", __spec__.name, json.dumps([names, size])]
    env = {**os.environ, "CUDA_LAUNCH_BLOCKING": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout or ():
            if line.startswith(_ANSWER):  # libraries print too
                yield json.loads(line.removeprefix(_ANSWER))
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)


def measure(batch: int = 8, side: int = 224, seconds: float = 1.5) -> Iterator[Figure]:
    times: dict[str, list[float]] = {}

    def figures(name: str) -> Iterator[Figure]:
        times[name] = step_times(name, batch, side, seconds, plain, watched(checks=False))
        alone, recorded = times[name]
        limit = None if name == LAUNCH_BOUND else 1.02
        yield Figure(f"{name}, recorded", recorded, "a plain step", alone, at_most=limit)

    failure = None
    try:
        yield from for_each_model(figures)
    except ExceptionGroup as errors:
        failure = errors
    # Reversed, since the launch-bound model has the only target here.
    for name, blocking in _blocking_times(list(reversed(times)), batch, side, seconds):
        alone, recorded = times[name]
        yield Figure(f"{name}, launch blocking", blocking, "a plain step", alone)
        if name == LAUNCH_BOUND:
            added, peer = recorded - alone, "launch blocking's"
            yield Figure(f"{name}, added time", added, peer, blocking - alone, at_most=0.2)
    if failure:
        raise failure


if __name__ == "__main__":
    names, size = json.loads(sys.argv[1])
    for name in names:
        print(_ANSWER + json.dumps([name, *step_times(name, *size, plain)]), flush=True)

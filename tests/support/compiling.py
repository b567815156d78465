"""Compiling quickly on the simulator, and reading what the guards make of compiled code."""

import contextlib
import warnings
from unittest import mock

import torch

import cudadbg

from . import SIMULATED, errors, launch_log

FACTS = ("op", "value", "index", "count", "shape", "min", "max", "module")


@contextlib.contextmanager
def afresh():
    """Forgets earlier compilations, and leaves out the compile pool and the timing of kernels."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    torch.compiler.reset()
    with (
        warnings.catch_warnings(action="ignore"),
        torch._inductor.config.patch(compile_threads=1),
        mock.patch.object(CachingAutotuner, "bench", return_value=1.0),
    ):
        yield
    torch.compiler.reset()


@contextlib.contextmanager
def watching(**settings):
    with afresh(), cudadbg.watch(**settings):
        yield


def failure(function, *args, **kwargs):
    """Gives the error of that very call, which must have left the GPU alive."""
    error = errors.failure(cudadbg.CheckError, function, *args, **kwargs)
    torch.cuda.synchronize()
    return error


def facts(error):
    """What an error must have in common with eager code's. As text, since NaN is a value."""
    return [*(str(getattr(error, name)) for name in FACTS), error.origin.frame]


def assert_like_eager(error, eager):
    assert facts(error) == facts(eager), (facts(error), facts(eager))
    own_lines = [line for line in str(eager).splitlines() if "is unharmed" not in line]
    assert str(error).splitlines()[: len(own_lines)] == own_lines, f"{error}\n{eager}"


def triton_launches(function, *args):
    """Gives the result, and the names of Inductor's kernels. On hardware there are none."""
    with launch_log() as log:
        result = function(*args)
    names = [launch.name for launch in log if launch.name.startswith("triton_")]
    assert names or not SIMULATED
    return result, names

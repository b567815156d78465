"""Whether the installed PyTorch has code for the GPU."""

import os

import pytest
import torch

from cudadbg._health import torch_build
from support import SIMULATED
from support.health_reports import report

pytestmark = pytest.mark.sanitized

if SIMULATED:
    import cudasim

gpu = pytest.mark.gpu
simulator = pytest.mark.simulator
child = pytest.mark.child


@gpu
@child
def test_the_build_is_read_as_pytorch_tells_it():
    assert torch_build.installed() == (
        torch.__version__,
        torch.version.cuda,
        torch.cuda.get_arch_list(),
    )


@simulator
@child
def test_pytorch_has_no_code_for_the_gpu():
    os.environ["CUDASIM_CAPABILITY"] = "37"
    advice = report().advice
    assert advice.count(f"{torch.__version__} has no code for the Simulated GPU (sm_37)") == 1
    assert not cudasim.initialised()


@pytest.mark.parametrize(
    ("architecture", "capability", "runs"),
    [
        ("sm_80", (8, 9), True),
        ("sm_86", (8, 0), False),
        ("sm_90", (12, 0), False),
        ("compute_90", (12, 0), True),
        ("compute_90", (7, 5), False),
        ("sm_100a", (10, 0), True),
        ("sm_100a", (10, 3), False),
        ("compute_100f", (10, 3), True),
        ("compute_100f", (12, 0), False),
    ],
)
def test_which_code_runs_on_which_gpu(architecture, capability, runs):
    pytorch = torch_build.Build("2.9.0", "12.8", [architecture])
    assert (torch_build.mismatch(pytorch, "GPU", capability, 12040) is None) == runs

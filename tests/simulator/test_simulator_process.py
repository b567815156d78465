"""What a simulated process starts with, and code that is compiled for it by NVIDIA's tools."""

import ast
import ctypes
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

cudasim = pytest.importorskip("cudasim")
pytestmark = pytest.mark.simulator

RUN = Path(__file__).parents[1] / "sim" / "run.py"


def child(code, variables=None, **options):
    """Returns the Python literal that the code prints."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = cudasim.environment(**options) | (variables or {})
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return ast.literal_eval(done.stdout)


def test_starting_loads_nothing():
    code = """
        import sys
        imported = [name for name in ("torch", "ctypes", "cudasim") if name in sys.modules]
        import cudasim
        states = [(cudasim.driver_loaded(), cudasim.initialised(), cudasim.has_context())]
        from cudasim import raw
        for step in (lambda: None, lambda: raw.call("cuInit", 0), raw.push_context):
            step()
            states.append((cudasim.driver_loaded(), cudasim.initialised(), cudasim.has_context()))
        print((imported, [sum(state) for state in states]))
    """
    assert child(code) == ([], [0, 1, 2, 3])


def test_options_arguments_and_status_pass_through_to_grandchildren():
    inner = "from cudasim import raw; raw.call('cuInit', 0); exit(raw.get('cuDeviceGetCount'))"
    outer = "import subprocess, sys; exit(subprocess.call([sys.executable, '-c', sys.argv[1]]))"
    command = [sys.executable, RUN, "--no-arithmetic", "--devices", "5", "-c", outer, inner]
    assert subprocess.call(command) == 5


def test_calls_before_cuinit_and_after_fork_are_refused():
    code = """
        import ctypes, os
        from cudasim import raw
        count = lambda: raw.status("cuDeviceGetCount", ctypes.byref(ctypes.c_int()))
        def forked():
            if (pid := os.fork()) == 0:
                os._exit(raw.status("cuInit", 0) * 10 + count())
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        print((count(), forked(), raw.status("cuInit", 0), forked(), count()))
    """
    assert child(code) == (3, 0, 0, 33, 0)


@pytest.mark.parametrize(
    ("visible", "options", "expected"),
    [
        ("", {}, 100),
        ("2,0,7,1", {"devices": 3}, [b"0000:1C:00.0", b"0000:1A:00.0"]),
        ("0", {"devices": 0}, 100),
        ("0", {"init_error": 803}, 803),
    ],
)
def test_which_devices_are_found(visible, options, expected):
    code = """
        import ctypes
        from cudasim import raw
        def bus(device):
            raw.call("cuDeviceGetPCIBusId", text := ctypes.create_string_buffer(32), 32, device)
            return text.value
        print(raw.status("cuInit", 0) or [bus(n) for n in range(raw.get("cuDeviceGetCount"))])
    """
    assert child(code, {"CUDA_VISIBLE_DEVICES": visible}, **options) == expected


@pytest.mark.parametrize(("before", "after", "code"), [("1", "0", 0), ("true", "1", 600)])
def test_launch_blocking_is_read_once(before, after, code):
    script = f"""
        import os
        from cudasim import raw
        os.environ["CUDA_LAUNCH_BLOCKING"] = {before!r}
        raw.push_context()
        os.environ["CUDA_LAUNCH_BLOCKING"] = {after!r}
        raw.launch(raw.load("any"), 0)
        print(raw.status("cuStreamQuery", 0))
    """
    assert child(script) == code


def test_the_last_release_destroys_a_context():
    code = """
        from cudasim import raw
        raw.push_context()
        stream = raw.get("cuStreamCreate", 0)
        raw.call("cuDevicePrimaryCtxRelease_v2", 0)
        destroyed = raw.status("cuCtxSynchronize")
        raw.push_context()
        print((destroyed, raw.status("cuStreamQuery", stream), raw.status("cuCtxSynchronize")))
    """
    assert child(code) == (709, 400, 0)


def test_an_assert_belongs_to_the_ops_own_launch():
    pytest.importorskip("torch")
    code = """
        import cudasim, torch
        logits, targets = torch.ones(1, 4, device="cuda"), torch.tensor([4], device="cuda")
        try:
            with cudasim.launch_log() as log:
                torch.nn.functional.cross_entropy(logits, targets, reduction="none").sum()
        except torch.AcceleratorError as error:
            print((error.error_code, log[-1].name))
    """
    code, last_launch = child(code, {"CUDA_LAUNCH_BLOCKING": "1"})
    assert (code, "nll_loss_forward" in last_launch) == (710, True)


EXTENSION = """
    __global__ void extension_kernel() {}
    extern "C" int chevrons() { extension_kernel<<<1, 32>>>(); return cudaGetLastError(); }
    extern "C" int plain() { return cudaLaunchKernel((void *)extension_kernel, 1, 32, nullptr); }
    extern "C" int extended() {
        cudaLaunchConfig_t config = {1, 32};
        return cudaLaunchKernelEx(&config, extension_kernel);
    }
"""


def test_an_nvcc_extension_launches_by_name(tmp_path):
    pytest.importorskip("torch")  # it loads the real libcudart, which the extension names
    packaged = [path for entry in sys.path for path in Path(entry).glob("nvidia/cu*/bin/nvcc")]
    nvcc = packaged[0] if packaged else shutil.which("nvcc")
    if nvcc is None:
        pytest.skip("needs nvcc")
    (tmp_path / "extension.cu").write_text(EXTENSION)
    # NVIDIA's pip package has no unversioned name to link with.
    runtime = next(Path(nvcc).resolve().parents[1].glob("lib*/libcudart.so.*"))
    (tmp_path / "libcudart.so").symlink_to(runtime)
    options = ["-shared", "-Xcompiler=-fPIC", "-cudart=shared", "-L.", f"-L{runtime.parent}"]
    subprocess.run([nvcc, *options, "extension.cu", "-o", "extension.so"], cwd=tmp_path, check=True)
    extension = ctypes.CDLL(str(tmp_path / "extension.so"))
    with cudasim.launch_log() as log:
        assert (extension.chevrons(), extension.plain(), extension.extended()) == (0, 0, 0)
    assert [launch.name for launch in log] == ["_Z16extension_kernelv"] * 3
    assert not any(launch.computed for launch in log)

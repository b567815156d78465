"""The layouts that the simulated driver gives for kernels' parameters."""

import ctypes
import subprocess

import pytest

from support import faults, ptx_kernels

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.child]


def layout(function):
    offset, size, found = ctypes.c_size_t(), ctypes.c_size_t(), []
    arguments = ctypes.byref(offset), ctypes.byref(size)
    while not ptx_kernels.driver().status("cuFuncGetParamInfo", function, len(found), *arguments):
        found.append((offset.value, size.value))
    return found


def test_a_cubin_and_its_ptx_agree(tmp_path):
    source = f"""{ptx_kernels.HEADER}
    .visible .entry kernel(.param .u8 a, .param .u64 b, .param .align 4 .b8 c[300]) {{ ret; }}
    """
    (tmp_path / "k.ptx").write_text(source)
    capability = "".join(map(str, torch.cuda.get_device_capability()))
    command = [faults.tool("ptxas"), f"-arch=sm_{capability}", "k.ptx", "-o", "k.cubin"]
    subprocess.run(command, cwd=tmp_path, check=True)
    driver = ptx_kernels.driver()
    for image in (source.encode(), (tmp_path / "k.cubin").read_bytes()):
        function = driver.get(
            "cuModuleGetFunction", driver.get("cuModuleLoadData", image), b"kernel"
        )
        assert layout(function) == [(0, 1), (8, 8), (16, 300)]

"""The recorder's patterns agree with NVIDIA's headers: each function that it takes has a handle."""

import ctypes
import re
import subprocess

import pytest

import cudadbg

headers = pytest.importorskip("cudasim.headers")
pytestmark = [pytest.mark.simulator, pytest.mark.child]

# The prefix of each header's functions, and some that must be recorded.
LIBRARIES = {
    "cusparse.h": ("cusparse", "SpMM SpMV SDDMM SpGEMM_compute Xcoo2csr Sbsrmm Dcsrgeam2 Sgtsv2"),
    "cusolverDn.h": ("cusolverDn", "Xpotrf Sgetrf Zheevd Dgesvdj Sormqr Cungqr Xsytrs DSgesv"),
    "cusolverSp.h": ("cusolverSp", "Scsrlsvqr"),
}
DECLARATION = re.compile(r"\b(cus\w+)\s*\(\s*([^(),]*)[^()]*\)\s*;")


@pytest.mark.parametrize("header", LIBRARIES)
def test_only_functions_with_a_handle_are_redirected(header, tmp_path):
    prefix, needed = LIBRARIES[header]
    text = headers.locate(header, headers.include_directories()).read_text()
    first_arguments = dict(DECLARATION.findall(re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.S)))
    names = [name for name in first_arguments if name.startswith(prefix)]
    # Each gets an address of its own, and the look-up through ctypes shows which have a hook.
    (tmp_path / "all.c").write_text("".join(f"void {name}(void) {{}}\n" for name in names))
    subprocess.run(["gcc", "-shared", "-fPIC", "all.c", "-o", "all.so"], cwd=tmp_path, check=True)
    library = ctypes.CDLL(tmp_path / "all.so")

    def addresses():
        return {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in names}

    plain = addresses()
    cudadbg.watch(checks=False)
    redirected = {name for name, address in addresses().items() if address != plain[name]}
    assert {prefix + name for name in needed.split()} <= redirected
    assert [x for x in redirected if f"{prefix}Handle_t" not in first_arguments[x]] == []
    assert [x for x in redirected if re.search("(?i)buffer|Host$|[SG]etStream|Destroy", x)] == []

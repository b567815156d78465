"""Patching imports and passing arguments on, which differ between processors. It needs no GPU."""

import shlex
import subprocess
import sysconfig

import pytest

from support import children

pytestmark = [pytest.mark.sanitized, pytest.mark.every_processor]

# Each function prints the file that called it, then what it was given. The names are ones that the
# recorder redirects and the simulator does not define.
CALLEE = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#define SHOW(format, ...) \
    Dl_info caller; \
    dladdr(__builtin_return_address(0), &caller); \
    printf("%.6s " format "\n", basename(caller.dli_fname), __VA_ARGS__); \
    fflush(stdout)

int cudaLaunchKernel_ptsz(long kernel, dim3 grid, dim3 block, long args, long shared, long stream)
{
    SHOW("%ld %u %u %u %u %u %u %ld %ld %ld", kernel, grid.x, grid.y, grid.z, block.x, block.y,
         block.z, args, shared, stream);
    return 700;
}

int cudnnPoolingForward(long a, float b, int c, double d, long e, long f, long g, long h, long i,
                        long j, long k, int l, float m, long n)
{
    SHOW("%ld %g %d %g %ld %ld %ld %ld %ld %ld %ld %d %g %ld", a, b, c, d, e, f, g, h, i, j, k, l,
         m, n);
    return -3;
}
"""
CALLER = """
int launch(void)
{
    return cudaLaunchKernel_ptsz(1, (dim3){2, 3, 4}, (dim3){5, 6, 7}, 8, 9, 1L << 40);
}

int compute(void)
{
    return cudnnPoolingForward(0, 1.5f, -2, 3.25, 4, 5, 6, 7, 8, 9, 10, -11, 12.5f, -(1L << 40));
}
"""
PROTOTYPES = """
#define _GNU_SOURCE
typedef struct { unsigned x, y, z; } dim3;
int cudaLaunchKernel_ptsz(long, dim3, dim3, long, long, long);
int cudnnPoolingForward(long, float, int, double, long, long, long, long, long, long, long, int,
                        float, long);
"""
SCRIPT = """
    import ctypes, os, cudadbg

    def protections():
        return [line.split()[:2] for line in open("/proc/self/maps") if "caller.so" in line]

    def call():
        assert (library.launch(), library.compute()) == (700, -3)

    # CDLL would bind every import at once.
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    assert libc.dlopen(b"./caller.so", os.RTLD_LAZY)
    library = ctypes.CDLL("./caller.so")
    before = protections()
    cudadbg.watch()
    call()
    call()
    assert protections() == before
    cudadbg.unwatch()
    call()
"""


@pytest.mark.parametrize(
    "flags",
    ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro", "-fno-plt -Wl,-z,relro"],
    ids=["lazy", "read-only", "no PLT"],
)
def test_calls_pass_through_the_recorder_unchanged(flags, tmp_path):
    compiler = [*shlex.split(sysconfig.get_config_var("CC")), "-shared", "-fPIC", *flags.split()]
    for name, source, needs in [("callee", CALLEE, "-ldl"), ("caller", CALLER, "./callee.so")]:
        (tmp_path / f"{name}.c").write_text(PROTOTYPES + source)
        subprocess.run(
            [*compiler, f"{name}.c", needs, "-o", f"{name}.so"], cwd=tmp_path, check=True
        )

    result = children.script(tmp_path, SCRIPT)
    assert result.returncode == 0, result.stderr
    calls = [f"1 2 3 4 5 6 7 8 9 {2**40}", f"0 1.5 -2 3.25 4 5 6 7 8 9 10 -11 12.5 {-(2**40)}"]
    callers = ["_core.", "_core.", "caller"]
    assert result.stdout.splitlines() == [f"{by} {call}" for by in callers for call in calls]

"""Whose run-time look-ups are answered with a hook, and whose are left alone."""

import ctypes
import os
import shutil
import subprocess
from ctypes import byref, c_uint64, c_void_p

import pytest

import cudadbg
from cudadbg._recorder import unseen
from support import ROOT, children, ptx_kernels

cudasim = pytest.importorskip("cudasim")
pytestmark = [pytest.mark.simulator, pytest.mark.sanitized]

KNOWN, CLOSED, UNKNOWN = "xla_cuda_plugin.so", "libcurand.so.99", "libunknown.so"
WILD, PER_THREAD_FLAG, RTLD_NEXT = 2**40, 2, -1
ROUTES = {
    "dlsym": lambda library: library.by_dlsym(b"cuLaunchKernel"),
    "dlsym, per thread": lambda library: library.by_dlsym(b"cuLaunchKernel_ptsz"),
    "four arguments": lambda library: library.by_driver(b"cuGetProcAddress", 0),
    "five arguments": lambda library: library.by_driver(b"cuGetProcAddress_v2", 0),
    "per thread": lambda library: library.by_driver(b"cuGetProcAddress_v2", PER_THREAD_FLAG),
}


def compile_library(source, output, *flags):
    clean = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = ["gcc", "-shared", "-fPIC", source, "-o", output, *flags, "-ldl"]
    subprocess.run(command, check=True, env=clean)
    return output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookers")
    built = compile_library(ROOT / "tests/support/looker.c", folder / KNOWN)
    for name in (CLOSED, UNKNOWN):
        shutil.copy(built, folder / name)
    return folder


def kept(library):
    return c_void_p.in_dll(library, "kept").value


def store_kernel():
    """Gives a kernel that stores at its argument, and an address that is right for that."""
    return c_void_p(ptx_kernels.load("st.global.u64 [mine], 1;")), ptx_kernels.driver().upload([0])


def fault_at_the_end():
    with pytest.raises(cudadbg.DeviceFault) as caught, cudadbg.watch(checks=False):
        pass
    return caught.value


def launch_good_bad_good(library):
    kernel, memory = store_kernel()
    assert library.launch(kernel, c_uint64(memory)) == 0
    library.launch(kernel, c_uint64(WILD))
    library.launch(kernel, c_uint64(memory))
    return fault_at_the_end()


BAD_LINE = launch_good_bad_good.__code__.co_firstlineno + 3


@pytest.mark.child
@pytest.mark.parametrize("used_before", [False, True], ids=["watch first", "use first"])
@pytest.mark.parametrize(
    ("route", "exported"),
    [*((route, True) for route in ROUTES), ("five arguments", False), ("per thread", False)],
)
def test_a_known_launcher_is_recorded(folder, route, exported, used_before):
    cudasim.configure(exported_entry_points=exported)
    if not used_before:
        cudadbg.watch(checks=False)
    library = ctypes.CDLL(folder / KNOWN)
    assert ROUTES[route](library) == 0
    cudadbg.watch(checks=False)
    fault = launch_good_bad_good(library)
    assert (fault.certainty, fault.origin.lineno) == ("likely", BAD_LINE)
    [launch] = cudadbg._core.attribute(1, 0, 0).suspects
    # Streams are numbered as they are met, and the default one has had an upload.
    assert launch.stream == (1 if "per thread" in route else 0)


@pytest.mark.child
def test_unwatch_gives_the_drivers_functions_back(folder):
    library = ctypes.CDLL(folder / KNOWN)
    library.by_dlsym(b"cuLaunchKernel")
    real = kept(library)
    for _ in range(2):
        with cudasim.call_log() as calls:
            cudadbg.watch(checks=False)
        assert calls == [] and kept(library) != real
        library.by_dlsym(b"cuLaunchKernel")
        copy = kept(library)
        cudadbg.unwatch()
        assert kept(library) == real != copy
        library.by_dlsym(b"cuLaunchKernel")
        assert kept(library) == real

    # A copy that cannot be found again only passes its calls on.
    kernel, memory = store_kernel()
    c_void_p.in_dll(library, "kept").value = copy
    with cudasim.call_log() as calls:
        assert library.launch(kernel, c_uint64(memory)) == 0
    assert calls == ["cuLaunchKernel"]


@pytest.mark.child
@pytest.mark.parametrize("exported", [True, False])
@pytest.mark.parametrize("name", [CLOSED, UNKNOWN])
def test_another_library_is_left_alone_and_named_once_it_has_been_at_work(folder, name, exported):
    cudasim.configure(exported_entry_points=exported)
    library = ctypes.CDLL(folder / name)
    ptx_kernels.driver()
    assert unseen.at_work() == ()
    real = {}
    for route, look_up in ROUTES.items():
        look_up(library)
        real[route] = kept(library)
    cudadbg.watch(checks=False)
    assert kept(library) == real[route]
    for route, look_up in ROUTES.items():
        look_up(library)
        assert kept(library) == real[route]
    assert unseen.at_work() == (name,)


@pytest.mark.child
def test_a_library_with_an_unreadable_page_is_searched_safely(tmp_path):
    source = tmp_path / "guarded.c"
    source.write_text(
        f'#include "{ROOT}/tests/support/looker.c"\n#include <sys/mman.h>\n'
        "static char page[65536] __attribute__((aligned(65536)));\n"
        "int protect(void) { return mprotect(page, sizeof page, PROT_NONE); }\n"
    )
    library = ctypes.CDLL(compile_library(source, tmp_path / "libguarded.so"))
    assert library.protect() == library.by_dlsym(b"cuLaunchKernel") == 0
    assert unseen.at_work() == ("libguarded.so",)


@pytest.mark.child
def test_other_look_ups_still_start_from_the_library_that_makes_them(tmp_path):
    (tmp_path / "next.c").write_text("int only_here, cuLaunchCooperativeKernel;")
    behind = compile_library(tmp_path / "next.c", tmp_path / "libnext.so")
    looker = ROOT / "tests/support/looker.c"
    library = ctypes.CDLL(compile_library(looker, tmp_path / KNOWN, "-Wl,--no-as-needed", behind))

    def answers():
        found = c_void_p()
        for handle in (RTLD_NEXT, None):
            for name in (b"only_here", b"cuLaunchCooperativeKernel", b"missing"):
                library.find_in(c_void_p(handle), name, byref(found))
                yield found.value
        yield library.by_dlsym(b"cuLaunchKernel"), library.by_dlsym(b"cuStreamBeginCapture_v9")

    plain = list(answers())
    cudadbg.watch(checks=False)
    assert list(answers()) == plain and plain[-1] == (0, 1)
    assert plain[0] and plain[3]


@pytest.mark.child
def test_a_launch_from_a_thread_that_runs_no_python(folder):
    cudadbg.watch(checks=False)
    library = ctypes.CDLL(folder / KNOWN)
    library.by_dlsym(b"cuLaunchKernel")
    kernel, _ = store_kernel()
    context = c_void_p(ptx_kernels.driver().get("cuCtxGetCurrent"))
    assert library.launch_from_a_thread(context, kernel, c_void_p(WILD)) == 0
    fault = fault_at_the_end()
    assert fault.origin is None and "a thread that was running no Python code" in str(fault)


@pytest.mark.child
def test_a_forked_child_goes_on_recording(folder):
    cudadbg.watch(checks=False)
    library = ctypes.CDLL(folder / KNOWN)
    library.by_dlsym(b"cuLaunchKernel")
    if (child := os.fork()) == 0:
        try:
            library.by_driver(b"cuGetProcAddress_v2", PER_THREAD_FLAG)  # it needs a new hook
            os._exit(launch_good_bad_good(library).origin.lineno != BAD_LINE)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.child
def test_a_reused_handle_gets_its_new_name():
    cudadbg.watch(checks=False)
    raw, handles = ptx_kernels.driver(), set()
    for number in range(1000):
        text = ptx_kernels.entry("st.global.u64 [mine], 1;", f"kernel_{number}")
        module = raw.get("cuModuleLoadData", (ptx_kernels.HEADER + text).encode())
        kernel = raw.get("cuModuleGetFunction", module, f"kernel_{number}".encode())
        if kernel in handles:
            break
        handles.add(kernel)
        ptx_kernels.launch(kernel, raw.upload([0]))
        raw.call("cuCtxSynchronize")
        raw.call("cuModuleUnload", module)
    assert kernel in handles
    ptx_kernels.launch(kernel, WILD)
    assert f"kernel kernel_{number}\n" in str(fault_at_the_end())


# Like the tools that share a GPU, it stands in for dlsym, and answers with a function of its own.
TOOL = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
int launches;
static int (*real)(long, long, long, long, long, long, long, long, long, long, long);
int cuLaunchKernel(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j,
                   long k)
{
    launches++;
    return real(a, b, c, d, e, f, g, h, i, j, k);
}
void *dlsym(void *library, const char *name)
{
    void *(*find)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34")
                                              ?: dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    void *found = find(library, name);
    if (!found || found == cuLaunchKernel || strcmp(name, "cuLaunchKernel") != 0)
        return found;
    real = found;
    return cuLaunchKernel;
}
"""


@pytest.mark.unsanitized("a sanitizer needs the loader's own dlsym")
@pytest.mark.parametrize("used_before", [False, True], ids=["watch first", "use first"])
def test_another_tool_keeps_its_place(folder, tmp_path, used_before):
    (tmp_path / "tool.c").write_text(TOOL)
    tool = compile_library(tmp_path / "tool.c", tmp_path / "libtool.so")
    source = f"""
        import ctypes, cudadbg
        from recorder.test_lookups import BAD_LINE, launch_good_bad_good
        if not {used_before}:
            cudadbg.watch(checks=False)
        library = ctypes.CDLL("{folder / KNOWN}")
        library.by_dlsym(b"cuLaunchKernel")
        cudadbg.watch(checks=False)
        assert launch_good_bad_good(library).origin.lineno == BAD_LINE
        print(ctypes.c_int.in_dll(ctypes.CDLL("{tool}"), "launches").value)
    """
    preloaded = {**os.environ, "LD_PRELOAD": f"{tool}:{os.environ['LD_PRELOAD']}"}
    result = children.script(tmp_path, source, env=preloaded)
    assert result.stdout == "3\n", result.stderr


@pytest.mark.child
def test_a_plan_whose_stream_is_not_known_makes_its_library_unseen(tmp_path):
    (tmp_path / "fft.c").write_text(
        "int cufftCreate(int *), cufftXtExec(int);\n"
        "int make(void) { int plan = 0; cufftCreate(&plan); return plan; }\n"
        "int run(int plan) { return cufftXtExec(plan); }\n"
    )
    library = ctypes.CDLL(compile_library(tmp_path / "fft.c", tmp_path / "libfft.so"))
    ptx_kernels.driver()
    early = library.make()
    cudadbg.watch(checks=False)
    for plan, markers, unseen_count in ((library.make(), True, 0), (early, False, 1)):
        with cudasim.call_log() as calls:
            assert library.run(plan) == 0
        assert ("cuStreamWriteValue32_v2" in calls, len(unseen.at_work())) == (
            markers,
            unseen_count,
        )

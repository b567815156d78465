"""A launch that is given host memory, or another GPU's."""

import ctypes
import mmap

import pytest

import cudadbg
from support import children, faults, ptx_kernels, versions

torch = pytest.importorskip("torch")
cudasim = pytest.importorskip("cudasim")

from support import pointer_kernels  # noqa: E402
from support.graphs import captured, fault_after  # noqa: E402
from support.pointer_kernels import TYPED, UNTYPED  # noqa: E402
from support.recording import ones  # noqa: E402

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("watched")]

ON_HOST = "argument 3 points to host memory"
ON_OTHER_GPU = "argument 3 points to another GPU, cuda:1"
GUESSES = "The usual causes are"


def report_of(function, *arguments):
    return str(fault_after(function, *arguments))


def injected(source, name=TYPED, code=700):
    """The report of a fault that has nothing to do with the kernel's pointers."""
    to = ones()
    copy = pointer_kernels.load(name)
    cudasim.fault_on("copy", code)
    return report_of(copy, to, source)


def assert_no_accusation(report):
    assert "copy" in report and " points to " not in report and " point to " not in report


@pytest.mark.parametrize("way", pointer_kernels.WAYS)
def test_each_of_the_drivers_ways_to_launch(way):
    report = report_of(pointer_kernels.load(way=way), ones(), torch.ones(4))
    assert f"That kernel's {ON_HOST}" in report and "register_buffer()" in report
    assert "Most likely launched by" in report
    assert GUESSES not in report and "If that looks innocent" not in report


@pytest.mark.parametrize("way", range(4))
def test_each_of_the_runtimes_ways_to_launch(way):
    to, source, launch = ones(), torch.ones(4), faults.extension().launch_copy
    cudasim.fault_on("copy_first")
    pointers = map(ctypes.c_void_p, (to.data_ptr(), source.data_ptr(), 0))
    assert ON_HOST in report_of(launch, way, *pointers)


@pytest.mark.slow
def test_a_module_whose_plain_attribute_stayed_on_the_host():
    ops = pytest.importorskip("torchvision.ops")
    x, weight, shifts = ones(1, 2, 4, 4), ones(2, 2, 3, 3), torch.zeros(1, 18, 2, 2)
    cudasim.fault_on("deformable_im2col")
    fault = fault_after(ops.deform_conv2d, x, shifts, weight)
    assert ON_HOST in str(fault) and ON_HOST in fault.to_dict()["message"]
    assert ON_HOST in fault._repr_html_()


def test_a_library_call():
    x, on_host, one = ones(4), torch.ones(4), ctypes.byref(ctypes.c_float(1))
    handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
    a, b = ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(on_host.data_ptr())
    cudasim.fault_on("gemm")
    gemm = ctypes.CDLL(None)["cublasSgemm_v2"]
    report = report_of(gemm, handle, 0, 0, 2, 2, 2, one, a, 2, b, 2, one, a, 2)
    assert "That call's argument 10 points to host memory" in report


def test_host_memory_that_is_gone_by_the_time_of_the_report():
    copy, to = pointer_kernels.load(), ones()
    with mmap.mmap(-1, 4096) as page, cudasim.configure(early_faults=False):
        copy(to, ctypes.addressof(ctypes.c_char.from_buffer(page)))
    assert ON_HOST in report_of(torch.cuda.synchronize)


def test_several_bad_pointers():
    report = report_of(pointer_kernels.load(), torch.ones(4), torch.ones(4))
    assert "arguments 2 and 3 point to host memory" in report


@pytest.mark.parametrize("name", [TYPED, UNTYPED])
def test_another_gpu(name):
    report = report_of(pointer_kernels.load(name), ones(), ones(device="cuda:1"))
    assert ON_OTHER_GPU in report and "torch.cuda.device(" in report and GUESSES not in report


def test_a_peer_is_in_reach_only_while_it_is_enabled():
    far, driver = ones(device="cuda:1"), ptx_kernels.driver()
    peer = driver.get("cuDevicePrimaryCtxRetain", 1)
    driver.call("cuCtxEnablePeerAccess", peer, 0)
    try:
        report = injected(far)
    finally:
        faults.revive()
        driver.call("cuCtxDisablePeerAccess", peer)
    assert_no_accusation(report)


def _managed_on_the_other_gpu():
    driver = ptx_kernels.driver()
    with torch.cuda.device(1):
        ones()
        return driver.get("cuMemAllocManaged", 64, 1)


def _reserved():
    page = mmap.mmap(-1, 4096)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), 4096, 0) == 0
    return page, address


INNOCENT = {
    "null": lambda: (None, 0),
    "nowhere": lambda: (None, 2**46),
    "reserved, as a GPU's free addresses are": _reserved,
    "one past the end": lambda: (None, ptx_kernels.driver().upload([0] * 8) + 64),
    "another allocator's": lambda: (None, ptx_kernels.driver().upload([0])),
    "pinned": lambda: (x := torch.ones(4).pin_memory(), x.data_ptr()),
    "registered": lambda: (_kept(page := ptx_kernels.driver().RegisteredPage()), page.host),
    "managed": lambda: (None, _managed_on_the_other_gpu()),
}
_kept = [].append  # a page must outlive its registration


@pytest.mark.parametrize("kind", INNOCENT)
def test_no_accusation_without_evidence(kind):
    ones()
    _owner, address = INNOCENT[kind]()
    report = injected(address)
    assert_no_accusation(report)
    assert GUESSES in report


def test_a_system_whose_gpus_reach_all_host_memory():
    with cudasim.configure(pageable_access=True):
        assert_no_accusation(injected(torch.ones(4)))


def test_only_an_illegal_access_is_put_down_to_a_pointer():
    assert_no_accusation(injected(torch.ones(4), code=710))


# The third parameter of each, as C++ has it.
NAMES = {
    "_Z4copyiPfPVf": True,  # volatile float *
    "_Z4copyIfEviPT_PKS0_": True,  # const T *
    "_Z4copyIJEEviDpT_PfS2_": True,  # after an empty pack
    "_Z4copy1AIiS_IfPiEEPfS3_": True,  # after A<int, A<float, int *>>
    "_ZN12_GLOBAL__N_14copyEiPfS0_": True,  # in an unnamed namespace
    "_Z4copyiPfRKS_": False,  # float *const &
    "_Z4copyiPfm": False,  # unsigned long
    "_Z4copyiPf3BoxIS_E": False,  # Box<float *>
    "_Z4copyiPfPFvS_E": False,  # void (*)(float *)
    "_Z4copyiPfM3Boxi": False,  # int Box::*
    "_Z4copyiPf3Box_": False,  # it cannot be read
    UNTYPED: False,
}


@pytest.mark.parametrize("name", NAMES)
def test_only_a_pointer_by_its_type_can_be_to_the_host(name):
    assert (ON_HOST in injected(torch.ones(4), name)) == NAMES[name]


def test_pytorch_passes_an_empty_functor_from_the_host_by_reference():
    resize, x = torch.nn.functional.interpolate, ones(1, 1, 8, 8)
    cudasim.fault_on("upsample")
    report = report_of(lambda: resize(x, 4, mode="bilinear", antialias=True))
    assert "upsample" in report and "host memory" not in report


@versions.needs_torch(2, 11, "_compile_kernel's headers")
def test_a_kernel_that_pytorch_compiles_at_run_time():
    source = "__global__ void copy(int n, float *to, const float *from) { *to = *from; }"
    kernel = torch.cuda._compile_kernel(source, "copy", nvcc_options=["-lineinfo"])
    operands = [1, ones(), ones(device="cuda:1")]
    assert ON_OTHER_GPU in report_of(lambda: kernel(args=operands))


def test_among_several_suspects_the_one_with_the_bad_pointer_is_the_likeliest(late_faults):
    copy, x, on_host = pointer_kernels.load(), ones(), torch.ones(4)
    with torch.cuda.stream(other := torch.cuda.Stream()):
        x.neg()
        other.synchronize()
        cudasim.hang_stream(other)
        x.neg()
    copy(x, on_host)
    report = report_of(torch.cuda.current_stream().synchronize)
    faults.revive()
    with torch.cuda.stream(other):  # or its launch stays a suspect in later tests
        x.neg().tolist()
    assert "any of them may be it" in report and "so it is the likeliest" in report
    assert f"Its {ON_HOST}" in report


def test_a_pointer_that_a_finished_launch_never_used_is_not_mentioned():
    x, on_host, launch = ones(), torch.ones(4), faults.extension().launch_copy
    assert launch(0, *map(ctypes.c_void_p, (x.data_ptr(), on_host.data_ptr(), 0))) == 0
    cudasim.fault_on("neg")
    report = report_of(x.neg)
    assert "(copy_first)" in report
    assert_no_accusation(report)


def test_a_launch_that_is_proven_guilty():
    with pytest.raises(cudadbg.DeviceFault) as caught, cudadbg.watch(checks=False, sync=True):
        pointer_kernels.load()(ones(), torch.ones(4))
    assert caught.value.certainty == "exact" and f"That kernel's {ON_HOST}" in str(caught.value)


def test_inside_a_graph():
    copy, x, on_host = pointer_kernels.load(), ones(), torch.ones(4)
    report = report_of(captured(lambda: copy(x.neg(), on_host)).replay)
    assert "One of the graph's suspect launches" in report and f"Its {ON_HOST}" in report
    assert "may have been freed" not in report


def test_a_kernel_whose_pointers_have_been_seen_costs_no_query():
    x, copy = ones(), pointer_kernels.load()
    copy(x, x)
    with cudasim.call_log() as calls:
        copy(x, x)
        x + x
    assert "cuLaunchKernel" in calls
    assert [name for name in calls if "Pointer" in name or "Param" in name] == []


def test_a_handle_that_is_used_again_does_not_keep_its_old_types():
    x = ones()
    cudadbg.unwatch()
    unload_unseen = ctypes.CDLL("libcuda.so.1")["cuModuleUnload"]
    cudadbg.watch(checks=False)
    first = copy = pointer_kernels.load()
    first(x, x)
    torch.cuda.synchronize()
    for _ in range(1000):
        assert unload_unseen(ctypes.c_void_p(copy.module)) == 0
        if (copy := pointer_kernels.load("_Z4copyiPfm")).kernel == first.kernel:
            break
    assert copy.kernel == first.kernel
    assert_no_accusation(report_of(copy, x, torch.ones(4)))


def test_a_driver_that_will_not_say():
    x, copy = ones(), pointer_kernels.load()
    copy(x, x)
    cudasim.fail_call("cuPointerGetAttributes", 1)
    assert_no_accusation(report_of(copy, x, torch.ones(4)))


def _on_an_old_driver():
    ones()  # PyTorch itself would refuse the driver
    cudasim.configure(driver_version=12030)
    cudadbg.watch(checks=False)
    reports = []
    for way in ("plain", "extra"):
        x = ones()
        reports.append(report_of(pointer_kernels.load(way=way), x, torch.ones(4)))
        faults.revive()
    return reports


@pytest.mark.slow
def test_a_driver_that_gives_names_but_no_sizes():
    plain, packed = children.call(_on_an_old_driver)
    assert ON_HOST in plain
    assert_no_accusation(packed)

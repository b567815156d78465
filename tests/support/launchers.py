"""One kernel, written for each compiler: out[i] = 2 * table[ids[i]].

Each function returns launch(table, ids, out). With `asserts`, an id past the table fails an assert.
"""

import numpy as np
import torch

from . import SIMULATED

CUDA_SOURCE = """
extern "C" __device__ int check_id(int *nothing, long long id, long long size) {
    assert(id < size);
    return 0;
}
extern "C" __global__
void look_up(float *table, long long *ids, float *out, int size, int asserts) {
    if (asserts) check_id(0, ids[threadIdx.x], size);
    out[threadIdx.x] = 2 * table[ids[threadIdx.x]];
}
"""


def triton(asserts):
    from .triton_kernel import look_up

    return lambda table, ids, out: look_up[(1,)](
        table, ids, out, len(table), len(ids), debug=asserts
    )


def inductor(asserts):
    @torch.compile(options={"assert_indirect_indexing": asserts, "compile_threads": 1})
    def look_up(table, ids, out):
        out.copy_(2 * table[ids])

    return look_up


def _compile(form, **options):
    from cuda.core import Program, ProgramOptions

    capability = "".join(map(str, torch.cuda.get_device_capability()))
    options = ProgramOptions(name="look_up.cu", arch=f"sm_{capability}", **options)
    return Program(CUDA_SOURCE, "c++", options).compile(form)


def nvrtc(asserts, lineinfo=True):
    from cuda.core import LaunchConfig, Stream, launch

    kernel = _compile("cubin", lineinfo=lineinfo or None).get_kernel("look_up")

    def look_up(*tensors):
        stream = Stream.from_handle(torch.cuda.current_stream().cuda_stream)
        numbers = np.int32(len(tensors[0])), np.int32(asserts)
        config = LaunchConfig(grid=1, block=len(tensors[1]))
        launch(stream, config, kernel, *(tensor.data_ptr() for tensor in tensors), *numbers)

    return look_up


def numba(asserts):
    from numba import cuda

    cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False
    # Numba's own assert is no device-side assert, so one is linked in.
    source = cuda.PTXSource(_compile("ptx", lineinfo=True, relocatable_device_code=True).code)
    check_id = cuda.declare_device("check_id", "int32(int64, int64)", link=source)

    def look_up(table, ids, out):
        i = cuda.grid(1)
        if asserts:
            check_id(ids[i], len(table))
        out[i] = 2 * table[ids[i]]

    kernel = cuda.jit(look_up, lineinfo=True, lto=False)

    def launch(*tensors):
        stream = cuda.external_stream(torch.cuda.current_stream().cuda_stream)
        arrays = [cuda.as_cuda_array(tensor, sync=False) for tensor in tensors]
        kernel[1, len(tensors[1]), stream](*arrays)

    return launch


def pytorch_nvrtc(asserts):
    kernel = torch.cuda._compile_kernel(CUDA_SOURCE, "look_up", nvcc_options=["-lineinfo"])

    def look_up(table, ids, out):
        kernel(block=(len(ids), 1, 1), args=[table, ids, out, len(table), int(asserts)])

    return look_up


def import_cupy():
    """On the simulator, only kernels that were built with line information compute."""
    import cupy
    from cupy_backends.cuda.api import runtime

    if SIMULATED:
        from cudasim import static_runtime

        static_runtime.replace(runtime.__file__)
    return cupy


def cupy(asserts):
    cupy = import_cupy()
    kernel = cupy.RawKernel(CUDA_SOURCE, "look_up", options=("-lineinfo",))

    def look_up(*tensors):
        numbers = np.int32(len(tensors[0])), np.int32(asserts)
        kernel((1,), (len(tensors[1]),), (*(np.uint64(x.data_ptr()) for x in tensors), *numbers))

    return look_up

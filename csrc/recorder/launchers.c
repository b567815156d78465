#include "launchers.h"
#include "os/libraries.h"

/* All of these are open source, and none holds a static copy of the CUDA runtime. */
static const char *const keepers[] = {
    "libtorch_cuda.so",      /* Inductor's static launcher, and run-time compiled kernels */
    "cuda_utils.*so",        /* Triton */
    "__triton_launcher.*so", /* older Tritons have one for each signature */
    "cuda/bindings/_internal/driver.*so",   /* also under Numba and cuda.core */
    "cuda/bindings/_bindings/cydriver.*so", /* its earlier name */
    "cupy_backends/cuda/api/driver.*so",
    "cupy_backends/cuda/libs/cusparse.*so",
    "xla_cuda_plugin.so",
    "jax_cuda*_plugin/*.so",
    NULL,
};

/* These only make look-ups for others. */
static const char *const finders[] = {
    "libtorch_cpu.so",
    "jaxlib/libjax_common.so", /* it loads XLA */
    "_ctypes.*so",             /* CuPy's way */
    "libpython3*.so*",         /* ctypes can be built into this, or into the program itself */
    "",
    NULL,
};

static const char *const closed[] = {
    "libcuda.so*",
    "libcudart*.so*",
    "libcublas*.so*",
    "libcudnn*.so*",
    "libcufft*.so*",
    "libcusparse*.so*",
    "libcusolver*.so*",
    "libcurand*.so*",
    "libcupti*.so*",
    "libcutensor*.so*",
    "libcufile*.so*",
    "libnvidia-*.so*",
    NULL,
};

static const char *const recorded[] = {
    "libcuda.so*",     "libcudart*.so*", "libcublas*.so*",
    "libcudnn*.so*",   "libcufft.so*",   "libcusparse*.so*",
    "libcusolver.so*", "libnccl*.so*",   NULL,
};

static bool is_among(const char *path, const char *const *patterns)
{
    while (*patterns && !path_ends_with(path, *patterns))
        patterns++;
    return *patterns;
}

bool launcher_looks_up(const char *path)
{
    return is_among(path, keepers) || is_among(path, finders);
}

bool launcher_keeps_functions(const char *path)
{
    return is_among(path, keepers);
}

bool library_is_closed(const char *path)
{
    return is_among(path, closed);
}

bool library_is_recorded(const char *path)
{
    return is_among(path, recorded);
}

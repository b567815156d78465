"""Builds the simulator's libraries into tests/sim/build, under names that hash their inputs."""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from . import headers

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PRODUCT_KERNELS = ROOT.parents[1] / "csrc" / "kernels" / "kernels.cu"

_WARNINGS = ["-Wall", "-Wextra", "-Werror"]
_COMPILE = ["g++", "-std=c++17", "-O2", "-fPIC", "-fno-plt", "-fno-semantic-interposition"]
_COMPILE += ["-fno-strict-aliasing", "-fno-gnu-unique", *_WARNINGS]
# A private libstdc++ keeps the process free to load any version of it, or none. -Bsymbolic keeps
# calls between our own entry points out of the tables that a recorder patches.
_LINK = ["g++", "-shared", "-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL"]
_LINK += ["-Wl,-Bsymbolic-functions,-z,defs,--gc-sections", "-pthread"]
_EXPORTS = ROOT / "exports.map"
# See device/access.cpp.
_INSTRUMENT = ["-fsanitize=thread,alignment", "-fno-sanitize-recover=alignment"]
_INSTRUMENT += ["--param=tsan-instrument-func-entry-exit=0", "-Wno-unknown-pragmas"]
_KERNEL_NAME = re.compile(r"__attribute__\(\(noinline, used\)\)\s*void\s+(\w+)\s*\(")
_HEADER_PACKAGES = {
    "cuda.h": "nvidia-cuda-runtime",
    "nvml.h": "nvidia-nvml-dev",
    "crt/host_defines.h": "nvidia-cuda-crt (for CUDA 12, nvidia-cuda-nvcc-cu12)",
}


class BuildError(Exception):
    pass


class Built(NamedTuple):
    preloaded: list[Path]
    driver_directory: Path
    python_path: list[Path]
    kernels: list[Path]


def build(more_kernels=()):
    libraries = _libraries()
    sources = [PRODUCT_KERNELS, ROOT / "device/selftest.cu", *more_kernels]
    runtime = [libraries / "libcudasim_runtime.so"] if headers.needs_runtime() else []
    return Built(
        preloaded=[libraries / "libcudasim.so", *runtime],
        driver_directory=libraries / "driver",
        python_path=[_frameless(), *_get_kernel()] if runtime else [],
        kernels=[_kernels(source) / "kernels.so" for source in sources],
    )


def include_flags():
    directories = headers.include_directories()
    wanted = list(_HEADER_PACKAGES) if headers.needs_runtime() else ["cuda.h", "nvml.h"]
    for header in wanted:
        if headers.locate(header, directories) is None:
            raise BuildError(
                f"no {header}: pip install {_HEADER_PACKAGES[header]} or set CUDA_HOME"
            )
    return [f"-isystem{directory}" for directory in directories]


def _digest(*parts):
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.read_bytes() if isinstance(part, Path) else repr(part).encode())
    return digest.hexdigest()[:16]


def _files(pattern):
    return sorted(ROOT.glob(pattern))


def _run(*command):
    # The compiler must not inherit a simulator or a sanitizer.
    clean = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        done = subprocess.run(command, env=clean, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise BuildError(f"{command[0]} is not installed") from None
    if done.returncode != 0:
        raise BuildError(f"{' '.join(map(str, command))}\n{done.stderr}")
    return done.stdout


def _cached(name, make):
    """Returns the directory that make() fills. It appears whole, and is made only once."""
    directory = BUILD / name
    if directory.is_dir():
        return directory
    BUILD.mkdir(exist_ok=True)
    with open(BUILD / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.is_dir():
            draft = BUILD / f"{name}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            make(draft)
            draft.rename(directory)
        Path(lock.name).unlink(missing_ok=True)
    return directory


def _objects(sources, flags):
    from concurrent.futures import ThreadPoolExecutor

    def compile_one(source):
        name = (
            f"{source.stem}-{_digest(*_with_local_includes(source), _COMPILE, flags, _versions())}"
        )
        return _cached(name, lambda out: _run(*_COMPILE, *flags, "-c", source, "-o", out / "o.o"))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [directory / "o.o" for directory in pool.map(compile_one, sources)]


@functools.cache
def _versions():
    """Stands for the contents of NVIDIA's headers, which take too long to hash."""
    return headers.locate("cuda.h", headers.include_directories()).stat().st_size


@functools.cache
def _libraries():
    flags = include_flags()
    parts = ["core", "ptx", "driver", "nvml", *(["runtime"] if headers.needs_runtime() else [])]
    inputs = [path for part in parts for path in _files(f"{part}/*")]

    def link(part, output, *more):
        objects = _objects(_files(f"{part}/*.cpp"), flags)
        options = f"-Wl,-soname,{output.name},--version-script,{_EXPORTS}"
        _run(*_LINK, *objects, *more, options, "-o", output)

    def make(out):
        if sys.stderr.isatty():
            print("Building the simulated GPU...", file=sys.stderr)
        core = out / "libcudasim.so"
        (out / "driver").mkdir()
        link("core", core, *_objects(_files("ptx/*.cpp"), ["-fvisibility=hidden"]))
        link("driver", out / "driver/libcuda.so.1", core)
        (out / "driver/libcuda.so").symlink_to("libcuda.so.1")  # Triton 3.4 links with -lcuda
        link("nvml", out / "driver/libnvidia-ml.so.1", core)
        if "runtime" in parts:
            link("runtime", out / "libcudasim_runtime.so", core)

    recipe = [*_files("device/*.h"), Path(__file__), _EXPORTS, flags, _versions()]
    return _cached(f"libraries-{_digest(*inputs, *recipe)}", make)


@functools.cache
def _frameless():
    source = ROOT / "python/frameless.c"
    command = ["gcc", "-shared", "-fPIC", "-O2", *_WARNINGS, source]
    command += ["-isystem", sysconfig.get_path("include")]
    return _cached(
        f"frameless-{_digest(source)}",
        lambda out: _run(*command, "-o", out / "cudasim_frameless.abi3.so"),
    )


@functools.cache
def _get_kernel():
    """Layer 3's way to the real kernels, if PyTorch has none of its own."""
    torch = headers.torch_directory()
    if torch is None or "def get_kernel(" in (torch / "library.py").read_text():
        return []
    source = ROOT / "python/get_kernel.cpp"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", *_WARNINGS, source]
    command += ["-fno-access-control", f"-L{torch}/lib", "-ltorch_python", "-ltorch_cpu", "-lc10"]
    command += ["-isystem", sysconfig.get_path("include"), "-isystem", torch / "include"]

    def make(out):
        # pybind11 shares types only between modules that claim the same compiler ABI.
        binary = (torch / "lib/libtorch_python.so").read_bytes()
        abi = re.search(rb"__pybind11_internals_\w+(_cxxabi\d+)", binary)[1].decode()
        _run(*command, f'-DPYBIND11_BUILD_ABI="{abi}"', "-o", out / "cudasim_get_kernel.so")

    inputs = source, torch / "version.py", sys.version_info[:2]
    return [_cached(f"get-kernel-{_digest(*inputs)}", make)]


def _with_local_includes(source):
    names = re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
    return [
        source,
        *(path for name in names for path in _with_local_includes(source.parent / name)),
    ]


def _kernels(source):
    """Compiles a .cu file for the host, with a table of its kernels."""
    hidden = ["-fvisibility=hidden"]
    as_host_code = [*_COMPILE, *hidden, "-include", ROOT / "device/shim.h", "-x", "c++"]

    def make(out):
        names = dict.fromkeys(_KERNEL_NAME.findall(_run(*as_host_code, "-E", "-P", source)))
        rows = "".join(f"CUDASIM_KERNEL({name}), " for name in names)
        (out / "table.cpp").write_text(
            f'#include "{source}"\n'
            f'extern "C" constexpr sim::HostKernel cudasim_kernels[] = {{{rows}{{}}}};\n'
        )
        _run(*as_host_code, *_INSTRUMENT, "-c", out / "table.cpp", "-o", out / "table.o")
        support = _objects(_files("device/*.cpp"), hidden)
        _run(*_LINK, out / "table.o", *support, "-o", out / "kernels.so")

    inputs = [*_with_local_includes(source), *_files("device/*"), _COMPILE, _LINK, _INSTRUMENT]
    return _cached(f"kernels-{_digest(*inputs)}", make)

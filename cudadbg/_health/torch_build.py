"""Whether the installed PyTorch can run on a GPU."""

import contextlib
import functools
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

_GET_ONE = "https://pytorch.org/get-started/locally/"


class Build(NamedTuple):
    version: str
    cuda: str | None
    architectures: list[str]  # empty if not known


def installed() -> Build | None:
    """Reads PyTorch's files. Asking it for its architectures would break every later fork."""
    with contextlib.suppress(ImportError, KeyError, OSError, ValueError):
        spec = importlib.util.find_spec("torch")
        return _read(Path(spec.origin).parent) if spec and spec.origin else None
    return None


@functools.cache
def _read(package: Path) -> Build:
    text = (package / "version.py").read_text()
    fields = dict(re.findall(r"""^(\w+)[^=\n]*= ['"](.*)['"]$""", text, re.MULTILINE))
    # The header has the flags that torch.cuda.get_arch_list() is made from.
    header = package / "include" / "ATen" / "cuda" / "CUDAConfig.h"
    architectures = re.findall(r"code=(\w+)", header.read_text()) if header.exists() else []
    return Build(fields["__version__"], fields.get("cuda"), architectures)


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture)
    if not match:
        return False
    built = (int(match[2]), int(match[3]))
    if match[4] == "a":
        return built == capability
    # PTX is compiled for any later GPU; machine code runs within its own generation.
    is_portable = match[1] == "compute" and not match[4]
    return built <= capability and (is_portable or built[0] == capability[0])


def lacks_cuda(build: Build) -> str | None:
    if build.cuda is not None:
        return None
    kind = "a build for AMD's GPUs" if "rocm" in build.version else "a CPU build"
    return (
        f"PyTorch {build.version} is {kind}, so it cannot use an NVIDIA GPU. Install a CUDA "
        f"build: {_GET_ONE}"
    )


def mismatch(build: Build, gpu: str, capability: tuple[int, int], driver_cuda: int) -> str | None:
    """Says why this build cannot run on the GPU. `driver_cuda` is 12040 for CUDA 12.4."""
    name = f"PyTorch {build.version}"
    if build.cuda is None:
        return None
    if int(build.cuda.split(".")[0]) > driver_cuda // 1000:
        return (
            f"{name} was built for CUDA {build.cuda}, but the driver supports only CUDA "
            f"{driver_cuda // 1000}.{driver_cuda % 1000 // 10}. Update the driver, or install a "
            f"build for it: {_GET_ONE}"
        )
    if build.architectures and not any(_runs_on(a, capability) for a in build.architectures):
        return (
            f"{name} has no code for the {gpu} (sm_{capability[0]}{capability[1]}), only for "
            f"{', '.join(build.architectures)}. Its kernels will fail with 'no kernel image is "
            f"available'. Install a build for this GPU: {_GET_ONE}"
        )
    return None

"""Whether the installed PyTorch can run on a GPU."""

import importlib.util
import re
import sys
from pathlib import Path
from typing import NamedTuple

from . import is_loaded

_GET_ONE = "https://pytorch.org/get-started/locally/"


class Build(NamedTuple):
    version: str
    cuda: str | None
    architectures: list[str]  # empty if not known


def installed() -> Build | None:
    """The list of architectures is known only if the program has imported PyTorch."""
    if is_loaded():
        torch = sys.modules["torch"]
        # torch.cuda.get_arch_list() would start the driver.
        flags = torch._C._cuda_getArchFlags() if torch.version.cuda else ""
        return Build(str(torch.__version__), torch.version.cuda, (flags or "").split())
    try:
        spec = importlib.util.find_spec("torch")
        text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    except (OSError, ValueError):
        return None
    fields = dict(re.findall(r"""^(\w+)[^=\n]*= ['"](.*)['"]$""", text, re.MULTILINE))
    return Build(fields["__version__"], fields.get("cuda"), []) if "__version__" in fields else None


def load() -> None:
    """For the command line, which can afford the import."""
    import torch  # noqa: F401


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


def problem(build: Build, gpu: str, capability: tuple[int, int], driver_cuda: int) -> str | None:
    """`driver_cuda` is as the driver gives it: 12040 for 12.4."""
    name = f"PyTorch {build.version}"
    if build.cuda is None:
        return f"{name} is a CPU build, so it cannot use the GPU. Install a CUDA build: {_GET_ONE}"
    if int(build.cuda.split(".")[0]) > driver_cuda // 1000:
        return (
            f"{name} was built for CUDA {build.cuda}, but the driver supports only CUDA "
            f"{driver_cuda // 1000}. Update the driver, or install a build for it: {_GET_ONE}"
        )
    if build.architectures and not any(_runs_on(a, capability) for a in build.architectures):
        return (
            f"{name} has no code for the {gpu} (sm_{capability[0]}{capability[1]}), only for "
            f"{', '.join(build.architectures)}. Its kernels will fail with 'no kernel image is "
            f"available'. Install a build for this GPU: {_GET_ONE}"
        )
    return None

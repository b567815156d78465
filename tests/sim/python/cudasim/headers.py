"""Finds NVIDIA's headers: in its pip packages, or else in a CUDA Toolkit."""

import os
import re
import sys
from pathlib import Path


def _package_roots():
    return [Path(entry) for entry in sys.path if entry and Path(entry, "nvidia").is_dir()]


def torch_directory():
    """Found by path, since importing PyTorch takes seconds."""
    candidates = (Path(entry, "torch") for entry in sys.path)
    return next((path for path in candidates if (path / "version.py").is_file()), None)


def _torch_cuda_major():
    torch = torch_directory()
    text = (torch / "version.py").read_text() if torch else ""
    match = re.search(r"^cuda\b.*= ['\"](\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None


def include_directories():
    """Best first. The runtime's structs change between major versions, so PyTorch's is chosen."""
    merged = ["nvidia/cu1*/include"]  # from CUDA 13 on, the packages share a directory
    separate = [
        f"nvidia/{package}/include"
        for package in ("cuda_runtime", "cuda_nvcc", "cuda_cccl", "cublas", "nvml_dev")
    ]
    patterns = separate + merged if _torch_cuda_major() == 12 else merged + separate
    patterns += [f"nvidia/{name}/include" for name in ("cudnn", "nccl", "cusparse", "cusolver")]
    found = [
        directory
        for pattern in patterns
        for root in _package_roots()
        for directory in sorted(root.glob(pattern), reverse=True)
    ]
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    found.append(Path(toolkit, "include"))
    return [directory.resolve() for directory in found if directory.is_dir()]


def needs_runtime():
    """Whether PyTorch's CUDA build is installed, or at least the libraries that it brings."""
    has_libraries = any(Path(root, "nvidia/cudnn").is_dir() for root in _package_roots())
    return _torch_cuda_major() is not None or has_libraries


def locate(header, directories):
    return next((path / header for path in directories if (path / header).is_file()), None)

"""Which of the packages that the product and its tests use are installed."""

import re
import tomllib
from importlib import metadata

from support import ROOT


def _normal(name):
    """CuPy's name, such as cupy-cuda13x, loses its CUDA version."""
    return re.sub(r"-cuda\d+x$", "", re.sub(r"[-_.]+", "-", name.lower()))


def expected():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for_tests = (ROOT / "requirements-test.txt").read_text().splitlines()
    # NVIDIA's packages there stand in for a CUDA Toolkit.
    wanted = [line for line in for_tests if not line.startswith("nvidia-")]
    wanted += [*project["dependencies"], "setuptools", "triton", "cupy"]
    return sorted({_normal(name[0]) for line in wanted if (name := re.match(r"[\w.-]+", line))})


def survey():
    # Reversed, so that the one which Python would import wins.
    found = reversed(list(metadata.distributions()))
    versions = {_normal(each.name): each.version for each in found if each.name}
    return {
        "installed": {name: versions[name] for name in expected() if name in versions},
        "missing": [name for name in expected() if name not in versions],
    }

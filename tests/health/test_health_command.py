"""`cudadbg health`."""

import json
import os

import pytest

from support import SIMULATED, children

pytestmark = pytest.mark.sanitized

if SIMULATED:
    import cudasim

simulator = pytest.mark.simulator


def command(folder, *options, version="2.9.0+cu126", cuda="12.6", **settings):
    """Runs `cudadbg health` where the installed PyTorch seems to be that version."""
    (folder / "torch").mkdir()
    (folder / "torch" / "__init__.py").write_text("raise SystemExit('it was imported')")
    (folder / "torch" / "version.py").write_text(
        f"__version__ = {version!r}\ncuda: str | None = {cuda!r}\n"
    )
    env = cudasim.environment(**settings) if settings else dict(os.environ)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))
    return children.python("-m", "cudadbg", "health", *options, env=env)


@simulator
@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ({"devices": 1}, "unused", ""),
        ({"driver": False}, "no_driver", "libcuda.so.1"),
        ({"devices": 0}, "no_device", "Change runtime type"),
        ({"init_error": 803}, "driver_error", "different versions"),
        ({"init_error": 999}, "driver_error", "nvidia_uvm"),
        ({"driver_version": 11040}, "unused", "CUDA 12.6, but the driver supports only CUDA 11.4"),
        ({"devices": 1, "version": "2.9.0+cpu", "cuda": None}, "unused", "+cpu is a CPU build"),
        ({"driver": False, "version": "2.9.0+cpu", "cuda": None}, "no_driver", "is a CPU build"),
    ],
)
def test_the_command(tmp_path, settings, status, words):
    result = command(tmp_path, "--json", **settings)
    facts = json.loads(result.stdout)
    assert (facts["status"], facts["ok"]) == (status, status == "unused")
    assert result.returncode == (status != "unused")
    assert words in facts["advice"] and bool(words) == bool(facts["advice"])
    assert bool(facts["devices"]) == facts["ok"]


def test_the_command_prints_text(tmp_path):
    result = command(tmp_path)
    assert result.returncode == (0 if result.stdout.startswith("unused: ") else 1)
    assert result.stdout.split(":")[0] in ("unused", "no_driver", "no_device") and not result.stderr


def test_a_bad_timeout_on_the_command_line(tmp_path):
    result = command(tmp_path, "--timeout", "soon")
    assert result.returncode == 2 and "'soon' is not a number of seconds" in result.stderr

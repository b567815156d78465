"""The kernels as they are shipped."""

import platform
import re
import subprocess

import pytest

from cudadbg import _core
from support import ROOT, faults

CHECKS, SMALL = _core.ptx()
CHECK_BODIES = [body for body in CHECKS.split(".entry ") if body.startswith("cudadbg_check")]
PARAMETERS = {
    "check": "CheckLaunch",
    "spin": "SpinLaunch",
    "mark": "MarkLaunch",
    "survey": "SurveyLaunch",
}


@pytest.mark.parametrize("ptx", [CHECKS, SMALL], ids=["checks", "small"])
@pytest.mark.every_processor
def test_old_drivers_and_gpus_can_load_it(ptx):
    if ptx.startswith("// Offline build"):
        pytest.skip("an offline build's PTX comes from the local nvcc, and is not shipped")
    version = tuple(map(int, re.search(r"^\.version (\d+)\.(\d+)", ptx, re.M).groups()))
    assert version <= ((8, 0) if platform.machine() == "x86_64" else (8, 3))
    assert int(re.search(r"^\.target sm_(\d+)", ptx, re.M)[1]) <= 60


@pytest.mark.parametrize("gpu", ["sm_75", "sm_90", "sm_120"])
def test_it_assembles_without_spills(gpu, tmp_path):
    for ptx, kernels in ((CHECKS, 7), (SMALL, 2)):
        (tmp_path / "k.ptx").write_text(ptx)
        command = [faults.tool("ptxas"), "-v", f"-arch={gpu}", "k.ptx", "-o", "k.cubin"]
        report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report.stderr)
        assert frames == [("0", "0")] * kernels


def test_each_check_has_wide_loads_and_a_warp_reduction():
    assert len(CHECK_BODIES) == 4
    for body in CHECK_BODIES:
        assert len(re.findall(r"\bld(\.global)?(\.nc)?\.(v2\.[ub]64|v4\.[ub]32)", body)) >= 4
        assert "shfl.sync.bfly" in body and ".local" not in body


@pytest.mark.parametrize("body", CHECK_BODIES, ids=lambda body: body.split("(")[0])
def test_only_a_failure_pays_for_system_wide_fences(body):
    """Reads the stores to the Verdict, by offset, and the fences, in each run of straight code."""
    failed, done = "64", "72"
    event = r"st\.volatile\S*\s+\[%\w+\+?(\d*)\]|(?:membar|fence)\S*\.(sys)"
    runs = [
        [fence or offset or "0" for offset, fence in re.findall(event, code)]
        for code in re.split(r"^\$\w+:|\bbra\b", body, flags=re.M)
    ]
    failure, ending = (run for run in runs if run)
    assert sorted(failure[:-3], key=int) == [str(offset) for offset in range(0, int(failed), 8)]
    assert failure[-3:] == ["sys", failed, "sys"]
    assert ending == [done]


def test_parameter_layout_matches_the_c_code(tmp_path):
    """The C compiler's sizes and offsets against the device compiler's, field by field."""
    header = re.sub(
        r"/\*.*?\*/",
        "",
        "".join(
            (ROOT / "csrc/kernels" / name).read_text()
            for name in ("rule.h", "parameters.h", "survey.h")
        ),
        flags=re.S,
    )
    facts = []
    for body, struct in re.findall(r"typedef struct \{(.*?)\} (\w+);", header, re.S):
        facts += [f"sizeof({struct})", f"__alignof__({struct})"]
        facts += [f"offsetof({struct}, {f})" for f in re.findall(r"(\w+)(?:\[\w+\])?[,;]", body)]
    assert "offsetof(CheckLaunch, layout)" in facts and "offsetof(Verdict, done)" in facts
    prints = "".join(f'printf("%zu\\n", {fact});' for fact in facts)
    includes = '#include <stddef.h>\n#include <stdio.h>\n#include "survey.h"\n'
    (tmp_path / "host.c").write_text(f"{includes}int main(void) {{ {prints} }}")
    subprocess.run(
        ["cc", f"-I{ROOT}/csrc/kernels", "host.c", "-o", "host"], cwd=tmp_path, check=True
    )
    output = subprocess.check_output([tmp_path / "host"], text=True)
    on_host = dict(zip(facts, map(int, output.split()), strict=True))

    asserts = "".join(f'static_assert({fact} == {n}, "");\n' for fact, n in on_host.items())
    (tmp_path / "device.cu").write_text(includes + asserts)
    command = [faults.tool("nvcc"), "-ptx", f"-I{ROOT}/csrc/kernels", "device.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)

    entries = re.findall(r"\.entry cudadbg_([a-z]+)\w*\(([^)]*)\)", CHECKS + SMALL)
    assert len(entries) == 9
    for kernel, parameters in entries:
        declared = re.fullmatch(r"\s*\.param \.align (\d+) \.b8 \w+\[(\d+)\]\s*", parameters)
        struct = PARAMETERS[kernel]
        expected = on_host[f"__alignof__({struct})"], on_host[f"sizeof({struct})"]
        assert tuple(map(int, declared.groups())) == expected

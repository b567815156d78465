"""The machine code of the checks' loops. These are static counts from ptxas, and not timings."""

import json
import subprocess
import sys

import pytest

from cudadbg import _core
from support import ROOT

LIMITS = {"check": 5, "copy": 6, "shifted copy": 6}

# A loop with one vector load, in which each round of mixing is an instruction or more.
SMALL_KERNEL = """
.version 8.0
.target sm_60
.address_size 64
.visible .entry cudadbg_check_8(.param .u64 start, .param .u64 end)
{{
    .reg .pred %more, %rare;
    .reg .b32 %a, %b, %c, %d, %sum;
    .reg .b64 %at, %end;
    ld.param.u64 %at, [start];
    ld.param.u64 %end, [end];
    mov.b32 %sum, 0;
STEP:
    .pragma "nounroll";
    ld.global.v4.u32 {{%a, %b, %c, %d}}, [%at];
    mad.lo.s32 %sum, %sum, %a, %b;
    mad.lo.s32 %sum, %sum, %c, %d;
    setp.eq.s32 %rare, %sum, 7;
    @%rare bra ASIDE;
BACK:
    add.s64 %at, %at, 16;
    setp.lt.u64 %more, %at, %end;
    @%more bra STEP;
    st.global.u32 [%end], %sum;
    ret;
ASIDE:
    {mixing}
    bra BACK;
}}
"""


def command(*arguments):
    tool = [sys.executable, ROOT / "tools" / "instruction-counts"]
    return subprocess.check_output([*tool, *arguments], text=True)


def over_the_limit(rows):
    return [(r["bits"], r["job"], r["per_byte"]) for r in rows if r["per_byte"] > LIMITS[r["job"]]]


@pytest.mark.parametrize("gpu", ["sm_75", "sm_90"])
def test_every_vector_loop_is_within_its_limit(gpu):
    if _core.ptx()[0].startswith("// Offline build"):
        pytest.skip("an offline build's PTX comes from the local nvcc, and is not shipped")
    rows = json.loads(command("--json", gpu))
    steps = {"check": (64, 16), "copy": (64, 16), "shifted copy": (32, 16)}
    assert [(row["bits"], row["job"], row["step_bytes"]) for row in rows] == [
        (bits, job, step) for bits in (8, 16, 32, 64) for job in steps for step in steps[job]
    ]
    assert over_the_limit(rows) == []


@pytest.mark.parametrize(("rounds", "is_over"), [(20, False), (80, True)])
def test_a_loop_is_counted_with_its_side_paths(rounds, is_over, tmp_path):
    ptx = tmp_path / "small.ptx"
    ptx.write_text(SMALL_KERNEL.format(mixing="mad.lo.s32 %sum, %sum, %sum, %a;\n" * rounds))
    (row,) = json.loads(command("--json", "--ptx", ptx, "sm_75"))
    assert rounds < len(row["listing"]) == 16 * row["per_byte"] < rounds + 20
    assert bool(over_the_limit([row])) == is_over

    _, summary, *listing = command("--listing", "--ptx", ptx, "sm_75").splitlines()
    assert summary.split()[:5] == ["sm_75", "8", "check", "16", str(len(row["listing"]))]
    assert [line.strip() for line in listing if line] == row["listing"]

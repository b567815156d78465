"""Answers worked out from the PTX manual. On a real GPU, these test the simulator's reading."""

import re
import subprocess

import pytest

from support import faults, ptx_kernels

pytestmark = [pytest.mark.gpu]

# The answer is what the last statement leaves in its first register.
ANSWERS = {
    "add.s32 r0, 0x7fffffff, 1": 0x80000000,
    "add.cc.u32 r0, 0xffffffff, 2; addc.u32 r0, 5, 0": 6,
    "sub.cc.u64 d0, 1, 2; subc.u64 d0, 5, 1": 3,
    "mad.lo.cc.u32 r0, 0xffffffff, 1, 1; madc.hi.u32 r0, 0x80000000, 4, 7": 10,
    "mul.hi.s32 r0, -2, 3": 0xFFFFFFFF,
    "mul.hi.u32 r0, -2, 3": 2,
    "mul.hi.u64 d0, -1, -1": 2**64 - 2,
    "mul.hi.s64 d0, -1, 5": 2**64 - 1,
    "mul.wide.s16 r0, -2, 3": 2**32 - 6,
    "mad.wide.u32 d0, 0xffffffff, 2, 0x100000000": 0x2FFFFFFFE,
    "div.s32 r0, -7, 2": 2**32 - 3,
    "rem.s32 r0, -7, 2": 2**32 - 1,
    "div.u32 r0, -7, 2": 2**31 - 4,
    "min.s16 h0, -1, 1": 0xFFFF,
    "min.u16 h0, -1, 1": 1,
    "abs.s64 d0, -5": 5,
    "shr.s32 r0, -8, 40": 0xFFFFFFFF,
    "shr.u32 r0, -8, 1": 0x7FFFFFFC,
    "shl.b32 r0, 1, 32": 0,
    "shf.l.wrap.b32 r0, 0x80000000, 1, 33": 3,
    "shf.r.clamp.b32 r0, 1, 2, 40": 2,
    "prmt.b32 r0, 0x03020180, 0x07060504, 0x7851": 0x07FF0501,
    "lop3.b32 r0, 0xf0, 0xcc, 0xaa, 0x96": 0x96,
    "bfe.s32 r0, 0xf50, 4, 8": 0xFFFFFFF5,
    "bfe.u32 r0, 0xf50, 4, 8": 0xF5,
    "bfe.s32 r0, 0x80000000, 28, 8": 0xFFFFFFF8,
    "bfi.b32 r0, 0xff5, 0xffff, 4, 8": 0xFF5F,
    "bfind.s32 r0, -5": 2,
    "bfind.shiftamt.u32 r0, 5": 29,
    "bfind.u32 r0, 0": 0xFFFFFFFF,
    "brev.b32 r0, 3": 0xC0000000,
    "popc.b64 r0, -2": 63,
    "clz.b32 r0, 5": 29,
    "mov.b32 r1, 0x12345678; mov.b32 {h0, h1}, r1; mov.b32 r0, {h1, h0}": 0x56781234,
    "setp.lt.s32 p0, -1, 0; selp.b32 r0, 1, 0, p0": 1,
    "setp.lt.u32 p0|p1, -1, 0; selp.b32 r0, 1, 0, p1": 1,
    "setp.eq.s32 p0, 0, 0; setp.eq.and.s32 p1, 0, 0, !p0; selp.b32 r0, 1, 0, p1": 0,
    "setp.ne.f32 p0, 0f7FC00000, 0f00000000; selp.b32 r0, 1, 0, p0": 0,
    "setp.neu.f32 p0, 0f7FC00000, 0f00000000; selp.b32 r0, 1, 0, p0": 1,
    "setp.eq.ftz.f32 p0, 0f00000001, 0f00000000; selp.b32 r0, 1, 0, p0": 1,
    "set.gt.u32.f32 r0, 2.0, 1.0": 0xFFFFFFFF,
    "testp.finite.f32 p0, 0f7F800000; selp.b32 r0, 1, 0, p0": 0,
    # 1 + 2**-24 lies halfway between two floats.
    "add.rn.f32 r0, 0f3F800000, 0f33800000": 0x3F800000,
    "add.rp.f32 r0, 0f3F800000, 0f33800000": 0x3F800001,
    "fma.rm.f32 r0, 0fBF800000, 0f3F800000, 0f80000001": 0xBF800001,
    # The product is halfway, and an addend that a double would lose breaks the tie.
    "fma.rn.f32 r0, 0f3F800800, 0f3F800800, 0f0D800000": 0x3F801001,
    "mul.f32 r0, 0f00800000, 0.5": 0x00400000,
    "mul.ftz.f32 r0, 0f00800000, 0.5": 0,
    "add.sat.f32 r0, 1.0, 2.0": 0x3F800000,
    "div.rn.f64 d0, 1.0, 3.0": 0x3FD5555555555555,
    "max.f32 r0, 0f7FC00000, 1.0": 0x3F800000,
    "max.NaN.f32 r0, 0f7FC00000, 1.0": 0x7FFFFFFF,
    "min.f32 r0, 0f00000000, 0f80000000": 0x80000000,
    "copysign.f32 r0, -1.0, 2.0": 0xC0000000,
    "mov.b32 r1, 0x40003c00; add.f16x2 r0, r1, r1": 0x44004000,
    "mov.b16 h1, 0x4000; fma.rn.bf16 h0, h1, h1, h1": 0x40C0,
    "mov.b32 r1, 0x1ff; cvt.s32.s8 r0, r1": 0xFFFFFFFF,
    "mov.b32 r1, 300; cvt.sat.u8.s32 r0, r1": 255,
    "cvt.rni.s32.f32 r0, 2.5": 2,
    "cvt.rmi.s32.f32 r0, -2.5": 2**32 - 3,
    "cvt.rzi.u32.f32 r0, -2.5": 0,
    "cvt.rzi.s32.f32 r0, 0f7F800000": 0x7FFFFFFF,
    "cvt.rzi.s32.f32 r0, 0f7FC00000": 0,
    "cvt.rpi.f32.f32 r0, 1.25": 0x40000000,
    "cvt.rn.f32.u64 r0, 0x8000008000000001": 0x5F000001,
    "cvt.rz.f32.s32 r0, 0x7fffffff": 0x4EFFFFFF,
    "cvt.rn.f16.f32 h0, 65520.0": 0x7C00,
    "cvt.rz.f16.f32 h0, 70000.0": 0x7BFF,
    "cvt.rn.f16.f32 h0, 0f33800000": 1,
    "cvt.rn.f16.f32 h0, 0f80000000": 0x8000,
    "mov.b16 h1, 0x8001; cvt.f32.f16 r0, h1": 0xB3800000,
    "cvt.rn.bf16x2.f32 r0, 0f3F808000, 0f3F818000": 0x3F803F82,
    "cvt.rna.tf32.f32 r0, 0f3F801000": 0x3F802000,
    "st.u8 [memory], 0x80; ld.s8 r0, [memory]": 0xFFFFFF80,
    "st.v2.u32 [memory], {1, 2}; ld.u64 d0, [memory]": 0x200000001,
    "st.u32 [memory], 5; atom.inc.u32 r1, [memory], 5; ld.u32 r0, [memory]": 0,
    "st.u32 [memory], 5; red.min.s32 [memory], -1; ld.u32 r0, [memory]": 0xFFFFFFFF,
    "st.u32 [memory], 5; atom.cas.b32 r1, [memory], 5, 7; atom.cas.b32 r0, [memory], 5, 9": 7,
}

# What each of a warp's lanes is left with in r0.
BY_LANE = {
    "shfl.sync.bfly.b32 r0, thread, 5, 31, -1": lambda lane: lane ^ 5,
    "shfl.sync.up.b32 r0, thread, 3, 0x1800, -1": lambda lane: lane - 3 * (lane % 8 >= 3),
    "shfl.sync.down.b32 r0, thread, 3, 0x181f, -1": lambda lane: lane + 3 * (lane % 8 < 5),
    "shfl.sync.idx.b32 r0, thread, 2, 0x101f, -1": lambda lane: lane // 16 * 16 + 2,
    "setp.lt.u32 p0, thread, 3; vote.sync.ballot.b32 r0, !p0, -1": lambda lane: 0xFFFFFFF8,
    "redux.sync.add.u32 r0, thread, -1": lambda lane: 496,
    "setp.lt.u32 p0, thread, 3; bar.red.popc.u32 r0, 0, p0": lambda lane: 3,
}


def storing_the_answer(statements):
    register = re.findall(r"\S+ ([hrd]\d)", statements.rpartition("; ")[2])[0]
    bits = {"h": 16, "r": 32, "d": 64}[register[0]]
    return f"{statements}; st.u64 [mine], 0; st.b{bits} [mine], {register};"


@pytest.mark.parametrize("statements", ANSWERS)
def test_one_thread(statements):
    assert ptx_kernels.run(storing_the_answer(statements)) == [ANSWERS[statements]]


@pytest.mark.parametrize("statements", BY_LANE)
def test_a_warp(statements):
    expected = list(map(BY_LANE[statements], range(32)))
    assert ptx_kernels.run(storing_the_answer(statements), block=32) == expected


def test_ptxas_accepts_every_case(tmp_path):
    bodies = map(storing_the_answer, [*ANSWERS, *BY_LANE])
    entries = [ptx_kernels.entry(body, f"case{number}") for number, body in enumerate(bodies)]
    (tmp_path / "cases.ptx").write_text(ptx_kernels.HEADER + "".join(entries))
    command = [faults.tool("ptxas"), "-O0", "-arch=sm_80", "cases.ptx", "-o", "cases.cubin"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

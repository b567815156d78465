"""The PTX interpreter: how threads run together, what it checks, and what it refuses."""

import ctypes

import pytest

from support.ptx_kernels import HEADER, driver, entry, launch, load, run

cudasim = pytest.importorskip("cudasim")
pytestmark = pytest.mark.simulator


@pytest.fixture(autouse=True)
def revived():
    yield
    cudasim.revive()


def outcome(body, before="", argument=None, **shape):
    """The CUresult of waiting for the kernel."""
    memory = driver().upload([0] * 64) if argument is None else argument
    assert launch(load(body, before), memory, **shape) == 0
    return driver().status("cuCtxSynchronize")


def test_threads_that_diverge_meet_again_at_a_shuffle():
    count_to_own_rank = """
        mov.u32 r0, 0;
        again: setp.ge.u32 p0, r0, thread; @p0 bra counted; add.u32 r0, r0, 1; bra again;
        swap: shfl.sync.bfly.b32 r0, r0, 31, 31, -1; st.u32 [mine], r0; ret;
        counted: bra swap;
    """
    assert run(count_to_own_rank, block=32) == list(range(31, -1, -1))


def test_a_barrier_orders_the_warps_and_does_not_wait_for_those_that_have_left():
    reverse = """
        setp.ge.u32 p0, r2, 80; @p0 ret;
        mov.u32 r0, cells; mad.lo.u32 r1, r2, 4, r0; st.shared.u32 [r1], thread;
        bar.sync 0;
        mad.lo.s32 r1, r2, -4, r0; ld.shared.u32 r3, [r1+316]; st.u32 [mine], r3;
    """
    words = run(reverse, ".extern .shared .align 4 .b8 cells[];", grid=2, block=100, shared=320)
    assert words == [*range(79, -1, -1), *[0] * 20, *range(179, 99, -1), *[0] * 20]


def test_a_function_is_called_from_two_places_and_reads_a_global():
    function = """
        .global .u32 table[2] = {10, 20};
        .global .u64 second = generic(table) + 4;
        .func (.param .b32 result) add_second(.param .b32 x) {
            .reg .b32 a, b; .reg .b64 at;
            ld.param.b32 a, [x]; ld.global.u64 at, [second]; ld.u32 b, [at];
            add.u32 a, a, b; st.param.b32 [result], a; ret;
        }
    """
    call = """{ .param .b32 in; .param .b32 out; st.param.b32 [in], thread;
                call (out), add_second, (in); ld.param.b32 thread, [out]; }"""
    body = f"setp.eq.u32 p0, thread, 1; @p0 bra once; {call} once: {call} st.u32 [mine], thread;"
    assert run(body, function, block=3) == [40, 21, 42]


@pytest.mark.parametrize("barrier", ["", "bar.sync 0;"])
def test_a_block_can_wait_for_the_one_before_it(barrier):
    chain = f"""
        mov.u64 d0, 0; setp.eq.u32 p0, thread, 0; @p0 bra known;
        poll: ld.volatile.u64 d0, [mine+-8]; {barrier} setp.eq.u64 p0, d0, 0; @p0 bra poll;
        known: add.u64 d0, d0, 1; st.volatile.u64 [mine], d0;
    """
    assert run(chain, grid=20) == list(range(1, 21))


def test_the_lanes_of_a_warp_can_share_a_lock():
    count = """
        take: atom.cas.b32 r0, [memory], 0, 1; setp.ne.u32 p0, r0, 0; @p0 bra take;
        ld.u64 d0, [memory+8]; add.u64 d0, d0, 1; st.u64 [memory+8], d0;
        atom.exch.b32 r0, [memory], 0;
    """
    assert run(count, block=40)[:2] == [0, 40]


BAD_KERNELS = {
    "last word": ("ld.u64 d0, [memory+504];", 0),
    "past the allocation": ("ld.u64 d0, [memory+512];", 700),
    "before it": ("st.global.u8 [memory+-1], 0;", 700),
    "null": ("mov.u64 d0, 0; atom.add.u32 r0, [d0], 1;", 700),
    "masked off": ("setp.eq.u32 p0, 0, 1; @p0 st.u8 [memory+512], 0;", 0),
    "misaligned vector": ("ld.v2.u64 {d0, d1}, [memory+8];", 716),
    "past shared memory": (".shared .u32 cells[4]; st.shared.u32 [cells+16], 1;", 700),
    "past it, generically": (
        ".shared .u32 cells[4]; cvta.shared.u64 d0, cells; st.u32 [d0+16], 1;",
        700,
    ),
    "past local memory": (".local .u32 cells[4]; ld.local.u32 r0, [cells+16];", 700),
    "local memory, generically": (
        ".local .u32 cells[4]; mov.u32 r0, cells; st.local.u32 [r0], 1;"
        "cvta.local.u64 d0, cells; ld.u32 r0, [d0]; setp.ne.u32 p0, r0, 1; @p0 trap;",
        0,
    ),
    "past the parameters": ("ld.param.u64 d0, [argument+8];", 700),
    "trap": ("trap;", 719),
    "barrier against shuffle": (
        "setp.eq.u32 p0, thread, 0; @p0 bar.sync 0; shfl.sync.bfly.b32 r0, r0, 1, 31, -1;",
        719,
    ),
    "two barriers": ("and.b32 r0, thread, 1; bar.sync r0;", 719),
    "outside its own mask": ("shfl.sync.bfly.b32 r0, r0, 1, 31, 1;", 719),
}


@pytest.mark.parametrize("name", BAD_KERNELS)
def test_every_access_and_meeting_is_checked(name):
    body, code = BAD_KERNELS[name]
    assert outcome(body, block=2) == code


def test_freed_and_pageable_memory_cannot_be_reached():
    freed, pageable = driver().upload([0]), ctypes.c_uint64()
    function = load("st.u8 [memory], 1;")  # now, so that nothing is mapped over the freed memory
    driver().call("cuMemFree_v2", freed)
    assert (launch(function, freed), driver().status("cuCtxSynchronize")) == (0, 700)
    cudasim.revive()
    assert outcome("st.u8 [memory], 1;", argument=ctypes.addressof(pageable)) == 700
    assert pageable.value == 0


def test_a_store_to_registered_memory_reaches_the_host_only_with_the_stream():
    page = driver().RegisteredPage()
    page.words[0] = 5
    assert launch(load("red.add.u64 [memory], 1;"), page.address, block=3) == 0
    cudasim.native.settle()
    assert page.words[0] == 5
    driver().call("cuMemHostUnregister", page.host)
    assert page.words[0] == 8


LACKING = {
    "instruction": ("sad.u32 r0, r1, r2, r3;", "", "the instruction is not simulated"),
    "modifier": ("add.sat.s32 r0, r1, r2;", "", ".sat is not simulated here"),
    "type": ("cvt.rn.satfinite.e4m3x2.f32 h0, r1, r2;", "", "its type is not simulated"),
    "operand": ("bar.sync 0, 32;", "", "its last operand is not simulated"),
    "register": ("mov.u32 r0, %smid;", "", "%smid is not known"),
    "function": ("call elsewhere;", ".extern .func elsewhere;", "not in this module"),
    "recursion": ("call again;", ".func again { call again; }", "again is recursive"),
}


@pytest.mark.parametrize("name", LACKING)
def test_what_it_lacks_is_refused_aloud_even_if_never_reached(name, capfd):
    body, before, reason = LACKING[name]
    with cudasim.launch_log() as log:
        assert launch(load(f"ret; {body}", before), 0) == 801
    message = capfd.readouterr().err
    assert log == [] and message.startswith("cudasim: cannot run kernel: ") and reason in message
    assert name == "recursion" or f"`{body.rstrip(';')}`" in message


def test_ptx_that_cannot_be_read_is_refused_with_its_line(capfd):
    text = (HEADER + ".texref picture;\n" + entry("")).encode()
    assert driver().status("cuModuleLoadData", ctypes.byref(ctypes.c_uint64()), text) == 218
    assert "line 4, at `.texref`" in capfd.readouterr().err


def test_the_required_block_size_is_enforced():
    text = (HEADER + ".visible .entry kernel(.param .u64 argument) .reqntid 64 { ret; }").encode()
    function = driver().get(
        "cuModuleGetFunction", driver().get("cuModuleLoadData", text), b"kernel"
    )
    assert [launch(function, 0, block=size) for size in (32, 64, 128)] == [1, 0, 1]

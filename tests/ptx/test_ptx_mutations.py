"""The checks' tests notice one wrong kind of instruction in the shipped PTX, so they run it."""

import ctypes
import mmap
import re
from functools import partial
from pathlib import Path

import pytest

from cudadbg import _core

cudasim = pytest.importorskip("cudasim")
on_tensors = pytest.importorskip("checks.test_checks_torch")
properties = pytest.importorskip("checks.test_check_properties")
pytestmark = [pytest.mark.simulator, pytest.mark.child]

# What is replaced, by text of the same length, and a test that must then fail.
MUTATIONS = {
    "bound off by one": ("setp.le.s64", "setp.lt.s64", partial(properties.test_tensors, "int64")),
    "lost minimum": (
        "min.u32",
        "max.u32",
        partial(
            properties.test_one_bad_value_is_found_in_every_lane_on_the_device, "int8", "check"
        ),
    ),
    "shuffle goes the wrong way": (
        "shfl.sync.bfly",
        "shfl.sync.up  ",
        partial(properties.test_tensors, "float32"),
    ),
    "one thread cannot raise the alarm": (
        "bar.red.or.pred ",
        "bar.red.and.pred",
        on_tensors.test_the_main_job,
    ),
    "blocks merge wrongly": (
        "atom.global.max",
        "atom.global.min",
        on_tensors.test_many_blocks_agree_on_the_first_value_and_the_extremes,
    ),
    "copy shifts the wrong way": (
        "shf.r.wrap",
        "shf.l.wrap",
        partial(properties.test_heads_and_tails_at_every_alignment_on_the_device, "int8"),
    ),
}


def mutate(old, new):
    """Rewrites the PTX in this process's copy of the extension, before the driver is given it."""
    shipped = _core.ptx()[0].encode()
    assert old.encode() in shipped and len(old) == len(new)
    mappings = rf"^(\w+)-(\w+) r.*{re.escape(str(Path(_core.__file__).resolve()))}$"
    for bounds in re.findall(mappings, Path("/proc/self/maps").read_text(), re.MULTILINE):
        start, end = (int(bound, 16) for bound in bounds)
        if (offset := ctypes.string_at(start, end - start).find(shipped)) >= 0:
            pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC  # code may share the pages
            assert ctypes.CDLL(None).mprotect(*pages, access) == 0
            ctypes.memmove(
                start + offset, shipped.replace(old.encode(), new.encode()), len(shipped)
            )
    assert _core.ptx()[0] == shipped.decode().replace(old, new)


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_fails_a_test(name):
    old, new, test = MUTATIONS[name]
    cudasim.configure(ptx=True)
    mutate(old, new)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        test()


def test_the_same_tests_pass_on_the_ptx_as_it_is():
    cudasim.configure(ptx=True)
    for _, _, test in MUTATIONS.values():
        test()


def test_without_the_option_the_ptx_does_not_run():
    old, new, test = MUTATIONS["lost minimum"]
    cudasim.configure(ptx=False)
    mutate(old, new)
    test()

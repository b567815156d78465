"""The guards' overrides come and go, among other libraries' and beside other threads."""

import contextlib
import io
import sys
import threading
import warnings

import pytest

import cudadbg
from support import versions

torch = pytest.importorskip("torch")

from cudadbg._guards import overrides  # noqa: E402
from cudadbg._guards.table import GUARDS  # noqa: E402
from support.guard_cases import F, ramp, start_training, t, without_arithmetic  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.child, pytest.mark.sanitized, versions.needs_guards]


def kernels(names=None):
    names = names or [n for n in torch._C._dispatch_get_all_op_names() if "aten::" in n]
    return {(name, torch._C._dispatch_dump(name)) for name in names}


def override(name, calls, key="CUDA", falls_back=True):
    """Lasts as long as the result does."""
    warnings.simplefilter("ignore")
    library = torch.library.Library("aten", "IMPL")
    beneath = torch.library.get_kernel(f"aten::{name}", key) if falls_back else None

    def kernel(*args):
        calls.append(name)
        return beneath.call_boxed(*args) if beneath else args[1]

    library.impl(name, kernel, key, with_keyset=True, allow_override=True)
    return library


def assert_take_works(is_guarded):
    assert ramp(3).take(t([2])).item() == 3
    if is_guarded:
        with pytest.raises(cudadbg.CheckError):
            ramp(3).take(t([3]))


def test_only_the_tables_ops_are_overridden_and_unwatch_restores_them():
    hooks = torch._C._dispatch_get_computed_kernel_for_dispatch_key, torch._C._DispatchModule.impl
    before = kernels()
    for _ in range(2):
        cudadbg.watch()
        changed = {name.removeprefix("aten::") for name, _ in kernels() - before}
        guards = [guard for guard in GUARDS if not versions.torch_is_before(guard.since)]
        assert changed == {overload for guard in guards for overload in guard.overloads.split()}
        assert_take_works(True)
        cudadbg.unwatch()
        assert kernels() == before
        assert hooks[0] is torch._C._dispatch_get_computed_kernel_for_dispatch_key
        assert hooks[1] is torch._C._DispatchModule.impl


def test_a_block_leaves_the_overrides_for_the_next_until_they_have_long_been_idle():
    x, ids = ramp(3), t([2])
    without_arithmetic()
    before = kernels(["aten::take"])
    for _ in range(3):
        with cudadbg.watch():
            pass
        x.take(ids)
    assert not overrides._removed and kernels(["aten::take"]) != before
    for _ in range(1000):
        x.take(ids)
    assert kernels(["aten::take"]) == before
    with cudadbg.watch(), pytest.raises(cudadbg.CheckError):
        x.take(t([3]))


def test_removed_kernels_are_freed_in_the_end():
    overrides._SECONDS_KEPT = 0
    for _ in range(15):
        cudadbg.watch()
        cudadbg.unwatch()
    assert len(overrides._removed) == overrides._FEWEST_KEPT


@pytest.mark.parametrize("first_call", ["good", "bad"])
def test_an_earlier_override_can_be_removed(first_call):
    calls = []
    earlier = override("take", calls)
    cudadbg.watch()
    assert_take_works(False)
    earlier._destroy()
    if first_call == "bad":
        with pytest.raises(cudadbg.CheckError):
            ramp(3).take(t([3]))
    assert_take_works(True)
    cudadbg.unwatch()
    assert_take_works(False)
    assert calls == ["take"]


def test_an_earlier_override_can_be_torn_down_and_made_again():
    """PyTorch's own overrides do this when their settings change."""
    calls = []
    library = override("take", calls)
    cudadbg.watch()
    for _ in range(3):
        library._destroy()
        library = override("take", calls)
        calls.clear()
        assert_take_works(True)
        assert calls == ["take"] * 2


def test_a_later_override_that_falls_back_on_a_guard_outlives_unwatch():
    calls, before = [], kernels(["aten::take"])
    with contextlib.redirect_stderr(io.StringIO()) as said:
        cudadbg.watch()
        later = override("take", calls)
    assert not said.getvalue()
    for is_watching in (True, False, True, False):
        cudadbg.watch() if is_watching else cudadbg.unwatch()
        calls.clear()
        assert_take_works(is_watching)
        assert calls == ["take"] * (1 + is_watching)
    later._destroy()
    assert_take_works(False)
    assert kernels(["aten::take"]) != before  # PyTorch keeps the function that holds our kernel


def test_a_kernel_that_was_looked_up_stays_valid_while_it_is_held():
    before = kernels(["aten::take"])
    cudadbg.watch()
    found = torch.library.get_kernel("aten::take", "CUDA")
    cudadbg.unwatch()
    keys = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    assert found.call_boxed(keys, ramp(3), t([2])).item() == 3
    del found
    cudadbg.unwatch()
    assert kernels(["aten::take"]) == before


def test_a_later_override_that_replaces_the_kernel_is_told_of():
    cudadbg.watch()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        later = override("take", [], falls_back=False)
    assert "replaced PyTorch's kernel for take, so that op is not guarded" in said.getvalue()
    assert ramp(3).take(t([9])).tolist() == [1, 2, 3]
    later._destroy()
    assert_take_works(True)


def test_a_later_override_for_an_alias_key_is_not_hidden():
    cudadbg.watch()
    table, calls = ramp(4, 2), []
    later = override("embedding", calls, "Autograd", falls_back=False)
    assert F.embedding(t([1]), table) is table and calls == ["embedding"]
    later._destroy()
    assert F.embedding(t([1]), table).tolist() == [[3, 4]]


def test_an_override_beneath_gets_exactly_what_the_op_was_given():
    given = []
    library = torch.library.Library("aten", "IMPL")
    warnings.simplefilter("ignore")
    library.impl(
        "gather.out", lambda *a, **k: (given.append((a, k)), k["out"])[1], "CUDA", with_keyset=True
    )
    x, ids, out = ramp(3), t([2]), ramp(1)
    for _ in range(2):
        torch.gather(x, 0, ids, out=out)
        cudadbg.watch()
    (keys, *args), kwargs = given[1]
    assert repr(keys) == repr(given[0][0][0]) and list(kwargs) == list(given[0][1]) == ["out"]
    assert list(map(id, [*args, kwargs["out"]])) == list(map(id, [x, 0, ids, out]))


def test_the_overrides_can_come_and_go_while_other_threads_are_in_their_ops():
    x, ids, done, errors, turns = ramp(4, 2), t([1, 3]), threading.Event(), [], []
    bad = t([8])
    without_arithmetic()
    start_training()
    sys.setswitchinterval(1e-4)

    def work():
        try:
            while not done.is_set():
                turns.append(F.embedding(ids, x).shape == x[ids].shape == (2, 2))
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for turn in range(60):
        cudadbg.watch(defer=turn % 2 == 0)
        with pytest.raises(cudadbg.CheckError):  # another thread's guard does not excuse this one
            x.take(bad)
            cudadbg.flush()
        cudadbg.unwatch()
        with cudadbg.watch():
            pass
    done.set()
    for thread in threads:
        thread.join()
    assert not errors and turns and all(turns)

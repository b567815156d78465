"""Reading Python's frames, which differ in every version. Nothing here needs PyTorch."""

import asyncio
import inspect
import sys

import pytest

import cudadbg
from cudadbg import _core
from support import children, faults, resident_bytes

pytestmark = [pytest.mark.sanitized, pytest.mark.every_python, pytest.mark.every_processor]


def both():
    """Our reading of the callers' frames, and Python's own."""
    theirs = [
        (f.filename, f.positions.lineno, f.function, f.positions.end_lineno, *f.positions[2:])
        for f in inspect.stack(0)
    ]
    return list(_core.current_stack()[:-1]), theirs[:0:-1]


class Shapes:
    def __init__(self):
        self.made = both()

    @property
    def attribute(self):
        return both()

    def __getitem__(self, key):
        return both()


def generator():
    yield from (both() for _ in range(1))


async def coroutine():
    await asyncio.sleep(0)
    return both()


@pytest.mark.parametrize(
    "call",
    [
        lambda: Shapes().made,
        lambda: Shapes().attribute,
        lambda: Shapes()[0],
        lambda: next(generator()),
        lambda: asyncio.run(coroutine()),
        lambda: [both() for _ in range(1)].pop(),
        lambda: next(map(lambda _: both(), [0])),  # noqa: C417
        lambda: eval(compile("(lambda: both())()", "größe \udc80 \U0001f600.py", "eval")),
    ],
)
def test_frames_match_pythons_own(call):
    for _ in range(70):  # the interpreter specialises, and inlines calls, as they repeat
        ours, theirs = call()
        assert ours == theirs


@pytest.mark.unsanitized("ASan does not reuse memory soon")
def test_a_new_code_object_at_an_old_address_is_not_mistaken_for_it():
    addresses = set()
    for i in range(3000):
        code = compile("\n" * (i % 7) + "read()", f"<cell {i}>", "eval")
        addresses.add(id(code))
        assert eval(code, {"read": _core.current_stack})[-1][:2] == (f"<cell {i}>", i % 7 + 1)
        del code
    assert len(addresses) < 3000


def test_a_very_deep_stack_keeps_its_innermost_frames():
    def descend(depth):
        return descend(depth - 1) if depth else _core.current_stack()

    assert [frame[2] for frame in descend(400)] == ["descend"] * 256


def start_cuda():
    extension = faults.extension()
    assert extension.launch(b"harmless", None) == 0
    return extension


def launch_without_the_gil():
    extension = start_cuda()
    faults.arm("bad_store")
    try:
        with cudadbg.watch(sync=True):
            exec(
                compile("\n\nlaunch(b'bad_store', None)", "<freed>", "exec"),
                {"launch": extension.launch},
            )
    except cudadbg.DeviceFault as fault:
        print(fault.origin, fault.origin.stack[-2].function)


def growth_over_fresh_cells():
    scope = {"launch": start_cuda().launch}
    cudadbg.watch()
    sizes = []
    for i in range(100_001):
        exec(compile("launch(b'harmless', None)", f"<cell {i}>", "exec"), scope)
        if i in (30_000, 100_000):
            sizes.append(resident_bytes())
    print(sizes[1] - sizes[0])


def run_alone(function):
    return children.python(
        "-c", f"from recorder import test_stacks; test_stacks.{function.__name__}()"
    )


@pytest.mark.gpu
def test_a_launch_without_the_gil():
    result = run_alone(launch_without_the_gil)
    assert result.stdout == "<<freed>:3 in <module>> launch_without_the_gil\n", result.stderr


@pytest.mark.gpu
@pytest.mark.unsanitized("ASan does not reuse memory soon")
def test_memory_is_flat_over_freshly_compiled_cells():
    result = run_alone(growth_over_fresh_cells)
    # Keeping each cell's stack would take 15 MB. Python 3.12 itself keeps every file name.
    assert int(result.stdout) < (9e6 if sys.version_info[:2] == (3, 12) else 1e6), result.stderr

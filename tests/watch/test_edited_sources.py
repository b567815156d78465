"""A line is quoted as it was when it ran, or not at all."""

import pytest

from support import children, jobs

pytestmark = pytest.mark.every_python

LIBRARY = """\
import cudadbg
def check(labels):
    cudadbg.check_targets(labels, 3)  # old
"""
SCRIPT = """\
import cudadbg, importlib, linecache, os, pathlib, sys
sys.dont_write_bytecode = True
def edit(name):
    path = pathlib.Path(name)
    was = path.stat()
    path.write_text("\\n" * {shift} + path.read_text().replace("label" + "s", "renamed"))
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))  # as rsync does
def check(labels):
    cudadbg.check_targets(labels, 3)  # old
import library
{steps}
try:
    {call}([7])
except cudadbg.CheckError as error:
    print(str(error).partition("[")[0], "|", error.origin.to_dict()["source"])
"""
OLD = "labels | cudadbg.check_targets(labels, 3)  # old\n"


@pytest.mark.parametrize(
    ("steps", "call", "shift", "shown"),
    [
        ("pass", "library.check", 0, OLD),
        ("edit('library.py')", "library.check", 0, "targets | \n"),
        ("edit('library.py')", "library.check", 1, "targets | \n"),
        ("linecache.getlines(library.__file__); edit('library.py')", "library.check", 1, OLD),
        (
            "linecache.getlines(library.__file__); edit('library.py'); importlib.reload(library)",
            "library.check",
            1,
            OLD.replace("labels", "renamed"),
        ),
        ("cudadbg.watch(); edit(__file__)", "check", 1, OLD),
        ("edit(__file__); cudadbg.watch()", "check", 1, "targets | \n"),
    ],
    ids=["unedited", "edited", "moved", "read before", "reloaded", "script", "script, early"],
)
def test_an_edited_file_is_not_quoted_from_its_new_text(tmp_path, steps, call, shift, shown):
    jobs.write(tmp_path, LIBRARY, "library.py")
    done = children.script(tmp_path, SCRIPT.format(steps=steps, call=call, shift=shift))
    assert (done.stdout, done.stderr) == (shown, "")


def test_a_file_that_was_written_during_the_run_is_quoted(tmp_path):
    steps = f"pathlib.Path('fresh.py').write_text({LIBRARY!r}); importlib.invalidate_caches()"
    jobs.write(tmp_path, "", "library.py")
    source = SCRIPT.format(steps=f"{steps}; import fresh", call="fresh.check", shift=0)
    assert children.script(tmp_path, source).stdout == OLD


def test_run_keeps_the_script_as_it_started(tmp_path):
    jobs.write(tmp_path, "", "library.py")
    source = SCRIPT.format(steps="edit(__file__)", call="check", shift=1)
    assert jobs.run(tmp_path, source).stdout == OLD

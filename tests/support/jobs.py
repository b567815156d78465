"""Running the command line, and reading what a process left behind."""

import json
import textwrap
from pathlib import Path

from . import children

FOLDER = "cudadbg-reports"


def command(*arguments, **options):
    return children.python("-m", "cudadbg", *arguments, **options)


def write(folder, source, name="train.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def run(folder, source, *arguments, flags=(), **options):
    write(folder, source)
    return command("run", *flags, "train.py", *arguments, cwd=folder, **options)


def line_of(folder, text, name="train.py"):
    """ "train.py:7", for the one line that holds `text`."""
    lines = Path(folder, name).read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if text in line]
    return f"{name}:{number}"


def reports(folder):
    """Every file must be a whole report."""
    return [json.loads(path.read_text()) for path in sorted(Path(folder, FOLDER).glob("*"))]


def summary(folder, *flags):
    done = command("report", *flags, FOLDER, cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout

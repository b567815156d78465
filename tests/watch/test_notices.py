"""A notice that cannot be printed harms nothing, and no text of a user's drives the terminal."""

import io
import os
import subprocess
import sys

import pytest

import cudadbg
from cudadbg._process import notices
from support import children

WRAPPER = """
class Wrapper:
    write, flush = sys.stderr.write, sys.stderr.flush
sys.stderr = Wrapper()
"""
FULL = "os.dup2(os.open('/dev/full', os.O_WRONLY), 2)"
BROKEN_PIPE = "reader, writer = os.pipe(); os.dup2(writer, 2); os.close(reader)"


def run(*lines):
    source = "\n".join(["import os, signal, sys; from cudadbg._process.notices import say", *lines])
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return children.python("-c", source, env=buffered)


@pytest.mark.every_python
@pytest.mark.parametrize(
    "damage",
    [
        FULL,
        FULL + WRAPPER,
        "sys.stderr = open('/dev/full', 'w')",
        BROKEN_PIPE,
        f"signal.signal(signal.SIGPIPE, signal.SIG_DFL); {BROKEN_PIPE}",
        "os.close(2)",
        "sys.stderr.close()",
        "sys.stderr = None",
        "del sys.stderr",
        "sys.stderr = sys.stderr.buffer",
    ],
)
def test_a_broken_stderr_changes_nothing(damage):
    done = run(damage, "say('one'); say('x' * 100_000); say('two'); print('ok')")
    assert (done.returncode, done.stdout) == (0, "ok\n")


def test_the_programs_own_lost_text_still_fails_its_exit():
    assert run(FULL, "sys.stderr.write('its own')", "say('ours')").returncode == 120


def test_a_letter_that_stderr_cannot_encode_costs_no_notice(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.BytesIO(), "ascii", "strict"))
    notices.say("größe \x1b[2J\udc80")
    assert sys.stderr.buffer.getvalue() == b"gr\\xf6\\xdfe ?[2J?\n"


def test_an_errors_text_has_no_escapes():
    with pytest.raises(cudadbg.CheckError, match=r"^\?\[2J\?y\[0\] = 7"):
        cudadbg.check_targets([7], 3, name="\x1b[2J\ry")


@pytest.mark.parametrize("command", ["report", "explain", "health", "--help"])
def test_a_command_ends_quietly_when_its_reader_has_gone(command):
    data = children.ROOT / "tests" / "data" / "reports_v1"
    arguments = {"report": [data], "explain": [data / "rank2.json"]}.get(command, [])
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        done = subprocess.run(
            [sys.executable, "-m", "cudadbg", command, *arguments],
            env=children.environment(PYTHONUNBUFFERED=""),
            stdout=closed,
            stderr=subprocess.PIPE,
        )
    assert done.stderr == b"" and done.returncode in (0, 1)

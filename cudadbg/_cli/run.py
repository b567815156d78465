"""`cudadbg run`. The command becomes the program, by exec, so that nothing about it changes; the
sitecustomize in startup/ then starts watch() there and in every Python process below it."""

import argparse
import inspect
import json
import os
import subprocess
import sys

from .._process import notices
from .._reports import membership, writer
from .._reports.switch import DEFAULT_FOLDER
from .._watch import inherited
from .._watch.api import watch

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_HELP = {
    "checks": "check labels and indices before PyTorch's kernels see them",
    "defer": "do not wait for those checks; a failure is raised a little later",
    "record": "note each launch, so that a CUDA error names its line",
    "sync": "wait after each launch, which is slow and makes that line certain",
    "trace_nan": "check every op's result, which is slow, and stop at the op that makes a NaN",
    "rescue": "save the model, the optimizer and the batch if a failed check ends the run",
}


def _switches() -> dict[str, bool]:
    parameters = inspect.signature(watch).parameters.values()
    return {each.name: each.default for each in parameters if isinstance(each.default, bool)}


def add_options(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [options] (script.py | -m module) [args ...]"
    command.allow_abbrev = False  # or the program's own --r would be refused as ambiguous
    for name, default in _switches().items():
        meaning = f"{_HELP[name]} ({'on' if default else 'off'} unless you say)"
        flag = "--" + name.replace("_", "-")
        command.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
    folder = command.add_mutually_exclusive_group()
    folder.add_argument(
        "--report-dir",
        metavar="DIR",
        help=f"where a process that fails leaves its report (default: {DEFAULT_FOLDER})",
    )
    folder.add_argument("--no-reports", action="store_true", help="leave no reports")
    command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    command.add_argument("program", nargs=argparse.REMAINDER, help="the script and its arguments")
    command.set_defaults(run=_run)


def _target(options: argparse.Namespace) -> list[str]:
    if options.module:
        return ["-m", *options.module, *options.program]
    program: list[str] = options.program[options.program[:1] == ["--"] :]
    if not program or options.module is not None:
        raise ValueError("name a script or a module: `cudadbg run train.py` or `-m package.train`.")
    script = program[0]
    if script != "-" and not os.path.exists(script):
        hint = ""
        if script == "torchrun":
            hint = " For torchrun, use `cudadbg run -m torch.distributed.run ...`."
        elif script.startswith("python"):
            hint = f" Leave out `{script}`: `cudadbg run train.py`."
        raise ValueError(f"there is no file {script!r} (looking from {os.getcwd()}).{hint}")
    return ["--", *program] if script != "-" and script.startswith("-") else program


def _environment(options: argparse.Namespace) -> dict[str, str]:
    chosen = {name: getattr(options, name) for name in _switches()}
    settings = {name: value for name, value in chosen.items() if value is not None}
    if options.rescue and options.no_reports:
        raise ValueError("--rescue saves the run beside its report. Leave out --no-reports.")
    if options.report_dir is not None or options.rescue:
        folder = DEFAULT_FOLDER if options.report_dir is None else options.report_dir
        settings["report_dir"] = writer.usable_folder(folder)
    elif not options.no_reports:
        # Not tried now: a read-only working folder must not stop a program that may not fail.
        settings["report_dir"] = os.path.abspath(DEFAULT_FOLDER)
    if os.pathsep in _STARTUP:
        raise ValueError(f"cudadbg is in {_STARTUP}, and PYTHONPATH cannot hold {os.pathsep!r}.")
    return {
        **membership.fresh_environment(),
        inherited.SETTINGS: json.dumps(settings),
        "CUDADBG_RUN_PREFIX": sys.prefix,
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])),
    }


def _interpreter_flags() -> list[str]:
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("Python's -I, -E and -S would leave the program unwatched. Drop them.")
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return flags + ["-u"] * bool(getattr(sys.__stdout__, "write_through", False))


def _run(options: argparse.Namespace) -> int:
    try:
        arguments = [sys.executable, *_interpreter_flags(), *_target(options)]
        os.execve(sys.executable, arguments, _environment(options))
    except (OSError, ValueError) as error:
        notices.say(f"cudadbg run: {error}")
        return 2

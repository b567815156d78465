"""The command line."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from .._explain.api import explain
from .._health.api import health
from .._reports import summary
from . import run


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _health(options: argparse.Namespace) -> int:
    report = health(timeout=options.timeout)
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)
    return 0 if report.ok else 1


def _explain(options: argparse.Namespace) -> int:
    is_piped = options.file == "-"
    try:
        if is_piped and sys.stdin is None:
            raise ValueError("standard input is closed. Name a file.")
        if is_piped and sys.stdin.isatty():
            print("Paste the log, then press Ctrl-D on an empty line.", file=sys.stderr)
        explanation = explain(sys.stdin.buffer if is_piped else Path(options.file))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        name = "the log" if is_piped else options.file
        print(f"cudadbg explain: cannot read {name}: {reason}", file=sys.stderr)
        return 2
    text = json.dumps(explanation.to_dict(), indent=2) if options.json else str(explanation)
    sys.stdout.write(f"{text}\n")  # in one write, which `| head` cannot break
    return 0 if explanation.evidence else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cudadbg", description="Prevent and explain CUDA errors in PyTorch programs."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("health", help="say whether the GPU can be used; exit 0 if so")
    command.add_argument("--json", action="store_true", help="print the report as JSON")
    # Longer than health()'s own: a machine with many idle GPUs takes seconds to start its driver.
    command.add_argument("--timeout", type=_seconds, default=30.0, help="seconds (default: 30)")
    command.set_defaults(run=_health)

    run.add_options(commands.add_parser("run", help="run a script or module under watch()"))

    command = commands.add_parser("report", help="say which rank of a job failed first, and where")
    command.add_argument("folder", metavar="DIR", help="the folder of reports, or one report")
    command.add_argument("--all", action="store_true", help="show earlier runs too")
    command.set_defaults(run=lambda given: summary.show(given.folder, every_run=given.all))

    command = commands.add_parser("explain", help="say what a log's CUDA error means")
    command.add_argument("--json", action="store_true", help="print the explanation as JSON")
    command.add_argument(
        "file", nargs="?", default="-", metavar="FILE", help="a log or .ipynb (default: -, stdin)"
    )
    command.set_defaults(run=_explain)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    return int(options.run(options))

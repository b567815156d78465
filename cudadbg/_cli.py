"""The command line."""

import argparse
import contextlib
import json
from collections.abc import Sequence

from . import _reports_view, _run
from ._health import health


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _health(options: argparse.Namespace) -> int:
    report = health(timeout=options.timeout)
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)
    return 0 if report.ok else 1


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

    _run.add_options(commands.add_parser("run", help="run a script or module under watch()"))

    command = commands.add_parser("report", help="say which rank of a job failed first, and where")
    command.add_argument("folder", metavar="DIR", help="the folder of reports, or one report")
    command.add_argument("--all", action="store_true", help="show earlier runs too")
    command.set_defaults(run=lambda given: _reports_view.show(given.folder, every_run=given.all))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    return int(options.run(options))

"""Prints each figure beside its peer and its target."""

import argparse
import json
import sys
from typing import Any

from . import _runner

_PREFIXES = {
    "s": [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
    "B": [(2.0**30, "GiB"), (2.0**20, "MiB"), (2.0**10, "KiB"), (1.0, "B")],
}


def _quantity(value: float, unit: str) -> str:
    scales = _PREFIXES.get(unit, [(1.0, unit)])
    scale, name = next((pair for pair in scales if abs(value) >= pair[0]), scales[-1])
    scaled = value / scale
    return f"{scaled:,.0f} {name}" if abs(scaled) >= 100 else f"{scaled:.3g} {name}"


def _row(figure: dict[str, Any]) -> list[str]:
    unit, peer = figure["unit"], figure["peer"]
    targets = [
        f"{key.replace('_', ' ')} {f'{figure[key]:.3g}x' if peer else _quantity(figure[key], unit)}"
        for key in ("at_least", "at_most")
        if figure[key] is not None
    ]
    return [
        figure["name"],
        _quantity(figure["value"], unit),
        "" if figure["ratio"] is None else f"{figure['ratio']:.2f}x",
        f"{peer} ({_quantity(figure['peer_value'], unit)})" if peer else "",
        ", ".join(targets),
        {True: "met", False: "MISSED", None: ""}[figure["met"]],
    ]


def show(result: dict[str, Any]) -> None:
    status = "" if result["status"] == "done" else f" {result['status']}"
    print(f"\n{result['topic']} [{result['where']}]{status}")
    rows = [_row(figure) for figure in result["figures"]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    sys.stdout.flush()


def main() -> int:
    """Fails if a topic does. A missed target is only shown, since timing is noisy."""
    known = _runner.topics()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"default: all of {', '.join(known)}")
    parser.add_argument("--json", action="store_true", help="print one JSON document instead")
    options = parser.parse_args()
    if unknown := set(options.topics) - known.keys():
        parser.error(f"no such topic: {', '.join(sorted(unknown))}; choose from {', '.join(known)}")

    machine = _runner.machine()
    if not options.json:
        print(", ".join(f"{key}: {value or 'none'}" for key, value in machine.items()), flush=True)
    results = []
    for topic in options.topics or known:
        results.append(_runner.run(topic))
        if not options.json:
            show(results[-1])
    if options.json:
        print(json.dumps({"machine": machine, "topics": results}, indent=1))
    return any(result["status"].startswith("failed") for result in results)


if __name__ == "__main__":
    sys.exit(main())
